"""Runs plans by queueing their copies on a device's streams, with an event behind each step."""

import contextlib
import functools
import heapq
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from ucm.base.workers import NICE, Workers
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.read import Run
from ucm.transfer.executors import feeds
from ucm.transfer.executors.delivery import deliver
from ucm.transfer.executors.feeds import Feed, HostRead, Started
from ucm.transfer.executors.files import FilesExecutor
from ucm.transfer.executors.gds import Gds
from ucm.transfer.executors.staging import Staging
from ucm.transfer.executors.stream_job import Device, StreamJob
from ucm.transfer.job import END, OnEnd
from ucm.transfer.plan import Read, TransferPlan
from ucm.transfer.table import Event, Stream

_log = logging.getLogger(__name__)

_READING_JOBS = 32  # a drive that hangs can hold as many of them as it has requests in flight
_BUFFERS_BEING_COPIED = 2  # for each job


class StreamExecutor:
    def __init__(self, device: Device, files: FilesExecutor, gds: Gds | None = None) -> None:
        self.device = device
        self.gds = gds
        self._files = files
        self._staging = Staging(self._pinned_buffer)
        self._idle_streams: dict[bool, list[Stream]] = {True: [], False: []}  # torch has few, and each caches memory
        # By `to_pages`. Queueing never waits for a drive or for the device, so one thread does it for all such plans.
        self._launchers = {True: Workers("load", 1), False: Workers("store", 1, NICE)}
        self._finishers = {True: Workers("loaded", 1), False: Workers("stored", 1)}
        self._readers = Workers("read", _READING_JOBS, on_demand=True)
        self._rehearsed_bytes: set[int] = set()
        self._pinner = Workers("pin", 1)

    @property
    def skips_host(self) -> bool:
        return bool(self.gds and self.gds.is_in_use)

    def fence(self) -> Any:
        return self.device.fence()

    def submit(self, plan: TransferPlan, after: Sequence[Any], on_end: OnEnd | None = None) -> StreamJob:
        job = StreamJob(plan, on_end, self.device)
        workers = self._readers if plan.reads else self._launchers[plan.to_pages]
        workers.start(functools.partial(self._run, job, plan, after))
        return job

    def prepare(self, arena: Mapping, folders: Sequence[Path], wait: bool) -> None:
        self._files.add_drives(folders)
        if self.gds:
            self.gds.add_folders(folders)
        pinned = self._pinner.submit(self.device.pin, arena)
        if wait:
            pinned.result()

    def rehearse(self, run_sizes_bytes: set[int]) -> None:
        for run_bytes in run_sizes_bytes - self._rehearsed_bytes:
            self._rehearsed_bytes.add(run_bytes)
            self._pinner.submit(self.device.rehearse, run_bytes)

    def close(self, timeout_s: float) -> bool:
        pools = self._readers, *self._launchers.values(), *self._finishers.values(), self._pinner
        stopped = [pool.stop(timeout_s) for pool in pools]
        if not all(stopped) or (self.gds and not self.gds.close(timeout_s)):
            return False
        self._staging.clear()
        return self.device.close(timeout_s)

    def steps(self, job: StreamJob, plan: TransferPlan, stream: Stream) -> Generator[None, None, None]:
        """Queues a step at a time, always for the earliest layer. A step's bytes stay until the next one starts."""
        waiting = [(stage, number, feed) for number, (stage, feed) in enumerate(self._feeds(plan))]
        heapq.heapify(waiting)
        held: deque[tuple[Event | None, Callable[[], None]]] = deque()
        try:
            while waiting and job.gate.is_open:
                _, number, feed = waiting[0]
                if (news := next(feed, None)) is None:
                    heapq.heappop(waiting)
                    continue
                heapq.heapreplace(waiting, (news.next_stage, number, feed))
                job.cut(news.intact)
                if arrival := news.arrival:
                    try:
                        deliver(job, arrival, stream, plan.to_pages)
                    finally:
                        if arrival.give_back:
                            held.append((job.last_event, arrival.give_back))
                job.mark(min(waiting[0][0], END - 1), has_moved=not news.is_idle)
                yield
                # On a CPU the copies are done, and the next step finds the same buffer in the cache.
                while held and (len(held) > _BUFFERS_BEING_COPIED or held[0][0] is None):
                    job.land(held[0][0])
                    held.popleft()[1]()
        except Exception:
            _log.exception("a transfer failed, and counts as a miss")
            job.cut(0)
        finally:
            for _, _, feed in waiting:
                feed.close()
            for event, give_back in held:
                job.land(event)
                give_back()

    def _run(self, job: StreamJob, plan: TransferPlan, after: Sequence[Any]) -> None:
        started_at = time.monotonic()
        try:
            with self.device.in_use(), self._stream(plan.to_pages) as stream:
                for fence in after:  # kernels that the engine queued earlier may still use these pages
                    stream.wait(fence)
                for _ in self.steps(job, plan, stream):
                    pass
        except Exception:
            _log.exception("a transfer could not start, and counts as a miss")
            job.cut(0)
        job.mark(END)
        end = functools.partial(self._end, job, plan, after, started_at)
        if plan.reads:
            end()
        else:
            self._finishers[plan.to_pages].start(end)

    def _end(self, job: StreamJob, plan: TransferPlan, after: Sequence[Any], started_at: float) -> None:
        """It has the plan so that the engine's tensors outlive the copies."""
        with contextlib.suppress(RuntimeError), self.device.in_use():  # the device's fault shows again below
            if after and not after[-1].query():
                after[-1].synchronize()
                job.engine_wait_s = time.monotonic() - started_at
        job.land(job.last_event)
        try:
            job.finish()
        except Exception:
            _log.exception("a transfer failed at its end")

    @contextlib.contextmanager
    def _stream(self, to_pages: bool) -> Iterator[Stream]:
        """A load never shares a save's, which may be waiting for a whole forward pass."""
        idle = self._idle_streams[to_pages]
        try:
            stream = idle.pop()
        except IndexError:
            stream = self.device.new_stream()
        yield stream
        if self.device.name != "cpu":  # a CPU's keeps the errors of its last plan
            idle.append(stream)

    def _feeds(self, plan: TransferPlan) -> list[tuple[int, Feed]]:
        """Each with its first stage."""
        step_bytes = self.device.step_bytes
        found = [(copy.part.layers[copy.layers.start], feeds.from_memory(copy, step_bytes)) for copy in plan.copies]
        staying: dict[int, list[Read]] = {}  # by their first stage, which tells the parts apart
        passing: list[Read] = []
        for read in plan.reads:
            stage = read.part.layers[read.layers.start]
            if not isinstance(read.origin, Run):
                found.append((stage, feeds.from_a_socket(read, self._staging, step_bytes)))
            elif read.host is None:
                passing.append(read)
            else:
                staying.setdefault(stage, []).append(read)
        found += [
            (stage, feeds.into_the_host_tier(reads, plan.lookahead, self._files, step_bytes))
            for stage, reads in staying.items()
        ]
        if passing:
            stage = min(read.part.layers[read.layers.start] for read in passing)
            found.append((stage, feeds.through_buffers(passing, plan.lookahead, self._start_read, self._has_plenty)))
        return found

    def _start_read(self, read: Read, layers: range) -> Started:
        through_host = functools.partial(HostRead, self._files, self._staging, read, layers)
        if self.gds and isinstance(read.origin, Run) and self.gds.serves(read.origin.region):
            return self.gds.start(read.origin, layers, through_host)
        return through_host()

    def _has_plenty(self) -> bool:
        return self._staging.has_plenty and (not self.gds or self.gds.staging.has_plenty)

    def _pinned_buffer(self, size_bytes: int) -> Mapping:
        buffer = Mapping(size_bytes)
        self.device.pin(buffer)
        return buffer
