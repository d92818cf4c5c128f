"""Private. `ucm serve` and `ucm.connect`: one store for many processes. proto/ defines what they say."""
