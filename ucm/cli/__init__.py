"""Private. The `ucm` command."""
