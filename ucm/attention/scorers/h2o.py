"""H2O: entries that have had the most attention so far stay, beside a recent window."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.scorers.base import Accumulating

_QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class HeavyHitters(Accumulating):
    recent_share: float = 0.5  # of the budget

    notes: ClassVar[int] = 1

    def observe(self, layer: Layer, entries: Entries, queries: torch.Tensor) -> None:
        total, stop = layer.notes.get("total", 0), entries.end - queries.shape[2]
        for some in torch.split(queries, _QUERIES_AT_ONCE, 2):
            total = total + entries.attention(some, stop := stop + some.shape[2]).mean(1).sum(1)
        layer.notes["total"] = torch.as_tensor(total)

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        return layer.notes["total"]

    def protected(self, budget: int, is_decoding: bool) -> tuple[int, int]:
        return self.sinks, max(self.recent, int(budget * self.recent_share))
