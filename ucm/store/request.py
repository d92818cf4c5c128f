"""The arguments of a load or save, checked and split by layer group."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Grid, Int64s, Keys, Mask, spans
from ucm.base.family import Family
from ucm.base.sizes import KIB, MIB
from ucm.transfer.device import Stream
from ucm.transfer.pages import GroupPages
from ucm.transfer.table import CopyTable, Runs

# A step costs about 50 us in Python. Steps of half this size were 4% slower, and larger ones no faster.
_STEP_BYTES = 8 * MIB
# Scattered runs of 4 KiB copy up to 40% slower than these, so small pages go several layers at a time.
_GOOD_RUN_BYTES = 32 * KIB


class Tile(NamedTuple):
    """Some layers of some blocks, in an engine's pages and packed somewhere else."""

    layers: range
    positions: Int64s
    page_ids: Int64s
    packed: Grid
    source: Grid | None = None  # packed bytes that stand in for the pages

    def blocks(self, chosen: Mask) -> "Tile":
        source = self.source and self.source.blocks(chosen)
        return Tile(self.layers, self.positions[chosen], self.page_ids[chosen], self.packed.blocks(chosen), source)


@dataclass(frozen=True)
class Part:
    """One group's share of a transfer. A window group's may start after the first block of the call."""

    family: Family
    layers: tuple[int, ...]  # the spec's numbers of the group's layers
    window_blocks: int
    pages: GroupPages | None  # None for a prefetch
    first: int
    keys: Keys
    page_ids: Int64s
    parent: Keys | None = None  # of a save's first block
    is_encoded: bool = False

    def own_layers(self, layers: range) -> range:
        """The same layers, counted within the group."""
        return range(bisect.bisect_left(self.layers, layers.start), bisect.bisect_left(self.layers, layers.stop))

    def copy(self, stream: Stream, tile: Tile, to_pages: bool) -> None:
        if not self.pages or not len(tile.page_ids):
            return
        if tile.source:
            stream.copy(CopyTable(tile.source, tile.packed, Runs.contiguous(self.family.page_bytes), to_pages))
        else:
            self.pages.copy(stream, tile.layers, tile.page_ids, tile.packed, to_pages)

    def tiles(self, positions: Int64s, addresses: Int64s, layers: range) -> Iterator[Tile]:
        """Cuts the copy of whole blocks in memory into steps."""
        # In the pages' order, neighbours share page tables: 16% faster with pages of 4 KiB.
        order = np.argsort(self.page_ids[positions], kind="stable")
        positions, addresses = positions[order], addresses[order]
        step_pages = (self.pages and self.pages.step_pages) or max(1, _STEP_BYTES // self.family.page_bytes)
        by_layer = self.family.pages_at(addresses).by_layer
        page_ids, longest = self.page_ids[positions], _GOOD_RUN_BYTES // self.family.page_bytes
        for some in spans(layers, step_pages // max(1, len(positions)), longest):
            step_blocks = step_pages // len(some)
            for start in range(0, len(positions), step_blocks):
                cut = slice(start, start + step_blocks)
                yield Tile(some, positions[cut], page_ids[cut], Grid(by_layer[some.start : some.stop], addresses[cut]))
