"""Decides which blocks are worth a drive's wear, under a budget of bytes a day."""

import math

import numpy as np

from ucm.arrays import leading
from ucm.eviction.policy import Marks

_DAY_S = 86_400
_SAVED_UP_S = 3600  # unused budget is kept for this long
_SLOTS = 1 << 20


class WriteBudget:
    """A token bucket, whose lower half is for blocks that more than one request has asked for."""

    def __init__(self, bytes_per_day: float) -> None:
        self.bytes_per_day = bytes_per_day
        self._left_bytes = math.inf
        self._now_s = -math.inf
        self._seen = np.zeros(_SLOTS, np.uint32)  # by a mark's low bits: its high bits, and a bit for "again"

    def request(self, marks: Marks) -> None:
        slots, tops = marks % _SLOTS, _tops(marks)
        self._seen[slots] = tops | (self._seen[slots] | 1 == tops | 1)

    def admit(self, marks: Marks, block_bytes: int, now_s: float) -> int:
        """How many leading blocks of a chain may be written. They are charged."""
        most_bytes = max(self.bytes_per_day * _SAVED_UP_S / _DAY_S, 2 * block_bytes)
        self._left_bytes = min(most_bytes, self._left_bytes + (now_s - self._now_s) * self.bytes_per_day / _DAY_S)
        self._now_s = now_s
        # A block that has come back vouches for those before it, whose slots others may have taken.
        is_back = np.logical_or.accumulate((self._seen[marks % _SLOTS] == _tops(marks) | 1)[::-1])[::-1]
        left_after = self._left_bytes - block_bytes * np.arange(1, len(marks) + 1)
        count = leading(left_after >= np.where(is_back, 0, most_bytes / 2))
        self.charge(count * block_bytes)
        return count

    def charge(self, size_bytes: int) -> None:
        self._left_bytes -= size_bytes


def _tops(marks: Marks) -> np.ndarray:
    return (marks >> 33 << 1).astype(np.uint32)
