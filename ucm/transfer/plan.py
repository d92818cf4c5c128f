"""A transfer, as data. Positions count a part's blocks from 0, and layers count within its family."""

import bisect
import functools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ucm.base.arrays import Int64s, Keys, Packed
from ucm.base.family import Family
from ucm.base.owners import UNKNOWN_OWNER
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.read import Run
from ucm.transfer.pages import Pages


class Part(NamedTuple):
    """One layer group's share of a call. A window group's may start after the call's first block."""

    family: Family
    layers: tuple[int, ...]  # the spec's numbers of the group's layers
    window_blocks: int
    pages: Pages | None  # None for a prefetch
    first: int
    keys: Keys
    page_ids: Int64s
    parent: Keys | None = None  # of a save's first block
    owner: int = UNKNOWN_OWNER

    @classmethod
    def of(
        cls,
        family: Family,
        keys: Keys,
        pages: Pages | None = None,
        parent: Keys | None = None,
        owner: int = UNKNOWN_OWNER,
    ) -> "Part":
        """A family by itself, with each block's position as its page id."""
        return cls(family, tuple(range(family.layers)), 0, pages, 0, keys, np.arange(len(keys)), parent, owner)

    def own_layers(self, layers: range) -> range:
        """The same layers, counted within the group."""
        return range(bisect.bisect_left(self.layers, layers.start), bisect.bisect_left(self.layers, layers.stop))

    def stages(self, own: range) -> Int64s:
        """The spec's numbers of these layers."""
        return _as_array(self.layers)[own.start : own.stop]


class Copy(NamedTuple):
    """Between the part's pages and whole blocks in memory."""

    part: Part
    layers: range
    blocks: Packed
    pool: Int64s | None = None  # by position: a block's new place in the GPU pool, or 0. It passes through there.


class Fetched(NamedTuple):
    """Cells that are not checked yet. Their fetch finds the outcome in `cells.intact` when it goes on."""

    layers: range
    positions: Int64s
    cells: Cells
    buffer: Mapping


class Filled(NamedTuple):
    """Layers of blocks that a daemon has checked, and keeps in its arena until their lease ends."""

    layers: range
    blocks: Packed


class Reached(NamedTuple):
    """All layers before `layer` have come, for at most `intact` leading blocks."""

    layer: int
    intact: int


class Fetch(Protocol):
    """Blocks behind a socket."""

    def pieces(self, take_buffer: Callable[[int], Mapping]) -> Generator[Fetched | Filled | Reached, None, None]: ...


class Read(NamedTuple):
    """Brings blocks into memory and checks them. Their copies to the part's pages follow it."""

    part: Part
    layers: range
    origin: Run | Fetch
    host: Int64s | None = None  # by position: where a block will stay in the host tier, or 0. A run has all or none.
    pool: Int64s | None = None


class TransferPlan(NamedTuple):
    blocks: int  # the call's leading ones that it brings, if nothing fails
    copies: Sequence[Copy]
    reads: Sequence[Read] = ()
    to_pages: bool = True
    lookahead: int = 1 << 16  # stages in flight beyond the oldest unfinished one
    timeout_s: float = float("inf")  # with no progress
    expires_at: float = float("inf")  # what is copied later is void, since its blocks may have been evicted


@functools.lru_cache(1024)
def _as_array(layers: tuple[int, ...]) -> Int64s:
    return np.array(layers, np.int64)
