"""A tier with keys and no bytes, for the simulator and for shadows. It calls its policy as the store does."""

import numpy as np

from ucm.base.arrays import NO_ROW, Rows, grown, leading
from ucm.eviction.policy import Marks, Policy


class KeyCache:
    def __init__(self, policy: Policy, capacity_bytes: float) -> None:
        self.policy = policy
        self.capacity_bytes = capacity_bytes
        self._used_bytes = 0
        self._rows: dict[int, int] = {}  # by mark
        self._marks, self._bytes = np.zeros(1, np.uint64), np.zeros(1, np.int64)  # by row
        self._free_rows: list[int] = []

    def find(self, marks: Marks) -> Rows:
        row_of = self._rows.get
        return np.array([row_of(mark, NO_ROW) for mark in marks.tolist()], np.int32)

    def save(self, marks: Marks, rows: Rows, block_bytes: int) -> int:
        """Stores a chain of distinct blocks, and fills in the `rows` that `find` gave. Returns how many were new."""
        missing, kept = (rows == NO_ROW).nonzero()[0], rows[rows != NO_ROW]
        if len(kept):
            self.policy.touch(kept)
        self.make_room(len(missing) * block_bytes, kept)
        if not len(missing := missing[: max(0, int(self.capacity_bytes - self._used_bytes) // block_bytes)]):
            return 0
        new_marks = marks[missing]
        if len(self._free_rows) < len(missing):
            self._grow(2 * len(self._marks) + len(missing))
        free_rows = self._free_rows[-len(missing) :]
        del self._free_rows[-len(missing) :]
        rows[missing] = new_rows = np.array(free_rows, np.int32)
        self._rows.update(zip(new_marks.tolist(), free_rows, strict=True))
        self._marks[new_rows], self._bytes[new_rows] = new_marks, block_bytes
        self._used_bytes += len(missing) * block_bytes
        parents = rows[missing - 1]
        parents[0] *= missing[0] > 0
        self.policy.add(new_rows, parents, new_marks)
        return len(missing)

    def make_room(self, wanted_bytes: int, pinned: Rows) -> None:
        if (excess_bytes := int(self._used_bytes + wanted_bytes - self.capacity_bytes)) > 0:
            pinned_bytes, self._bytes[pinned] = self._bytes[pinned], 0  # so that they free nothing
            victims = self.policy.evict(excess_bytes, self._bytes.data.__getitem__)
            self._bytes[pinned] = pinned_bytes
            for mark in self._marks[victims].tolist():
                del self._rows[mark]
            self._used_bytes -= sum(self._bytes[victims].tolist())
            self._free_rows += victims.tolist()

    def _grow(self, row_count: int) -> None:
        self._free_rows += range(len(self._marks), row_count)
        self._marks, self._bytes = grown(self._marks, row_count), grown(self._bytes, row_count)
        self.policy.grow(row_count)


def hit_blocks(rows: Rows) -> int:
    return leading(rows != NO_ROW)
