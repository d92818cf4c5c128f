"""A prompt's KV as the algorithms that run attention see it: [kv_heads, tokens, key_dim + value_dim] for each layer."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch.nn.functional import pad

from ucm.attention.plain import LayerTraits

# From a layer's number, its queries, the new KV and the scale, to attention's output. Each is [heads, tokens, ...].
Attend = Callable[[int, torch.Tensor, torch.Tensor, float], torch.Tensor]
# Stacks what each rank computed from its own heads, so that all ranks choose the same tokens.
Gather = Callable[[torch.Tensor], torch.Tensor]


def one_rank(own: torch.Tensor) -> torch.Tensor:
    return own[None]


class PromptKV(Protocol):
    traits: list[LayerTraits]
    device: torch.device
    tokens: int

    def layer(self, number: int) -> torch.Tensor:
        """The layer's rows, which may be a copy."""

    def write(self, number: int, rows: torch.Tensor, positions: torch.Tensor, fresh: torch.Tensor) -> None:
        """Into the KV, and into `rows`, which came from `layer`."""


class RowsKV:
    def __init__(self, rows: list[torch.Tensor], traits: list[LayerTraits]) -> None:
        self.rows = rows
        self.traits = traits
        self.device, self.tokens = rows[0].device, rows[0].shape[1]

    @classmethod
    def empty(cls, traits: list[LayerTraits], tokens: int, device: torch.device) -> "RowsKV":
        rows = [torch.empty(each.kv_heads, tokens, each.width, dtype=each.dtype, device=device) for each in traits]
        return cls(rows, traits)

    def layer(self, number: int) -> torch.Tensor:
        return self.rows[number]

    def write(self, number: int, rows: torch.Tensor, positions: torch.Tensor, fresh: torch.Tensor) -> None:
        rows[:, positions] = fresh.to(rows.dtype)


class PagedKV:
    """In an engine's pages, [pages, kv_heads, page_tokens, width], so only one layer's rows exist at a time.

    The first `paged_tokens` lie in the pages of `page_table`. Later positions last only in the rows.
    """

    def __init__(
        self,
        pages: Sequence[torch.Tensor],
        traits: list[LayerTraits],
        page_table: Sequence[int],
        paged_tokens: int,
        tokens: int,
    ) -> None:
        self.traits = traits
        self.device, self.tokens = pages[0].device, tokens
        self._pages = pages
        self._page_tokens = pages[0].shape[2]
        self._table = torch.tensor(page_table[: -(-paged_tokens // self._page_tokens)], device=self.device)
        self._paged_tokens = paged_tokens

    def layer(self, number: int) -> torch.Tensor:
        own = self._pages[number].index_select(0, self._table).transpose(0, 1).flatten(1, 2)
        return pad(own[:, : self._paged_tokens], (0, 0, 0, self.tokens - self._paged_tokens))

    def write(self, number: int, rows: torch.Tensor, positions: torch.Tensor, fresh: torch.Tensor) -> None:
        rows.index_copy_(1, positions, fresh.to(rows.dtype))
        # The last paged position stands in for the later ones, and is written as it is. So the host need not wait.
        paged = positions.clamp(max=self._paged_tokens - 1)
        self.put(number, paged, rows.index_select(1, paged))

    def put(self, number: int, positions: torch.Tensor, rows: torch.Tensor) -> None:
        page_ids, places = self._table[positions // self._page_tokens], positions % self._page_tokens
        self._pages[number][page_ids, :, places] = rows.transpose(0, 1)
