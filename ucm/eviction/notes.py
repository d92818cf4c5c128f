"""Carries what a request says of its missing blocks over to their save."""

import numpy as np

from ucm.base.arrays import Int64s
from ucm.eviction.policy import Marks

_SLOTS = 1 << 16


class Notes:
    """A small number for each of the latest blocks. A newer block takes an older one's slot."""

    def __init__(self) -> None:
        self._entries = np.zeros(_SLOTS, np.uint64)  # a mark whose low bits, which the slot repeats, hold the number

    def write(self, marks: Marks, numbers: Int64s) -> None:
        slots = marks % _SLOTS
        self._entries[slots] = marks - slots + numbers.astype(np.uint64)

    def read(self, marks: Marks, before: int) -> Int64s:
        """A block with no note, such as a generated one, is like the block before it."""
        entries = self._entries[marks % _SLOTS]
        numbers, is_noted = (entries % _SLOTS).astype(np.int64), entries ^ marks < _SLOTS
        if is_noted.all():
            return numbers
        latest = np.maximum.accumulate(np.where(is_noted, np.arange(len(marks)), -1))
        return np.where(latest < 0, before, numbers[latest])
