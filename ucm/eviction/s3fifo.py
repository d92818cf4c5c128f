"""S3-FIFO: a small queue weeds out one-off blocks, and the main queue gives used ones another round."""

import numpy as np

from ucm.base.arrays import NO_ROW, Mask, Rows, grown
from ucm.eviction.ghosts import NEW, PROVEN, Ghosts, TwoLanes
from ucm.eviction.policy import SECOND_LANE, BytesFreedBy, Marks, Request, Tuning

_SMALL_SHARE = 0.1
_HITS_TO_STAY = {NEW: 2, PROVEN: 1}
_MAX_HITS = 3


class S3FIFO(TwoLanes):
    """Only leaves reach the end of a queue, so each takes its ancestors along when it moves."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._hits = np.zeros(1, np.int8)
        self._ghosts = Ghosts()

    def grow(self, row_count: int) -> None:
        super().grow(row_count)
        self._hits = grown(self._hits, row_count)

    def request(self, request: Request) -> None:
        self._hits[request.rows] = np.minimum(self._hits[request.rows] + 1, _MAX_HITS)

    def add(self, rows: Rows, parents: Rows, marks: Marks) -> None:
        super().add(rows, parents, marks)
        self._hits[rows] = 0
        self._ghosts.trim(int(self._capacity * (1 - _SMALL_SHARE)))

    def touch(self, rows: Rows) -> None:
        """A queue keeps its order."""

    def _claim_ghosts(self, marks: Marks) -> Mask:
        return self._ghosts.claim(marks)

    def _choose(self, bytes_freed_by: BytesFreedBy) -> tuple[int, int] | None:
        while victim := self._lowest(PROVEN - (self._new_blocks > _SMALL_SHARE * self._capacity), bytes_freed_by):
            lane = self._lane_of(row := victim[0])
            if self._hits[row] < _HITS_TO_STAY[lane]:
                if lane == NEW:
                    self._ghosts[int(self._marks[row])] = None
                    self._new_blocks -= 1
                return victim
            rows = self._moving_with(row, lane)
            self._new_blocks -= len(rows) * (lane == NEW)
            self._hits[rows] = 0 if lane == NEW else np.maximum(0, self._hits[rows] - 1)
            self.leaves.set_ranks(rows, self._stamped(SECOND_LANE, len(rows)))
        return None

    def _moving_with(self, leaf: int, lane: int) -> Rows:
        """Head first. In the main queue, a block that other chains share keeps its place."""
        leaves, rows = self.leaves, [leaf]
        while (row := int(leaves.parents[rows[-1]])) != NO_ROW and leaves.ranks[row] and self._lane_of(row) == lane:
            if lane == PROVEN and leaves.children[row] > 1:
                break
            rows.append(row)
        return np.array(rows[::-1], np.int32)
