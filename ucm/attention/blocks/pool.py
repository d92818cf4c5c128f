"""One layer's working set: a fixed number of slots for each KV head, and the block that is still filling."""

from typing import NamedTuple

import numpy as np
import torch

from ucm import _native
from ucm.attention.plain import LayerTraits, attend
from ucm.base.arrays import Int64s

_NONE = -1  # as an index, it reaches a last column that exists to absorb such writes
_NATIVE_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of `Number` in native.h
_MOST_NATIVE_THREADS = 4  # the native loop has one; with more than these, torch wins although it copies


class Missing(NamedTuple):
    blocks: Int64s  # in order
    places: Int64s  # [blocks, heads]: the page that each head goes to, or -1
    pages: int  # how many of the places are not -1


class Pool:
    """Heads choose for themselves, so each has its own slots. The least recently chosen block gives way."""

    def __init__(
        self, traits: LayerTraits, block_tokens: int, slots: int, most_blocks: int, device: torch.device
    ) -> None:
        heads = traits.kv_heads
        self.slots = slots
        self.pages = torch.empty(heads * (slots + 1), block_tokens, traits.width, dtype=traits.dtype, device=device)
        self.tail = self.pages[slots :: slots + 1]  # each head's last page
        is_native = self.pages.is_cpu and traits.dtype in _NATIVE_TYPES and traits.key_dim == traits.value_dim
        self._bytes = self.pages.view(torch.uint8).numpy() if is_native else None
        self._heads = np.arange(heads)[:, None]
        self._first_pages = self._heads * (slots + 1)
        self._slot_of = np.full((heads, most_blocks + 1), _NONE, np.int32)
        self._block_in = np.full((heads, slots + 1), _NONE, np.int32)
        self._chosen_at = np.zeros((heads, slots + 1), np.int64)
        self._clock = 0

    def admit(self, wanted: Int64s) -> Missing | None:
        """Gives a slot to each of [heads, count] distinct blocks. The caller fills those that were missing."""
        self._clock += 1
        slots = self._slot_of[self._heads, wanted]
        self._chosen_at[self._heads, slots] = self._clock
        is_missing = slots == _NONE
        heads, columns = np.nonzero(is_missing)
        if not len(heads):
            return None
        oldest_first = self._chosen_at[:, :-1].argsort(1)
        taken, blocks = oldest_first[heads, is_missing.cumsum(1)[heads, columns] - 1], wanted[heads, columns]
        self._slot_of[heads, self._block_in[heads, taken]] = _NONE
        self._slot_of[heads, blocks], self._block_in[heads, taken] = taken, blocks
        self._chosen_at[heads, taken] = self._clock
        places = np.full(self._slot_of.shape[::-1], _NONE, np.int64)
        places[blocks, heads] = self._first_pages[heads, 0] + taken
        distinct = np.flatnonzero(np.bincount(blocks))
        return Missing(distinct, places[distinct], len(heads))

    def forget(self, missing: Missing) -> None:
        """Their pages were not filled after all."""
        rows, heads = np.nonzero(missing.places != _NONE)
        slots = missing.places[rows, heads] - self._first_pages[heads, 0]
        self._slot_of[heads, missing.blocks[rows]] = self._block_in[heads, slots] = _NONE
        self._chosen_at[heads, slots] = 0

    def page_ids(self, chosen: Int64s) -> Int64s:
        """For each head, the pages of these admitted blocks and then its tail."""
        slots = np.full((len(chosen), chosen.shape[1] + 1), self.slots, np.int64)
        slots[:, :-1] = self._slot_of[self._heads, chosen]
        return slots + self._first_pages

    def attend(self, queries: torch.Tensor, chosen: Int64s, tail_tokens: int) -> torch.Tensor:
        """Over the admitted blocks and the tail. `queries` is float32 [heads, group, key_dim], and scaled."""
        (heads, count), block_tokens, ids = chosen.shape, self.pages.shape[1], self.page_ids(chosen)
        if self._bytes is not None and torch.get_num_threads() <= _MOST_NATIVE_THREADS:
            output, number = torch.empty_like(queries), _NATIVE_TYPES.index(self.pages.dtype)
            arrays = self._bytes, ids, queries.numpy(), output.numpy()
            if _native.attend_pages(*arrays, *queries.shape, block_tokens, tail_tokens, number):
                return output
        rows = self.pages.index_select(0, torch.from_numpy(ids.ravel()).to(self.pages.device))
        rows = rows.view(heads, -1, rows.shape[2])[:, : count * block_tokens + tail_tokens]
        return attend(queries.to(rows.dtype), rows, 1.0)
