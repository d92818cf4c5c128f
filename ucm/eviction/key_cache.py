"""A tier with keys and no bytes, for the simulator and for shadows. It calls its policy as the store does."""

import numpy as np

from ucm.base.arrays import NO_ROW, Rows, leading
from ucm.eviction.policy import Marks, Policy


class KeyCache:
    def __init__(self, policy: Policy, capacity_bytes: float) -> None:
        self.policy = policy
        self.capacity_bytes = capacity_bytes
        self._used_bytes = 0
        self._rows: dict[int, int] = {}  # by mark
        self._blocks: list[tuple[int, int]] = [(0, 0)]  # by row: the mark and the bytes
        self._free_rows: list[int] = []

    def find(self, marks: Marks) -> Rows:
        row_of = self._rows.get
        return np.array([row_of(mark, NO_ROW) for mark in marks.tolist()], np.int32)

    def save(self, marks: Marks, rows: Rows, block_bytes: int) -> int:
        """Stores a chain of distinct blocks, and fills in the `rows` that `find` gave. Returns how many were new."""
        missing, kept = np.flatnonzero(rows == NO_ROW), rows[rows != NO_ROW]
        if len(kept):
            self.policy.touch(kept)
        self.make_room(len(missing) * block_bytes, set(kept.tolist()))
        if not len(missing := missing[: max(0, int(self.capacity_bytes - self._used_bytes) // block_bytes)]):
            return 0
        new_marks = marks[missing]
        if len(self._free_rows) < len(missing):
            self._grow(2 * len(self._blocks) + len(missing))
        rows[missing] = new_rows = self._free_rows[-len(missing) :]
        del self._free_rows[-len(missing) :]
        for mark, row in zip(new_marks.tolist(), new_rows, strict=True):
            self._rows[mark], self._blocks[row] = row, (mark, block_bytes)
        self._used_bytes += len(missing) * block_bytes
        parents = rows[missing - 1]
        parents[0] *= missing[0] > 0
        self.policy.add(rows[missing], parents, new_marks)
        return len(missing)

    def make_room(self, wanted_bytes: int, pinned: set[int]) -> None:
        if (excess_bytes := int(self._used_bytes + wanted_bytes - self.capacity_bytes)) > 0:
            blocks = self._blocks
            victims = self.policy.evict(excess_bytes, lambda row: 0 if row in pinned else blocks[row][1]).tolist()
            for mark, size_bytes in map(blocks.__getitem__, victims):
                del self._rows[mark]
                self._used_bytes -= size_bytes
            self._free_rows += victims

    def _grow(self, row_count: int) -> None:
        self._free_rows += range(len(self._blocks), row_count)
        self._blocks += [(0, 0)] * (row_count - len(self._blocks))
        self.policy.grow(row_count)


def hit_blocks(rows: Rows) -> int:
    return leading(rows != NO_ROW)
