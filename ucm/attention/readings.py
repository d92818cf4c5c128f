"""Several sequences' passes as one, for an engine whose layers take all tokens in one row."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ucm.attention.prompt_kv import Attend


class Reading(NamedTuple):
    """One sequence's pass."""

    token_ids: torch.Tensor
    attend: Attend
    going_on: Callable[[], torch.Tensor]  # the rising positions that still take part. They only become fewer.

    @classmethod
    def of(cls, tokens: Sequence[int], start: int, attend: Attend, device: torch.device) -> "Reading":
        positions = torch.arange(start, start + len(tokens), device=device)
        return cls(torch.tensor(tokens, device=device), attend, lambda: positions)


class Batch:
    def __init__(self, readings: list[Reading]) -> None:
        self._readings = readings
        self._first = self._current = [each.going_on() for each in readings]
        self.token_ids = torch.cat([each.token_ids for each in readings])
        self.first_positions = torch.cat(self._first)

    @property
    def count(self) -> int:
        return sum(map(len, self._current))

    def attend(self, layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        shares = zip(self._readings, self.split(queries, 1), self.split(fresh, 1), strict=True)
        return torch.cat([each.attend(layer, own_queries, rows, scale) for each, own_queries, rows in shares], 1)

    def narrow(self) -> Callable[[Any], Any] | None:
        """Call it before each layer. It gives what takes the tokens that were let go out of the layer's arguments."""
        before, self._current = self._current, [each.going_on() for each in self._readings]
        if self.count == len(self.token_ids):
            return None
        # Hidden states come from the last layer, and positions from the pass's start.
        places = {sum(map(len, earlier)): self._places_in(earlier) for earlier in (self._first, before)}

        def narrowed(value: Any) -> Any:
            is_by_token = isinstance(value, torch.Tensor) and value.ndim and len(value) in places
            return value.index_select(0, places[len(value)]) if is_by_token else value

        return narrowed

    def split(self, tensor: torch.Tensor, axis: int = 0) -> list[torch.Tensor]:
        return list(tensor.split_with_sizes([len(each) for each in self._current], axis))

    def _places_in(self, earlier: list[torch.Tensor]) -> torch.Tensor:
        starts = itertools.accumulate(map(len, earlier), initial=0)
        spans = zip(starts, earlier, self._current, strict=False)
        return torch.cat([start + torch.searchsorted(before, now) for start, before, now in spans])
