"""Stands between the store and one remote, so that its faults cost only hits."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ucm.base.errors import DiskError
from ucm.base.metrics import Counters
from ucm.base.workers import Workers
from ucm.storage_backends.remote import Remote, reason_of

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_THREADS = 48
_PING_EVERY_S = 0.3
_PROBE_EVERY_S = 0.5


class Guard:
    """Once it is silent, calls skip the remote at once, until it answers a probe in the background."""

    def __init__(self, name: str, remote: Remote, counters: Counters, silence_s: float) -> None:
        self.name = name
        self.why_down: str | None = None
        self.pace = remote.pace
        self._remote = remote
        self._silence_s = silence_s
        self._last_refusal = ""
        self._counters = counters
        self._workers = Workers("remote", _THREADS)  # a dead mount, or a client's retries, can outlast any timeout
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._is_probing = False
        self._writes: set[Future[Any]] = set()  # that are running, also after their callers gave up

    def attempt(self, call: Callable[[Remote], _Result], timeout_s: float, is_write: bool = False) -> _Result | None:
        """A long call goes on only while the remote answers pings. One that is refused, as when full, is no outage."""
        if self.why_down:
            return None
        future, deadline = self._workers.submit(call, self._remote), time.monotonic() + timeout_s
        if is_write:
            self._writes.add(future)
            future.add_done_callback(self._writes.discard)
        while not wait([future], max(0, min(_PING_EVERY_S, deadline - time.monotonic()))).done:
            if time.monotonic() >= deadline:
                self._go_down(f"no answer for {timeout_s:g} s")
            if self.why_down or (deadline - time.monotonic() > self._silence_s and not self._answers()):
                return None
        if not self._is_probing and (reason := self._remote.why_partly_down):
            self._report(f"{self.name} is in use, but {reason}")
        if (error := future.exception()) is None:
            return future.result()
        self._counters.add("remote_errors")
        reason = reason_of(error)
        if self._answers() and reason != self._last_refusal:
            _log.warning("%s refused a call: %s", self.name, reason)
        self._last_refusal = reason
        return None

    def insist(self, doing: str, call: Callable[[Remote], _Result], timeout_s: float) -> _Result:
        """For a removal. It runs after the writes that have begun, or one could bring a value back."""

        def after_writes(remote: Remote) -> list[_Result]:
            wait(self._writes.copy())
            return [call(remote)]

        self.look_again()
        if (result := self.attempt(after_writes, timeout_s)) is None:
            raise DiskError(f"cannot {doing} {self.name}: {self.why_failed}")
        return result[0]

    @property
    def state(self) -> str:
        if self.why_down:
            return f"skipped, because {self.why_down}"
        return f"in use, but {reason}" if (reason := self._remote.why_partly_down) else "in use"

    @property
    def is_whole(self) -> bool:
        return not (self.why_down or self._remote.why_partly_down)

    @property
    def why_failed(self) -> str:
        return self.why_down or self._remote.why_partly_down or self._last_refusal

    def look_again(self) -> None:
        """For a call that would fail, though the remote may have come back since the last probe."""
        if not self.is_whole:
            with contextlib.suppress(Exception):
                self._workers.submit(self._remote.probe).result(self._silence_s)
                self.why_down = None

    def close(self) -> None:
        self._closed.set()
        self._workers.start(self._remote.close)
        self._workers.stop(0)

    def _answers(self) -> bool:
        try:
            self._workers.submit(self._remote.ping).result(self._silence_s)
        except Exception as error:
            self._go_down(reason_of(error) or f"no answer for {self._silence_s:g} s")
        return not self.why_down

    def _go_down(self, reason: str) -> None:
        with self._lock:
            was_down, self.why_down = self.why_down, self.why_down or reason
        if not was_down:
            self._report(f"{self.name} is skipped until it answers again: {reason}")

    def _report(self, outage: str) -> None:
        self._counters.add("remote_errors")
        _log.warning("%s", outage)
        with self._lock:
            if not self._is_probing:
                self._is_probing = True
                threading.Thread(target=self._probe, name="ucm-probe", daemon=True).start()

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_EVERY_S):
            try:
                self._remote.probe()
            except Exception as error:
                _log.debug("%s is still down: %s", self.name, reason_of(error))
                continue
            with self._lock:
                self.why_down = None
                if self.is_whole:
                    self._is_probing = False
                    _log.info("%s answers again", self.name)
                    return
