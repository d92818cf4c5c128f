"""Speculative decoding with no draft model: tokens are guessed from remembered text, and verified in one pass."""

from ucm.speculation.stats import DraftStats
from ucm.speculation.tree import PMRTree

__all__ = ["DraftStats", "PMRTree"]
