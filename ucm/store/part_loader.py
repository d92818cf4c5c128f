"""The steps that load one layer group."""

import functools
import time
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ucm import _native
from ucm.base.arrays import Int64s, Mask
from ucm.storage_backends.nvme.read import Cells, HostReadBuffer
from ucm.store.books.index import GPU, HOST
from ucm.store.lease import Lease
from ucm.store.request import Part, Tile
from ucm.store.runtime import Runtime
from ucm.transfer.device import CPU, Stream
from ucm.transfer.pipeline import Executor, Pipeline, Step
from ucm.transfer.routes import Route
from ucm.transfer.table import CopyTable, Runs


class Outlet(Executor, Protocol):
    """Takes the place of an engine's pages, and runs the load's steps itself, one at a time."""

    def emit(self, tile: Tile) -> None: ...


class PartLoader:
    """Loads the blocks of one lease, which are the part's from `start` on. A step ends when its bytes have landed."""

    def __init__(
        self,
        route: Route,
        fence: object,
        pipeline: Pipeline,
        part: Part,
        lease: Lease,
        start: int,
        outlet: Outlet | None,
    ) -> None:
        self.route = route
        self.lease = lease
        self.start = start
        self.targets: dict[int, Int64s] = {}  # of the part's promotion
        self.filled = GPU | HOST
        self.engine_wait_s = 0.0  # which says nothing about the tier's speed
        self._fence = fence
        self._pipeline = pipeline
        self._part = part
        self._outlet = outlet

    def steps(self, layers: range, runtime: Runtime) -> Iterator[Step]:
        part, own = self._part, self._part.own_layers(layers)
        for positions, addresses in self.lease.in_memory if part.pages or self._outlet else []:
            for tile in part.tiles(positions + self.start, addresses, own):
                copy = functools.partial(self._copy, tile)
                yield Step(part.layers[tile.layers.start], self._outlet or runtime.copiers, copy)
        for layer, workers, run in self.lease.steps(self, own, runtime.readers):
            yield Step(part.layers[layer], self._outlet or workers, run)

    def end(self, intact: int) -> None:
        self.lease.end(intact - self._part.first - self.start)

    def cut(self, count: int) -> None:
        self._pipeline.cut(self._part.first + self.start + count)

    def accept(self, layers: range, positions: Int64s, cells: Cells) -> Mask:
        in_part, intact = positions + self.start if self.start else positions, cells.check.intact
        tile = Tile(layers, in_part, self._part.page_ids[in_part], cells.addresses)
        if not self._copy_while_checking(tile, cells):
            self._copy(tile.blocks(cells.verify()))
        # Reading goes on after a fault, so that one load finds all the damage and one save repairs it.
        if np.count_nonzero(intact) < len(intact):
            self.cut(int(positions[~intact].min()))
            tile = tile.blocks(intact)
        if HOST in self.targets and isinstance(cells.buffer, HostReadBuffer):
            chosen = self.targets[HOST][tile.positions] != 0
            pages, runs = self._into(HOST, tile).packed, Runs.contiguous(self._part.family.page_bytes)
            CPU.copy(CopyTable(pages, tile.packed.blocks(chosen), runs, to_pages=True))
        elif HOST in self.targets:
            self.filled &= ~HOST
        return intact

    def _copy_while_checking(self, tile: Tile, cells: Cells) -> bool:
        """A CPU copies each cell while the check has it in the cache, which takes 40% less time."""
        pages = self._part.pages
        if self.route.device is not CPU or not pages or not pages.is_uniform:
            return False
        with self._pipeline.gate as is_open:
            if is_open:
                _native.copy(pages.tables(tile.layers, tile.page_ids, tile.packed, True)[0], cells.check)
            return is_open

    def _copy(self, tile: Tile) -> None:
        if self._outlet:
            self._outlet.emit(tile)
            return
        stream = self.route.device.stream()
        with self._pipeline.gate as is_open:
            if not is_open:
                return
            try:
                self._await_engine(stream)
                self._part.copy(stream, tile, to_pages=True)
                if GPU in self.targets:
                    self._part.copy(stream, self._into(GPU, tile), to_pages=False)
            finally:
                stream.synchronize()
        if time.monotonic() > self.lease.expires_at:  # this process may have been frozen in the middle
            self.cut(0)

    def _await_engine(self, stream: Stream) -> None:
        """Kernels that the engine queued earlier may still use these pages."""
        stream.wait(self._fence)
        if self._fence is not None and not self.engine_wait_s:
            started_at = time.monotonic()
            stream.synchronize()
            self.engine_wait_s = max(self.engine_wait_s, time.monotonic() - started_at)

    def _into(self, tier: int, tile: Tile) -> Tile:
        """The blocks that have room in a faster tier, with their places there as the packed side."""
        targets = self.targets[tier][tile.positions]
        return tile._replace(packed=self._part.family.pages_at(targets).layers(tile.layers)).blocks(targets != 0)
