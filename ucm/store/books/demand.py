"""Tells the policies of lookups. That costs more than a lookup does, so it waits until room is needed."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ucm.base.arrays import Keys
from ucm.base.family import Family

MAX_WAITING_LOOKUPS = 256  # beyond either, the oldest go uncounted
MAX_WAITING_KEYS = 1 << 18

_SETTLE_S = 0.01


class Demand:
    def __init__(self, lock: threading.Condition, tell: Callable[[Family, Keys], None]) -> None:
        """`tell` is called under `lock`, which is the store's."""
        self._lock = lock
        self._tell = tell
        self._waiting: deque[tuple[Family, Keys]] = deque()
        self._waiting_keys = 0

    def note(self, family: Family, keys: Keys) -> None:
        with self._lock:
            self._waiting.append((family, keys[:MAX_WAITING_KEYS]))
            self._waiting_keys += len(self._waiting[-1][1])
            while len(self._waiting) > MAX_WAITING_LOOKUPS or self._waiting_keys > MAX_WAITING_KEYS:
                self._take()

    def settle(self) -> None:
        """Tells as many as it can in a short while. Call it without the lock, so that others get their turn."""
        ends_at = time.thread_time() + _SETTLE_S
        while self._waiting and time.thread_time() < ends_at:
            with self._lock:
                if self._waiting:
                    self._tell(*self._take())

    def _take(self) -> tuple[Family, Keys]:
        self._waiting_keys -= len(self._waiting[0][1])
        return self._waiting.popleft()
