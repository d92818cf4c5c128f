"""A prompt's KV as the algorithms that run attention see it: [kv_heads, tokens, key_dim + value_dim] for each layer."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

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

    `slots` has the place among all pages' tokens of each leading position. Later positions last only in the rows.
    """

    def __init__(
        self, pages: Sequence[torch.Tensor], traits: list[LayerTraits], slots: torch.Tensor, tokens: int
    ) -> None:
        self.traits = traits
        self.device, self.tokens = slots.device, tokens
        self._pages = pages
        self._page_ids, self._places = slots // pages[0].shape[2], slots % pages[0].shape[2]

    def layer(self, number: int) -> torch.Tensor:
        pages, paged_tokens = self._pages[number], len(self._page_ids)
        rows = pages.new_zeros(pages.shape[1], self.tokens, pages.shape[3])
        rows[:, :paged_tokens] = pages[self._page_ids, :, self._places].transpose(0, 1)
        return rows

    def write(self, number: int, rows: torch.Tensor, positions: torch.Tensor, fresh: torch.Tensor) -> None:
        rows[:, positions] = fresh.to(rows.dtype)
        # A later position stands in for the last paged one, which is written as it is. So the host need not wait.
        paged = positions.clamp(max=len(self._page_ids) - 1)
        self.put(number, paged, rows[:, paged])

    def put(self, number: int, positions: torch.Tensor | slice, rows: torch.Tensor) -> None:
        self._pages[number][self._page_ids[positions], :, self._places[positions]] = rows.transpose(0, 1)


def slots_of(page_table: Sequence[int], page_tokens: int, tokens: int, device: torch.device) -> torch.Tensor:
    firsts = torch.tensor(page_table, device=device)[:, None] * page_tokens
    return (firsts + torch.arange(page_tokens, device=device)).flatten()[:tokens]
