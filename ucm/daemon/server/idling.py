"""Decides when a daemon with idle_exit_s has been alone for long enough."""

import math
import time
from collections.abc import Callable

_ARRIVAL_S = 10  # for clients to come, after the start or a stall
_STALL_S = 0.5  # between two looks; clients may then have given up on the daemon


class IdleTimer:
    """It is asked several times a second."""

    def __init__(self, idle_exit_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._idle_exit_s = idle_exit_s or math.inf
        self._clock = clock
        self._asked_at = self._used_at = clock()
        self._stays_until = self._asked_at + _ARRIVAL_S
        self._has_had_clients = False

    def has_run_out(self, has_clients: bool) -> bool:
        now = self._clock()
        if has_clients:
            self._used_at = now
            if not self._has_had_clients:
                self._has_had_clients, self._stays_until = True, now
        if now - self._asked_at > _STALL_S:
            self._stays_until = now + _ARRIVAL_S
        self._asked_at = now
        return now > max(self._used_at + self._idle_exit_s, self._stays_until)
