"""Private. The disk tier: its books, and the thread that writes and reclaims."""
