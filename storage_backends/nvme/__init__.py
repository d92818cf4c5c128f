"""Private. The NVMe engine: region files are the truth, and an LMDB index only makes opening fast."""
