"""KeyDiff: keys that are unlike the rest stay."""

from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from ucm.attention.compressed.entries import PADDING, Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.scorers.base import Scorer


@dataclass(frozen=True)
class KeyDiff(Scorer):
    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        directions = normalize(entries.keys.float(), dim=-1, eps=1e-8) * (entries.positions != PADDING)[..., None]
        return -(directions * normalize(directions.sum(1, keepdim=True), dim=-1, eps=1e-8)).sum(-1)
