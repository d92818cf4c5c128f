"""Decides which blocks are worth a drive's wear, under a budget of bytes a day."""

import math
from collections.abc import Hashable

import numpy as np

from ucm.base.arrays import leading
from ucm.eviction.policy import Marks

_DAY_S = 86_400
_SAVED_UP_S = 3600  # unused budget is kept for this long
_SLOTS = 1 << 20
_HALF_LIFE_REQUESTS = 1024


class WriteBudget:
    """Token buckets, whose lower halves are for blocks that more than one request has asked for.

    Each kind of block has one, in proportion to what is asked of it. So the ranks of a model, whose blocks are of use
    only together, get the same prompts onto the drive.
    """

    def __init__(self, bytes_per_day: float) -> None:
        self.bytes_per_day = bytes_per_day
        self._levels: dict[Hashable, float] = {}  # 1 is full
        self._asked_bytes: dict[Hashable, float] = {}
        self._requests = 0
        self._now_s = -math.inf
        self._seen = np.zeros(_SLOTS, np.uint32)  # by a mark's low bits: its high bits, and a bit for "again"

    def request(self, marks: Marks, block_bytes: int, kind: Hashable = None) -> None:
        slots, tops = marks % _SLOTS, _tops(marks)
        self._seen[slots] = tops | (self._seen[slots] | 1 == tops | 1)
        self._ask(kind, len(marks) * block_bytes)

    def admit(self, marks: Marks, block_bytes: int, now_s: float, kind: Hashable = None) -> int:
        """How many leading blocks of a chain may be written. They are charged."""
        if kind not in self._levels:
            self._ask(kind, max(1, len(marks)) * block_bytes)
        gain, self._now_s = (now_s - self._now_s) / _SAVED_UP_S, now_s
        self._levels = {each: min(1, level + gain) for each, level in self._levels.items()}
        cost = block_bytes / self._full_bytes() * sum(self._asked_bytes.values()) / self._asked_bytes[kind]
        # A block that has come back vouches for those before it, whose slots others may have taken.
        is_back = np.logical_or.accumulate((self._seen[marks % _SLOTS] == _tops(marks) | 1)[::-1])[::-1]
        count = leading(self._levels[kind] - cost * np.arange(1, len(marks) + 1) >= np.where(is_back, 0, 0.5) - 1e-9)
        self._levels[kind] -= count * cost
        return count

    def charge(self, size_bytes: int) -> None:
        self._levels = {kind: level - size_bytes / self._full_bytes() for kind, level in self._levels.items()}

    def _full_bytes(self) -> float:
        return self.bytes_per_day * _SAVED_UP_S / _DAY_S

    def _ask(self, kind: Hashable, size_bytes: int) -> None:
        self._levels.setdefault(kind, min(self._levels.values(), default=1))
        self._requests += 1
        if self._requests % _HALF_LIFE_REQUESTS == 0:
            self._asked_bytes = {each: size / 2 for each, size in self._asked_bytes.items() if size >= 2}
            self._levels = {each: self._levels[each] for each in [*self._asked_bytes, kind]}
        self._asked_bytes[kind] = self._asked_bytes.get(kind, 0) + size_bytes


def _tops(marks: Marks) -> np.ndarray:
    return (marks >> 33 << 1).astype(np.uint32)
