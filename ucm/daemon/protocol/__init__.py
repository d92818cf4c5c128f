"""Private. What the daemon and its clients must agree on."""
