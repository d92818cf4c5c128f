"""What the scorers share."""

import math
import sys
from dataclasses import dataclass
from typing import ClassVar

import torch

from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.plain import LayerTraits

ALL = sys.maxsize  # queries


@dataclass(frozen=True)
class Scorer:
    """Queries are rotated, [heads, group, tokens, key_dim], and end with the last token seen."""

    sinks: int = 0  # the first tokens always stay,
    recent: int = 0  # and so do the latest
    head_floor: float = 0.2  # under adaptive budgets, the share of its budget that a head has whatever its scores

    default_heads: ClassVar[str] = "uniform"
    repeats: ClassVar[bool] = True  # whether it can choose again, as more tokens come
    compares_heads: ClassVar[bool] = True  # whether its scores are on one scale in a layer,
    compares_layers: ClassVar[bool] = False  # and in all layers
    notes: ClassVar[int] = 0  # numbers that it keeps for each entry

    @property
    def queries_needed(self) -> int:
        """Of the prompt's last tokens. These are computed even if their KV is stored."""
        return 0

    def buffered_queries(self) -> int:
        """How many it needs from earlier passes, when it chooses again."""
        return min(self.queries_needed, 128)

    def why_unfit(self, traits: LayerTraits) -> str | None:
        return None

    def observe(self, layer: Layer, entries: Entries, queries: torch.Tensor) -> None:
        """Sees each pass."""

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        """[heads, entries]. What it gives for padding and for protected entries is ignored."""
        raise NotImplementedError

    def protected(self, budget: int, is_decoding: bool) -> tuple[int, int]:
        return self.sinks, self.recent

    def ranked(self, scores: torch.Tensor, entries: Entries, budget: int, is_decoding: bool) -> torch.Tensor:
        """Sinks come first, then recent entries. Padding, and what has left a window, is never kept."""
        (sinks, recent), positions = self.protected(budget, is_decoding), entries.positions
        scores = scores.float().nan_to_num(0, 1e30, -1e30).masked_fill(positions >= entries.end - recent, 1e35)
        return scores.masked_fill(positions < sinks, 1e36).masked_fill(~still_seen(entries), -math.inf)


@dataclass(frozen=True)
class Accumulating(Scorer):
    """Adds up each pass's attention in its notes. So it must see every query, and keeps none."""

    @property
    def queries_needed(self) -> int:
        return ALL

    def buffered_queries(self) -> int:
        return 0


def still_seen(entries: Entries) -> torch.Tensor:
    return entries.visible(entries.end - 1, entries.end)[:, 0, 0]
