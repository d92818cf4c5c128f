"""StreamingLLM: a sliding window with sinks. Entries keep their first positions."""

from dataclasses import dataclass

import torch

from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.scorers.base import Scorer


@dataclass(frozen=True)
class Streaming(Scorer):
    sinks: int = 4

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        return entries.positions - entries.end
