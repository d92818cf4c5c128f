"""Private. Moves bytes between an engine's pages and the tiers, in the engine's process."""
