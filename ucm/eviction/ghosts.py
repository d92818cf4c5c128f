"""The base of the policies with two lanes, which remember blocks that they have evicted."""

from collections import OrderedDict

import numpy as np

from ucm.base.arrays import Int64s, Mask, Rows, grown
from ucm.eviction.leaves import LANE_SHIFT
from ucm.eviction.policy import SECOND_LANE, BytesFreedBy, Marks, Policy, Tuning

NEW, PROVEN = 0, 1  # the lanes


class Ghosts(OrderedDict[int, None]):
    """Marks, oldest first."""

    def trim(self, most: int) -> None:
        for _ in range(len(self) - max(0, most)):
            self.popitem(last=False)

    def claim(self, marks: Marks) -> Mask:
        return np.array([self.pop(mark, False) is None for mark in marks.tolist()], np.bool_)


class TwoLanes(Policy):
    """Blocks start in the lane NEW, unless they are ghosts. Sizes are in blocks."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._marks: Marks = np.zeros(1, np.uint64)
        self._new_blocks = 0
        self._capacity = 0  # what the tier held when it last was full

    def grow(self, row_count: int) -> None:
        super().grow(row_count)
        self._marks = grown(self._marks, row_count)

    def remove(self, rows: Rows) -> None:
        self._new_blocks -= int((self._levels(rows) < SECOND_LANE).sum())
        super().remove(rows)

    def evict(self, wanted_bytes: int, bytes_freed_by: BytesFreedBy) -> Rows:
        self._capacity = self.leaves.count
        return super().evict(wanted_bytes, bytes_freed_by)

    def _first_levels(self, rows: Rows, parents: Rows, marks: Marks) -> Int64s:
        self._marks[rows], were_ghosts = marks, self._claim_ghosts(marks)
        self._new_blocks += len(rows) - int(were_ghosts.sum())
        return were_ghosts * SECOND_LANE

    def _claim_ghosts(self, marks: Marks) -> Mask:
        raise NotImplementedError

    def _lowest(self, lane: int, bytes_freed_by: BytesFreedBy) -> tuple[int, int] | None:
        """From the other lane if this one has no leaf that can go."""
        return self.leaves.lowest(lane, bytes_freed_by) or self.leaves.lowest(1 - lane, bytes_freed_by)

    def _lane_of(self, row: int) -> int:
        return int(self.leaves.ranks[row]) >> LANE_SHIFT
