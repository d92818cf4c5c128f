"""SnapKV: what the last queries attend to stays, with its neighbours."""

from dataclasses import dataclass

import torch
from torch.nn.functional import avg_pool1d

from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.scorers.base import Scorer

_POOLED_ENTRIES = 5


@dataclass(frozen=True)
class SnapKV(Scorer):
    recent: int = 64  # these tokens' queries vote

    @property
    def queries_needed(self) -> int:
        return max(1, self.recent)

    def buffered_queries(self) -> int:
        return self.queries_needed

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        votes = entries.attention(queries[:, :, -self.queries_needed :]).mean((1, 2))
        return avg_pool1d(
            votes * (entries.positions < entries.end - self.recent), _POOLED_ENTRIES, 1, _POOLED_ENTRIES // 2
        )
