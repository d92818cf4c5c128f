"""Private. The ways to read a prompt and make tokens, for the one generation loop."""
