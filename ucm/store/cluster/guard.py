"""Stands between the store and one remote, so that its faults cost only hits."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from ucm.errors import DiskError
from ucm.metrics import Counters
from ucm.storage_backends.remote import Remote
from ucm.workers import Workers

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_THREADS = 48
_PROBE_EVERY_S = 0.5


class Guard:
    """After one fault, calls skip the remote at once, until it answers a probe in the background."""

    def __init__(self, name: str, remote: Remote, counters: Counters) -> None:
        self.name = name
        self.why_down: str | None = None
        self._remote = remote
        self._counters = counters
        self._workers = Workers("remote", _THREADS)  # a dead mount, or a client's retries, can outlast any timeout
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def attempt(self, call: Callable[[Remote], _Result], timeout_s: float) -> _Result | None:
        if self.why_down:
            return None
        try:
            return self._workers.submit(call, self._remote).result(timeout_s)
        except Exception as error:
            self._counters.add("remote_errors")
            self._go_down(str(error) or type(error).__name__)
            return None

    def insist(self, doing: str, call: Callable[[Remote], _Result], timeout_s: float) -> _Result:
        if (result := self.attempt(lambda remote: [call(remote)], timeout_s)) is None:
            raise DiskError(f"cannot {doing} {self.name}: {self.why_down}")
        return result[0]

    def close(self) -> None:
        self._closed.set()
        self._workers.start(self._remote.close)
        self._workers.stop(0)

    def _go_down(self, reason: str) -> None:
        with self._lock:
            if not self.why_down:
                self.why_down = reason
                _log.warning("%s is skipped until it answers again: %s", self.name, reason)
                threading.Thread(target=self._probe, name="ucm-probe", daemon=True).start()

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_EVERY_S):
            try:
                self._remote.ping()
            except Exception as error:
                _log.debug("%s is still down: %s", self.name, error)
            else:
                _log.info("%s answers again", self.name)
                self.why_down = None
                return
