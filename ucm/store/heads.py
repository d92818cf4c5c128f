"""Reads single KV heads of any of a sequence's blocks, one layer at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ucm.base.arrays import Grid, Int64s
from ucm.base.keys import key_array
from ucm.store.books.index import DISK, HOST
from ucm.store.load import Load
from ucm.store.local.lease import TierLease
from ucm.store.request import Part
from ucm.store.view import KVView
from ucm.transfer.device import Stream
from ucm.transfer.pages import GroupPages
from ucm.transfer.table import CopyTable, Runs

if TYPE_CHECKING:
    import torch


class HeadPages(GroupPages):
    """Stands for pages in a load. Page `n` is a row of `places`: where in `target` each head goes, or -1."""

    def __init__(self, target: "torch.Tensor", places: Int64s) -> None:
        assert target.is_contiguous() and places.max() < len(target), "executors trust the addresses"
        self.is_uniform = False  # so a cell is verified whole before its heads are copied
        self._target = target  # [places, block_tokens, width]
        self._places = places
        self._head_bytes = target.stride(0) * target.element_size()

    def tables(self, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> list[CopyTable]:
        places = self._places[page_ids]
        blocks, heads = np.nonzero(places >= 0)
        pages = Grid(np.array([self._target.data_ptr()], np.int64), places[blocks, heads] * self._head_bytes)
        stored = Grid(packed.by_layer, packed.by_block[blocks] + heads * self._head_bytes)
        return [CopyTable(pages, stored, Runs.contiguous(self._head_bytes), to_pages)]


class HeadReader:
    """For a spec in the `packed` layout with no codec. Blocks are numbered in the order in which they were added."""

    def __init__(self, view: KVView, device: str) -> None:
        self._runtime = view.runtime
        self._route = view.runtime.route_to(device)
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
            self.held_blocks = min(lease.count for lease in self._leases)

    def release(self) -> None:
        self.held_blocks = 0
        while self._leases:
            self._leases.pop().end(0)

    def copy_held(self, layer: int, blocks: Int64s, pages: HeadPages) -> None:
        """On the calling thread, which spares a few pages a load's 0.3 ms of set-up."""
        number, own = self._homes[layer]
        addresses = self._leases[number].in_memory[0].addresses[blocks]
        packed = Grid(np.array([own * self._families[number].page_bytes], np.int64), addresses)
        fence = self._route.device.fence()
        stream: Stream = self._route.device.stream()
        try:
            stream.wait(fence)
            pages.copy(stream, range(own, own + 1), np.arange(len(blocks)), packed, to_pages=True)
        finally:
            stream.synchronize()

    def load(self, layer: int, blocks: Int64s, pages: HeadPages) -> Load:
        self._runtime.check_usable()
        number, _ = self._homes[layer]
        keys, page_ids = self._keys[number][blocks], np.arange(len(blocks))
        part = Part(self._families[number], self._layers[number], 0, pages, 0, keys, page_ids)
        return Load(self._runtime, self._route, HOST | DISK, [part], range(layer, layer + 1), promote=False)
