"""Private. The tiers that hosts share, below each host's own."""
