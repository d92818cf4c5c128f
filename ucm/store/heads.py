"""Reads single KV heads of any of a sequence's blocks, one layer at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ucm.base.arrays import Grid, Int64s, Packed
from ucm.base.errors import BlockLostError
from ucm.base.keys import key_array
from ucm.store.books.index import DISK, HOST
from ucm.store.load import Load
from ucm.store.local.lease import TierLease
from ucm.store.view import KVView
from ucm.transfer.pages import Pages
from ucm.transfer.plan import Copy, Part, TransferPlan
from ucm.transfer.table import CopyTable, one_run

if TYPE_CHECKING:
    import torch


class HeadPages(Pages):
    """Stands for pages in a load. Page `n` is a row of `places`: where in `target` each head goes, or -1."""

    def __init__(self, target: "torch.Tensor", places: Int64s) -> None:
        assert target.is_contiguous() and places.max() < len(target), "executors trust the addresses"
        self._target = target  # [places, block_tokens, width]
        self._places = places
        self._head_bytes = target.stride(0) * target.element_size()

    def tables(self, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> list[CopyTable]:
        places = self._places[page_ids]
        blocks, heads = np.nonzero(places >= 0)
        pages = Grid(np.array([self._target.data_ptr()], np.int64), places[blocks, heads] * self._head_bytes)
        stored = Grid(packed.by_layer, packed.by_block[blocks] + heads * self._head_bytes)
        return [CopyTable(pages, stored, one_run(self._head_bytes), to_pages, [self._target])]


class HeadReader:
    """For a spec in the `packed` layout with no codec. Blocks are numbered in the order in which they were added."""

    def __init__(self, view: KVView, device: str) -> None:
        self._runtime = view.runtime
        self._executor = view.runtime.executor_for(device, [])
        self._families = view.families
        groups = view.spec.page_groups
        self._homes = {layer: (n, own) for n, group in enumerate(groups) for own, layer in enumerate(group.layers)}
        self._layers = [group.layers for group in groups]
        self._keys = [key_array([]) for _ in groups]
        self._leases: list[TierLease] = []
        self.held_blocks = 0

    def add(self, keys: Sequence[bytes]) -> None:
        pairs = zip(self._keys, self._families, strict=True)
        self._keys = [np.vstack([known, family.stored_keys(key_array(keys))]) for known, family in pairs]

    def hold(self) -> None:
        """Keeps the leading blocks that are in this process's host tier in place, for `copy_held`. Release soon."""
        self._runtime.check_usable()
        tiers = self._runtime.tiers
        if HOST in tiers.memory and not tiers.is_staging:
            pairs = zip(self._families, self._keys, strict=True)
            self._leases = [TierLease(tiers, family, keys, HOST, is_counted=False) for family, keys in pairs]
            self.held_blocks = min(lease.stop for lease in self._leases)

    def release(self) -> None:
        self.held_blocks = 0
        while self._leases:
            self._leases.pop().end(0)

    def copy_held(self, layer: int, blocks: Int64s, pages: HeadPages) -> None:
        """With no lease of its own, which is most of a small load's time."""
        number, own = self._homes[layer]
        part = self._part(number, blocks, pages)
        copy = Copy(
            part, range(own, own + 1), Packed(part.page_ids, self._leases[number].in_memory[0].addresses[blocks])
        )
        if self._executor.submit(TransferPlan(len(blocks), [copy]), [self._executor.fence()]).wait() < len(blocks):
            raise BlockLostError("a block of the context could not be copied from the host tier")

    def load(self, layer: int, blocks: Int64s, pages: HeadPages) -> Load:
        self._runtime.check_usable()
        part = self._part(self._homes[layer][0], blocks, pages)
        return Load(self._runtime, self._executor, HOST | DISK, [part], range(layer, layer + 1), promote=False)

    def _part(self, number: int, blocks: Int64s, pages: HeadPages) -> Part:
        keys, page_ids = self._keys[number][blocks], np.arange(len(blocks))
        return Part(self._families[number], self._layers[number], 0, pages, 0, keys, page_ids)
