"""Private. A layer's ragged entries, and the budgets that choose among them."""
