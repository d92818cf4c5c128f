"""FD-KVC: attention summed over all time, beside a relevance that decays. The formulas are this project's own."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ucm.attention.compressed.entries import PADDING, Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.scorers.base import Accumulating

_STEP_TOKENS = 16
_BASE_RATE, _LEAST_RATE, _MOST_RATE = 0.2, 0.05, 0.6
_TINY = 1e-12


@dataclass(frozen=True)
class FractionalDecay(Accumulating):
    sinks: int = 4
    recent: int = 32
    alpha: float = 0.3  # the weight of the sum; the rest is the relevance's
    half_life: int = 256  # tokens

    notes: ClassVar[int] = 3

    def observe(self, layer: Layer, entries: Entries, queries: torch.Tensor) -> None:
        """Steps end at multiples of their length, so the result is the same however the tokens were fed."""
        if not layer.notes:
            layer.notes = dict.fromkeys(("total", "pending", "relevance"), torch.zeros_like(entries.positions).float())
            layer.state["loss"] = torch.zeros(len(queries), 1, device=queries.device)
        first = start = entries.end - queries.shape[2]
        while start < entries.end:
            stop = min(entries.end, (start // _STEP_TOKENS + 1) * _STEP_TOKENS)
            received = entries.attention(queries[:, :, start - first : stop - first], stop).mean(1).sum(1)
            layer.notes["pending"] = layer.notes["pending"] + received
            if stop % _STEP_TOKENS == 0:
                self._end_step(layer, stop)
            start = stop

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        total, relevance = layer.notes["total"] + layer.notes["pending"], layer.notes["relevance"]
        total, relevance = (self._normalized(each, layer, entries.end) for each in (total, relevance))
        return self.alpha * total + (1 - self.alpha) * relevance

    def _end_step(self, layer: Layer, end: int) -> None:
        notes, exists = layer.notes, (layer.positions != PADDING) & (layer.positions < end)
        reward = self._normalized(notes["pending"], layer, end).clamp(max=1)
        relevance = notes["relevance"] * 2 ** (-_STEP_TOKENS / max(1, self.half_life))
        relevance = torch.where(layer.positions >= end - _STEP_TOKENS, reward, relevance)
        # A change of topic raises the loss above its running mean, and with it the rate of learning.
        loss = ((reward - relevance) ** 2 * exists).sum(1, keepdim=True) / exists.sum(1, keepdim=True).clamp(min=1)
        usual = torch.where(layer.state["loss"] < _TINY, loss, layer.state["loss"])
        rate = (_BASE_RATE * ((loss + _TINY) / (usual + _TINY)).sqrt()).clamp(_LEAST_RATE, _MOST_RATE)
        layer.state["loss"] = 0.9 * usual + 0.1 * loss
        notes["relevance"] = relevance + rate * (reward - relevance)
        notes["total"], notes["pending"] = notes["total"] + notes["pending"], torch.zeros_like(reward)

    def _normalized(self, numbers: torch.Tensor, layer: Layer, end: int) -> torch.Tensor:
        """By each head's largest that is not protected."""
        is_open = (layer.positions >= self.sinks) & (layer.positions < end - self.recent)
        return numbers / (numbers * is_open).amax(1, keepdim=True).clamp(min=_TINY)
