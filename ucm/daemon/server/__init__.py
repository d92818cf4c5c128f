"""Private. The daemon's side."""
