"""Private. Sizes, simulates and plans a store. It starts without torch."""
