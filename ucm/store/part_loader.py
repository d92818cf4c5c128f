"""The steps that load one layer group."""

import functools
from collections.abc import Iterator

import numpy as np

from ucm import _native
from ucm.arrays import Int64s
from ucm.storage_backends.nvme.read import Cells, HostReadBuffer, Run
from ucm.store.index import GPU, HOST
from ucm.store.request import Part, Tile
from ucm.store.runtime import Runtime
from ucm.store.tiers import Lease
from ucm.transfer.device import CPU
from ucm.transfer.pipeline import Pipeline, Step
from ucm.transfer.routes import Route
from ucm.transfer.table import CopyTable, Runs


class PartLoader:
    """Steps run on worker threads, and end only when their bytes have landed."""

    def __init__(
        self, runtime: Runtime, route: Route, fence: object, pipeline: Pipeline, part: Part, lease: Lease
    ) -> None:
        self._runtime = runtime
        self._route = route
        self._fence = fence
        self._pipeline = pipeline
        self._part = part
        self._lease = lease
        self._promoted_to = GPU | HOST
        # For each faster tier: the address of each block's new place there, or 0.
        self._targets = {tier: np.zeros(len(lease.rows), np.int64) for tier in lease.promotions}
        for tier, slots in lease.promotions.items():
            self._targets[tier][slots.positions] = slots.tier.address + slots.offsets

    def steps(self, layers: range) -> Iterator[Step]:
        part, runtime, own = self._part, self._runtime, self._part.own_layers(layers)
        for source in self._lease.sources if part.pages else []:
            for tile in part.tiles(source, own):
                yield Step(part.layers[tile.layers.start], runtime.copiers, functools.partial(self._copy, tile))
        for run in self._lease.runs:
            read = functools.partial(self._read, run, part.page_ids[run.positions])
            for some in run.reads(own):
                yield Step(part.layers[some.start], runtime.readers, functools.partial(read, some))

    def release(self, intact: int) -> None:
        self._runtime.tiers.end_lease(self._lease, intact - self._part.first, self._promoted_to)

    def _read(self, run: Run, page_ids: Int64s, layers: range) -> None:
        cells = self._route.read(run, layers)
        tile, intact = Tile(layers, run.positions, page_ids, cells.addresses), cells.check.intact
        if not self._copy_while_checking(tile, cells):
            self._copy(tile.blocks(cells.verify()))
        # Reading goes on after a fault, so that one load finds all the damage and one save repairs it.
        if np.count_nonzero(intact) < len(intact):
            self._runtime.tiers.report_damage(run, self._lease.rows[run.positions[~intact]])
            self._pipeline.cut(self._part.first + int(run.positions[~intact].min()))
            tile = tile.blocks(intact)
        if HOST in self._targets and isinstance(cells.buffer, HostReadBuffer):
            chosen = self._targets[HOST][tile.positions] != 0
            pages, runs = self._into(HOST, tile).packed, Runs.contiguous(self._part.family.page_bytes)
            CPU.copy(CopyTable(pages, tile.packed.blocks(chosen), runs, to_pages=True))
        elif HOST in self._targets:
            self._promoted_to &= ~HOST

    def _copy_while_checking(self, tile: Tile, cells: Cells) -> bool:
        """A CPU copies each cell while the check has it in the cache, which takes 40% less time."""
        pages = self._part.pages
        if self._route.device is not CPU or not pages or not pages.is_uniform:
            return False
        with self._pipeline.gate as is_open:
            if is_open:
                _native.copy(pages.tables(tile.layers, tile.page_ids, tile.packed, True)[0], cells.check)
            return is_open

    def _copy(self, tile: Tile) -> None:
        stream = self._route.device.stream()
        with self._pipeline.gate as is_open:
            if not is_open:
                return
            try:
                stream.wait(self._fence)  # kernels that the engine queued earlier may still use these pages
                self._part.copy(stream, tile, to_pages=True)
                if GPU in self._targets:
                    self._part.copy(stream, self._into(GPU, tile), to_pages=False)
            finally:
                stream.synchronize()

    def _into(self, tier: int, tile: Tile) -> Tile:
        """The blocks that have room in a faster tier, with their places there as the packed side."""
        targets = self._targets[tier][tile.positions]
        return tile._replace(packed=self._part.family.pages_at(targets).layers(tile.layers)).blocks(targets != 0)
