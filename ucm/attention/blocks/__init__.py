"""Private. Scores blocks by their summaries, and attends to the chosen ones."""
