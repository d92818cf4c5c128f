"""SAGE-KV: the last token chooses once. After that only the recent window moves, so the size is constant."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ucm.attention.compressed.budgets import best
from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.scorers.base import Scorer


@dataclass(frozen=True)
class SageKV(Scorer):
    """A quarter of the budget is sinks, half is shared among the query heads' picks, and the rest is the window."""

    repeats: ClassVar[bool] = False
    compares_heads: ClassVar[bool] = False

    @property
    def queries_needed(self) -> int:
        return 1

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        group = queries.shape[1]
        sinks, picks = budget // 4, budget // (2 * group)
        window_start = entries.end - (budget - sinks - group * picks)
        layer.state["window"] = torch.tensor([window_start, entries.end - window_start], device="cpu")
        is_outer = (entries.positions < sinks) | (entries.positions >= window_start)
        attention = entries.attention(queries[:, :, -1:])[:, :, 0].masked_fill(is_outer[:, None], -1)
        # The union of the group's picks, topped up by the group's highest attention.
        return attention.amax(1) + best(attention, picks).any(1) + 8 * is_outer

    def slide(self, layer: Layer, end: int) -> None:
        if "window" in layer.state:
            first_start, tokens = layer.state["window"].tolist()
            layer.settle((layer.positions < first_start) | (layer.positions >= end - tokens))
