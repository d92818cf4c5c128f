"""Least recently used, among leaves only: a block is useless once the one before it is gone."""

import heapq
from collections.abc import Callable

import numpy as np

from ucm.arrays import Mask, Rows, add_at, grown

_ABSENT = 0  # the stamp of a row that is not in the tier

# One scan of all rows finds this share of them as candidates, so scanning costs a constant for each victim.
_CANDIDATE_SHARE = 64
_MIN_CANDIDATES = 256


class LeafFirstLRU:
    """A use only writes a stamp. The order is worked out when something has to go.

    The heap holds (stamp, row) for every leaf stamped up to `_horizon`, and stale entries, which are skipped.
    """

    def __init__(self) -> None:
        self._stamps = np.zeros(1, np.int64)
        self._parents = np.zeros(1, np.int32)
        self._children = np.zeros(1, np.int32)
        self._clock = 0
        self._heap: list[tuple[int, int]] = []
        self._horizon = 0

    @property
    def memory_bytes(self) -> int:
        return self._stamps.nbytes + self._parents.nbytes + self._children.nbytes

    def grow(self, row_count: int) -> None:
        self._stamps = grown(self._stamps, row_count)
        self._parents = grown(self._parents, row_count)
        self._children = grown(self._children, row_count)

    def add(self, rows: Rows, parents: Rows) -> None:
        self._parents[rows] = parents
        add_at(self._children, parents, 1)
        self.touch(rows)

    def touch(self, rows: Rows) -> None:
        self._stamps[rows] = np.arange(self._clock + 1, self._clock + 1 + len(rows))
        self._clock += len(rows)

    def remove(self, rows: Rows) -> None:
        parents = self._parents[rows]
        self._stamps[rows] = _ABSENT
        add_at(self._children, parents, -1)
        if self._leaves(parents).any():
            self._heap, self._horizon = [], 0  # the heap lacks the new leaves

    def evict(self, wanted_bytes: int, bytes_freed_by: Callable[[int], int]) -> Rows:
        # Single items are several times faster to reach through a memoryview than through numpy.
        stamps, parents, children = self._stamps.data, self._parents.data, self._children.data
        victims: list[int] = []
        staying: list[tuple[int, int]] = []
        while wanted_bytes > 0 and (self._heap or self._refill()):
            stamp, row = heapq.heappop(self._heap)
            if stamps[row] != stamp or children[row]:
                continue
            if not (freed_bytes := bytes_freed_by(row)):
                staying.append((stamp, row))
                continue
            wanted_bytes -= freed_bytes
            victims.append(row)
            stamps[row] = _ABSENT
            parent = parents[row]
            children[parent] -= 1
            if not children[parent] and _ABSENT < stamps[parent] <= self._horizon:
                heapq.heappush(self._heap, (stamps[parent], parent))
        for entry in set(staying):
            heapq.heappush(self._heap, entry)
        return np.array(victims, np.int32)

    def _leaves(self, rows: Rows | slice) -> Mask:
        leaves: Mask = (self._stamps[rows] != _ABSENT) & (self._children[rows] == 0)
        return leaves

    def _refill(self) -> bool:
        """Moves the horizon past the next oldest leaves. False if there are none."""
        rows = np.flatnonzero(self._leaves(slice(None)) & (self._stamps > self._horizon))
        if not len(rows):
            return False
        rows = rows[np.argsort(self._stamps[rows])][: max(_MIN_CANDIDATES, len(self._stamps) // _CANDIDATE_SHARE)]
        self._heap = list(zip(self._stamps[rows].tolist(), rows.tolist(), strict=True))
        self._horizon = self._heap[-1][0]
        return True
