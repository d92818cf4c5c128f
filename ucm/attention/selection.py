"""Which of the moved tokens are computed again. A token that is let go has no hidden state for later layers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch

from ucm.attention.plain import LayerTraits
from ucm.attention.prompt_kv import Gather, one_rank


@dataclass(frozen=True)
class Selection:
    """It chooses none, so chunks are only rotated. Tokens are counted among the moved ones, and come in any order."""

    default_share: ClassVar[float | None] = None  # None where no share applies
    asks_question: ClassVar[bool] = False

    share: float
    threshold: float
    start_tokens: int
    traits: list[LayerTraits]
    offsets: torch.Tensor  # [moved]: its place in its chunk
    attention: torch.Tensor  # [layers, moved]: what the question pays it in this layer and the deeper ones, if asked
    gather: Gather = one_rank
    portion: float = 1  # of the first choice, that is in this pass

    def first(self) -> torch.Tensor:
        """Those that enter the first layer."""
        return self._all()[:0]

    def further(self, layer: int, tokens: torch.Tensor, fresh: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        """Those of `tokens` that go on from this layer, given their rows in it: [kv_heads, tokens, width]."""
        return tokens

    def _all(self) -> torch.Tensor:
        return torch.arange(len(self.offsets), device=self.offsets.device)

    def _count(self, layer: int = 0, slope: float = 0) -> int:
        """The share falls evenly with depth, from `slope` above its mean to as far below."""
        depth = 2 * layer / max(1, len(self.traits) - 1) - 1
        share = self.share - slope * depth * min(self.share, 1 - self.share)
        return round(len(self.offsets) * self.portion * share)

    def _drift(self, fresh: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        moved, whole = self.gather(torch.stack([_squares(fresh - stored), _squares(fresh)])).sum(0)
        return torch.sqrt(moved / whole.clamp(min=1e-20))


class Epic(Selection):
    """A chunk that was computed alone has made its first tokens attention sinks (arXiv 2410.15332)."""

    def first(self) -> torch.Tensor:
        return self._all()[self.offsets < self.start_tokens]


class Random(Selection):
    default_share = 0.25

    def first(self) -> torch.Tensor:
        order = torch.randperm(len(self.offsets), generator=torch.Generator().manual_seed(0))
        return order[: self._count()].to(self.offsets.device)


class CacheBlend(Selection):
    """A fixed share, by how far the keys moved in layer 1 (arXiv 2405.16444). In layer 0 none does."""

    default_share = 0.15

    def first(self) -> torch.Tensor:
        return self._all() if self.share else super().first()

    def further(self, layer: int, tokens: torch.Tensor, fresh: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        if layer != 1:
            return tokens
        moved = self.gather(_squares((fresh - stored)[..., : self.traits[layer].key_dim])).sum(0)
        return _best(tokens, moved, self._count())


class Progressive(CacheBlend):
    """By drift alone, in every layer."""

    default_share = 0.175

    def further(self, layer: int, tokens: torch.Tensor, fresh: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        if not layer:
            return tokens
        drift = self._drift(fresh, stored)
        return _best(tokens, drift * (drift > self.threshold), self._count(layer, slope=0.7))


class Adaptive(Selection):
    """Chunk starts, and then what the question attends to. Of those, tokens go on as far as they drift."""

    default_share = 0.25
    asks_question = True
    _SLOPE = 0.4
    _FRONT_LAYERS = 3  # drift is still growing there, so a small one says little

    def first(self) -> torch.Tensor:
        return _best(self._all(), self.attention[0].masked_fill(self._is_start, torch.inf), self._count(0, self._SLOPE))

    def further(self, layer: int, tokens: torch.Tensor, fresh: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        if not layer:
            return tokens
        drift = self._drift(fresh, stored)
        harm = self.attention[layer + 1, tokens] * drift * (drift > self.threshold * (layer >= self._FRONT_LAYERS))
        return _best(tokens, harm.masked_fill(self._is_start[tokens], torch.inf), self._count(layer, self._SLOPE))

    @cached_property
    def _is_start(self) -> torch.Tensor:
        """Among many short chunks, their starts get no more than half of the share."""
        most_tokens = round(len(self.offsets) * self.share) // max(1, 2 * int((self.offsets == 0).sum()))
        return self.offsets < min(self.start_tokens, max(1, most_tokens))


SELECTIONS: dict[str, type[Selection]] = {
    "adaptive": Adaptive,
    "progressive": Progressive,
    "cacheblend": CacheBlend,
    "epic": Epic,
    "rotation": Selection,
    "random": Random,
}


def _squares(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().square().sum((0, 2))


def _best(tokens: torch.Tensor, scores: torch.Tensor, count: int) -> torch.Tensor:
    """Up to `count`, and none whose score is zero."""
    values, places = scores.topk(min(count, len(tokens)))
    return tokens[places[values > 0]]
