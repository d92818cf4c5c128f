"""Chunk reuse: a document's KV serves at any position in a prompt, and a share of it is computed again."""

from ucm.reuse.settings import ChunkReuse
from ucm.reuse.stats import ReuseStats

__all__ = ["ChunkReuse", "ReuseStats"]
