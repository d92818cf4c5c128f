"""Runs plans whose pages are in host memory."""

import contextlib
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from ucm import _native
from ucm.base.sizes import KIB, MIB
from ucm.base.workers import Workers
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.read import Run
from ucm.transfer.executors.files import FilesExecutor
from ucm.transfer.executors.native import Bell, Pool, Step
from ucm.transfer.executors.streams import StreamExecutor
from ucm.transfer.job import Job, OnEnd
from ucm.transfer.plan import Copy, TransferPlan
from ucm.transfer.table import CopyTable, Event, Work

_MAX_THREADS = 8  # more than this do not raise one socket's memory bandwidth
_TILE_BYTES = 512 * KIB
_GOOD_RUN_BYTES = 32 * KIB  # scattered runs of 4 KiB copy slower than these, so small pages go several layers at a time
_MOST_BYTES_AT_ONCE = 256 * KIB  # the caller copies this much sooner than another thread wakes up
_LEAST_SORTED_BLOCKS = 64


class CpuExecutor:
    """Copies and reads from files run natively. A plan with a codec or a socket needs Python between its steps."""

    skips_host = False

    def __init__(self) -> None:
        threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        self._bell = Bell()
        self._pool = Pool("copy", threads, threads, is_polite=True)
        self.files = FilesExecutor(self._bell)
        self.streams = StreamExecutor(CpuDevice(threads), self.files)

    def fence(self) -> None:
        """The engine's writes are done when its calls return."""

    def submit(self, plan: TransferPlan, after: Sequence[Any], on_end: OnEnd | None = None) -> Job:
        if not _is_native(plan):
            return self.streams.submit(plan, (), on_end)
        if not plan.reads and sum(map(_size_bytes, plan.copies)) <= _MOST_BYTES_AT_ONCE:
            for copy in plan.copies:
                for table in _tables(copy, plan.to_pages):
                    _native.copy(table)
            job = Job(plan, on_end)
            job.finish()
            return job
        steps = [self.files.step_of(read) for read in plan.reads]
        for copy in plan.copies:
            steps += self._steps_of(copy, plan.to_pages)
        return self._bell.start(steps, plan, on_end)

    def prepare(self, arena: Mapping, folders: Sequence[Path], wait: bool) -> None:
        self.files.add_drives(folders)

    def rehearse(self, run_sizes_bytes: set[int]) -> None:
        pass

    def close(self, timeout_s: float) -> bool:
        stopped = self.streams.close(timeout_s), self.files.close(timeout_s), self._pool.stop(timeout_s)
        return all(stopped) and self._bell.stop(timeout_s)  # a stuck read still rings when it ends

    def _steps_of(self, copy: Copy, to_pages: bool) -> list[Step]:
        page_bytes, stages = copy.part.family.page_bytes, copy.part.stages(copy.layers)
        tile_pages = _TILE_BYTES // page_bytes
        tiling = tile_pages // len(copy.blocks.positions), _GOOD_RUN_BYTES // page_bytes, tile_pages
        tables = _tables(copy, to_pages)
        layers = len(stages) // len(tables)  # of each table
        return [
            Step(self._pool.handle, stages[number * layers : (number + 1) * layers], tiling, table)
            for number, table in enumerate(tables)
        ]


def _is_native(plan: TransferPlan) -> bool:
    for copy in plan.copies:
        if copy.part.pages and not copy.part.pages.is_plain:
            return False
    for read in plan.reads:
        if not isinstance(read.origin, Run) or (read.part.pages and not read.part.pages.is_uniform):
            return False
    return True


def _size_bytes(copy: Copy) -> int:
    return len(copy.layers) * len(copy.blocks.positions) * copy.part.family.page_bytes


def _tables(copy: Copy, to_pages: bool) -> list[CopyTable]:
    part, (positions, addresses) = copy.part, copy.blocks
    assert part.pages is not None
    page_ids = part.page_ids[positions]
    if len(page_ids) >= _LEAST_SORTED_BLOCKS:  # neighbours share page tables: 16% faster with pages of 4 KiB
        order = page_ids.argsort()
        page_ids, addresses = page_ids[order], addresses[order]
    return part.pages.tables(copy.layers, page_ids, part.family.pages_at(addresses).layers(copy.layers), to_pages)


class CpuDevice:
    name = "cpu"
    step_bytes = 8 * MIB

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._coders = Workers("codec", threads, on_demand=True)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def rehearse(self, run_bytes: int) -> None:
        pass

    def new_stream(self) -> "CpuStream":
        return CpuStream(self._coders, 2 * self._threads)

    def fence(self) -> None:
        pass

    def order(self, stream: Any, event: Event) -> None:
        event.synchronize()

    def pin(self, mapping: Mapping) -> None:
        """Threads reach all host memory."""

    def close(self, timeout_s: float) -> bool:
        return self._coders.stop(timeout_s)


class CpuStream:
    """Copies are done when they return. Torch's work goes to other threads, since no piece of it needs another."""

    def __init__(self, coders: Workers, most_running: int) -> None:
        self._coders = coders
        self._most_running = most_running  # a cancel waits for them
        self._running: deque[Future[None]] = deque()

    def wait(self, event: None) -> None:
        pass

    def copy(self, table: CopyTable) -> None:
        _native.copy(table)

    def run(self, work: Work) -> None:
        if len(self._running) == self._most_running:
            self._running.popleft().result()
        self._running.append(self._coders.submit(work, _native.copy))

    def record(self) -> "_Futures":
        return _Futures(list(self._running))


class _Futures:
    def __init__(self, futures: list[Future[None]]) -> None:
        self._futures = futures

    def query(self) -> bool:
        return all(future.done() for future in self._futures)

    def synchronize(self) -> None:
        wait(self._futures)
        for future in self._futures:
            future.result()
