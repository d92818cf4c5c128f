"""A job whose copies run on a stream, and what it needs of a device."""

import bisect
import logging
import threading
import time
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ucm.storage_backends.memory import Mapping
from ucm.transfer.gate import Gate
from ucm.transfer.job import END, Job, OnEnd
from ucm.transfer.plan import TransferPlan
from ucm.transfer.table import Event, Stream

_log = logging.getLogger(__name__)


class Device(Protocol):
    name: str
    step_bytes: int  # the most that one step copies

    def in_use(self) -> AbstractContextManager[None]:
        """Around the calls of any thread but the engine's."""

    def new_stream(self) -> Stream: ...

    def rehearse(self, run_bytes: int) -> None: ...

    def fence(self) -> Any: ...

    def order(self, stream: Any, event: Event) -> None:
        """Makes one of the engine's streams, or with None its current one, wait for the event."""

    def pin(self, mapping: Mapping) -> None:
        """Lets copies reach this memory by themselves, for as long as the caller keeps it. It never raises."""

    def close(self, timeout_s: float) -> bool: ...


class StreamJob(Job):
    """One thread queues the steps. Any may wait for their events, or make a stream do so."""

    def __init__(self, plan: TransferPlan, on_end: OnEnd | None, device: Device) -> None:
        super().__init__(plan, on_end)
        self.gate = Gate()
        self.queued_stages = 0
        self.last_event: Event | None = None
        self.is_on_cpu = device.name == "cpu"
        self._device = device
        self._marks: list[tuple[int, Event | None]] = []  # so many stages have landed once that event has happened
        self._changed = threading.Condition()
        self._moved_at = time.monotonic()

    def mark(self, stages: int, has_moved: bool = True) -> None:
        """The copies of this many stages are queued. With END, nothing more will be, and no read is in flight."""
        if has_moved:
            self._moved_at = time.monotonic()
        if stages > self.queued_stages:
            with self._changed:
                self._marks.append((stages, self.last_event))
                self.queued_stages = stages
                self._changed.notify_all()

    def land(self, event: Event | None) -> None:
        try:
            if event:
                with self._device.in_use():
                    event.synchronize()
        except Exception:
            _log.exception("a copy failed, and its transfer counts as a miss")
            self.cut(0)

    def order_after(self, layer: int, stream: Any) -> int:
        if self.is_on_cpu or not self._await_queued(layer + 1):
            return self.wait_layer(layer)
        if event := self._event_behind(layer + 1):
            self._device.order(stream, event)
        return self.intact

    def _await_queued(self, stages: int) -> bool:
        """False at the deadline, or after a cancel."""
        with self._changed:
            while self.queued_stages < stages and self.gate.is_open and (left_s := self._left_s()) > 0:
                self._changed.wait(min(left_s, threading.TIMEOUT_MAX))
            return self.queued_stages >= stages

    def _event_behind(self, stages: int) -> Event | None:
        return self._marks[bisect.bisect_left(self._marks, stages, key=lambda mark: mark[0])][1]

    def _reach(self, stages: int, timeout_s: float) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self.queued_stages >= stages, timeout_s):
                return False
        self.land(self._event_behind(stages))
        return True

    def _progress_at(self) -> float:
        """Copies that wait for the engine's own kernels are no stall, and could not be taken back."""
        return time.monotonic() if self.queued_stages == END else self._moved_at

    def _close_gate(self) -> None:
        self.gate.close()
        self.land(self.last_event)  # what is queued cannot be taken back
        with self._changed:
            self._changed.notify_all()
