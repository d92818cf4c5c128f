"""Jobs that the compiled module runs from start to end, on threads that never take the GIL."""

import contextlib
import itertools
import logging
import os
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from ucm import _native
from ucm.base.arrays import Grid, Int64s
from ucm.base.workers import Workers
from ucm.storage_backends.nvme.cells import Cells
from ucm.transfer.job import END, Job, OnEnd
from ucm.transfer.plan import TransferPlan
from ucm.transfer.table import CopyTable

_log = logging.getLogger(__name__)

_TOKEN_BYTES = 8


class Pool:
    """Loads go first. While any is running, saves have one thread."""

    def __init__(self, name: str, threads: int, most_saving: int, is_polite: bool = False) -> None:
        """A polite thread that wakes up does not take the core of the one that woke it."""
        self._is_polite = is_polite
        self.handle = _native.new_pool(threads, most_saving)
        self._workers = Workers(name, threads)
        for _ in range(threads):
            self._workers.start(self._serve)

    def stop(self, timeout_s: float) -> bool:
        _native.stop_pool(self.handle)
        return self._workers.stop(timeout_s)

    def _serve(self) -> None:
        if self._is_polite:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        _native.serve_pool(self.handle)


class Stored(NamedTuple):
    file: "_native.File"
    cells: Cells  # by their offsets in the file
    memory: Grid | None  # a write's pages, or where a read's will stay
    has_trailers_apart: bool
    most_gap_bytes: int
    key: bytes | None  # of encrypted cells


class Step(NamedTuple):
    """A copy has a table. A read has `stored`, and a table if it fills pages. A write has no stages."""

    pool: "_native.Pool"
    stages: Int64s | None
    tiling: tuple[int, int, int]  # layers in the first tile and in any, and pages in one
    table: CopyTable | None
    stored: Stored | None = None
    positions: Int64s | None = None  # of a read's blocks, in the job's count


class NativeJob(Job):
    def __init__(self, plan: TransferPlan, on_end: OnEnd | None) -> None:
        super().__init__(plan, on_end)
        self.error = 0  # the number of the first that a write met, or that kept a read from starting
        self.handle: _native.Job | None = None

    def is_idle(self, timeout_s: float = 0) -> bool:
        """Whether nothing is running. After a cancel, reads in flight still end by themselves."""
        return self._reach(END, timeout_s)

    def has_layer(self, layer: int, timeout_s: float) -> bool:
        return self._reach(layer + 1, timeout_s)

    def idle_s(self) -> float:
        return time.monotonic() - self._progress_at()

    def raise_error(self) -> None:
        if self.error:
            raise OSError(self.error, os.strerror(self.error))

    def finish(self) -> None:
        self._take_state()
        super().finish()
        self.handle = None  # its steps refer to the engine's tensors

    def _reach(self, stages: int, timeout_s: float) -> bool:
        if (handle := self.handle) and not _native.wait_job(handle, stages, timeout_s):
            return False
        self._take_state()
        return True

    def _take_state(self) -> None:
        if handle := self.handle:
            intact, _, self.error = _native.job_state(handle)
            if intact < self.intact:
                self.cut(intact)

    def _progress_at(self) -> float:
        handle = self.handle
        return _native.job_state(handle)[1] if handle else super()._progress_at()

    def _close_gate(self) -> None:
        if handle := self.handle:
            _native.close_job(handle)


class Bell:
    """Starts native jobs, and finishes those that nobody waits for. Each rings it through a pipe at its end."""

    def __init__(self) -> None:
        self._heard, self._rung = os.pipe()
        for descriptor in (self._heard, self._rung):
            weakref.finalize(self, os.close, descriptor).atexit = False  # the store closes at exit, and rings it
        self._running: dict[int, NativeJob | None] = {}
        self._tokens = itertools.count(1)
        self._listener = Workers("bell", 1)
        self._listener.start(self._listen)

    def start(self, steps: Iterable[Step], plan: TransferPlan, on_end: OnEnd | None = None) -> NativeJob:
        job, token = NativeJob(plan, on_end), next(self._tokens)
        job.handle = _native.start_job(tuple(steps), plan.blocks, plan.lookahead, not plan.to_pages, self._rung, token)
        self._meet(token, job)
        return job

    def stop(self, timeout_s: float) -> bool:
        os.write(self._rung, bytes(_TOKEN_BYTES))
        return self._listener.stop(timeout_s)

    def _listen(self) -> None:
        while token := int.from_bytes(os.read(self._heard, _TOKEN_BYTES), "little"):
            try:
                self._meet(token, None)
            except Exception:
                _log.exception("a transfer failed at its end")

    def _meet(self, token: int, job: NativeJob | None) -> None:
        """A short job may ring before its starter has the GIL back. Whichever of the two comes second finishes it."""
        other = self._running.setdefault(token, job)
        if other is not job:
            del self._running[token]
            ended = job or other
            assert ended is not None
            ended.finish()
