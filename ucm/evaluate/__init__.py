"""Measures what a lossy setting costs in quality, beside the bytes that it holds."""
