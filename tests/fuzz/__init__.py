"""Seeded fuzzing of the project's own parsers. FUZZ_FACTOR=100 runs a hundred times as many cases."""
