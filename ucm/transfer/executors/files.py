"""Reads and writes the drives. Each has a queue of its own, and as many requests in flight as it has threads."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ucm.base.arrays import Grid, Int64s, Tags
from ucm.base.sizes import SECTOR_BYTES
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.format import Segment
from ucm.storage_backends.nvme.read import MAX_GAP_BYTES, Run
from ucm.storage_backends.nvme.region import Region
from ucm.transfer.executors.native import Bell, NativeJob, Pool, Step, Stored
from ucm.transfer.job import OnEnd
from ucm.transfer.plan import Part, Read, TransferPlan
from ucm.transfer.table import CopyTable

QUEUE_DEPTH = 16  # of up to 2 MiB each: 2 ms of a fifth-generation drive

_WRITE_DEPTH = 4


class FilesExecutor:
    def __init__(self, bell: Bell) -> None:
        self._bell = bell
        self._queues: dict[Path, Pool] = {}
        self._lock = threading.Lock()

    def add_drives(self, folders: Sequence[Path]) -> None:
        """Starts their threads now, so that no request does."""
        for folder in folders:
            self._queue(folder)

    def step_of(self, read: Read, memory: Grid | None = None) -> Step:
        """It also fills the part's pages, which must be in host memory. `memory` stands for the read's own places."""
        part, layers, run = read.part, read.layers, read.origin
        assert isinstance(run, Run)
        cells, table = run.cells().layers(layers), None
        if read.host is not None:
            memory = part.family.pages_at(read.host[run.positions]).layers(layers)
        if part.pages:
            (table,) = part.pages.tables(layers, part.page_ids[run.positions], cells.pages, to_pages=True)
        return self._step(run, part.stages(layers), _stored(run, cells, memory), table, run.positions + part.first)

    def start(self, steps: Sequence[Step], plan: TransferPlan) -> NativeJob:
        return self._bell.start(steps, plan)

    def check(self, runs: Sequence[Run], layers: range | None, addresses: Int64s | None = None) -> None:
        """Reads one family's runs, and marks their damaged blocks. They stay at `addresses`, by position."""
        part = Part.of(runs[0].segment.family, np.zeros((0, 4), np.uint64))
        steps = [self.step_of(Read(part, layers or range(part.family.layers), run, addresses)) for run in runs]
        job = self.start(steps, TransferPlan(0, ()))
        job.wait()
        job.raise_error()

    def write(self, region: Region, segment: Segment, addresses: Int64s, tags: Tags, on_end: OnEnd | None) -> NativeJob:
        """Seals and writes the segment's cells, from whole blocks in host memory."""
        slots = np.arange(segment.count)
        run = Run.of(region, segment, slots, tags, slots)
        stored = _stored(run, run.cells(), segment.family.pages_at(addresses))
        return self._bell.start([self._step(run, None, stored)], TransferPlan(0, (), to_pages=False), on_end)

    def close(self, timeout_s: float) -> bool:
        with self._lock:
            stopped = [queue.stop(timeout_s) for queue in self._queues.values()]
        return all(stopped)

    def _step(
        self,
        run: Run,
        stages: Int64s | None,
        stored: Stored,
        table: CopyTable | None = None,
        positions: Int64s | None = None,
    ) -> Step:
        return Step(
            self._queue(run.region.folder).handle, stages, (run.layers_per_read(), 0, 0), table, stored, positions
        )

    def _queue(self, folder: Path) -> Pool:
        with self._lock:
            if folder not in self._queues:
                self._queues[folder] = Pool("drive", QUEUE_DEPTH, _WRITE_DEPTH)
            return self._queues[folder]


def _stored(run: Run, cells: Cells, memory: Grid | None) -> Stored:
    is_apart = run.segment.has_trailers_apart
    assert not (is_apart and memory and (memory.by_block % SECTOR_BYTES).any()), "direct I/O needs aligned pages"
    assert run.region.cell_key or not run.region.sealing, "without its key, a region would look damaged"
    return Stored(run.region.file, cells, memory, is_apart, MAX_GAP_BYTES, run.region.cell_key)
