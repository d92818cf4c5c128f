"""Private. This process's own tiers, as a source."""
