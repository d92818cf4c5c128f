"""Private. Decides where blocks are: the index, the tiers, and the transfers between them."""
