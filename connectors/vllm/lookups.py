"""Lookups that never hold a step up for long."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ucm.base.workers import Workers

_THREADS = 4
_WAIT_S = 0.02  # a local daemon answers in well under this; a remote tier or a frozen daemon may take seconds
_FRESH_S = 0.5  # vLLM asks in every step for as long as a request waits

_Found = TypeVar("_Found")


@dataclass
class Lookup(Generic[_Found]):
    future: "concurrent.futures.Future[_Found]"
    used_at: float | None = None

    @property
    def is_old(self) -> bool:
        return self.used_at is not None and time.monotonic() - self.used_at > _FRESH_S

    def result(self) -> _Found | None:
        if not self.future.done():
            return None
        self.used_at = self.used_at or time.monotonic()
        return self.future.result()


class Lookups:
    """Each request has only a few in flight, which bounds the queue."""

    def __init__(self) -> None:
        self.threads = Workers("lookup", _THREADS)
        self._overdue: concurrent.futures.Future[Any] | None = None

    def start(self, look_up: Callable[[], _Found]) -> Lookup[_Found]:
        future = self.threads.submit(look_up)
        if not self._overdue or self._overdue.done():  # or a crowd of requests would each wait in turn
            with contextlib.suppress(TimeoutError):
                future.exception(_WAIT_S)
            self._overdue = future
        return Lookup(future)

    def start_early(self, look_up: Callable[[], _Found]) -> Lookup[_Found]:
        """Nobody waits for it, and it ages from now."""
        return Lookup(self.threads.submit(look_up), time.monotonic())
