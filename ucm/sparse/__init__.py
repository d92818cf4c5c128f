"""Sparse attention: all KV stays in the store, and each decoding step reads only the blocks that its query needs."""

from ucm.sparse.settings import Sparse
from ucm.sparse.stats import SparseStats

__all__ = ["Sparse", "SparseStats"]
