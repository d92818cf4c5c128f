"""Adaptive replacement: recency against frequency, weighed by which lane's ghosts come back."""

import numpy as np

from ucm.base.arrays import NO_ROW, Mask, Rows
from ucm.eviction.ghosts import NEW, PROVEN, Ghosts, TwoLanes
from ucm.eviction.policy import SECOND_LANE, BytesFreedBy, Marks, Request, Tuning


class ARC(TwoLanes):
    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._ghosts = Ghosts(), Ghosts()  # by lane
        self._new_target = 0.0

    def request(self, request: Request) -> None:
        is_here = request.rows != NO_ROW
        rows = request.rows[is_here]
        if len(rows := rows[self._levels(rows) < SECOND_LANE]):
            self._new_blocks -= len(np.unique(rows))
            self._set_levels(rows, SECOND_LANE)
        new, proven = self._ghosts
        for mark in request.marks[~is_here].tolist():
            if mark in new:
                self._new_target = min(self._capacity, self._new_target + max(1, len(proven) / len(new)))
            elif mark in proven:
                self._new_target = max(0, self._new_target - max(1, len(new) / len(proven)))

    def add(self, rows: Rows, parents: Rows, marks: Marks) -> None:
        super().add(rows, parents, marks)
        new, proven = self._ghosts
        new.trim(self._capacity - self._new_blocks)
        proven.trim(2 * self._capacity - self.leaves.count - len(new))

    def _claim_ghosts(self, marks: Marks) -> Mask:
        return self._ghosts[NEW].claim(marks) | self._ghosts[PROVEN].claim(marks)

    def _choose(self, bytes_freed_by: BytesFreedBy) -> tuple[int, int] | None:
        if victim := self._lowest(NEW if self._new_blocks > self._new_target else PROVEN, bytes_freed_by):
            lane = self._lane_of(victim[0])
            self._ghosts[lane][int(self._marks[victim[0]])] = None
            self._new_blocks -= lane == NEW
        return victim
