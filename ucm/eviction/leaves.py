"""The blocks of one tier as a forest, from which leaves are taken in the order of their ranks."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ucm.base.arrays import Int64s, Rows, add_at, grown

ABSENT = 0  # the rank of a row that is not in the tier
LANE_SHIFT = 62  # a rank's top bit says which of two lanes its block is in

# One scan of all rows finds this share of them as candidates, so scanning costs a constant for each victim.
_CANDIDATE_SHARE = 64
_MIN_CANDIDATES = 256


@dataclass
class _Lane:
    """The heap holds (rank, row) for each of the lane's leaves up to `horizon`, and stale entries."""

    horizon: int
    heap: list[tuple[int, int]] = field(default_factory=list)


class Leaves:
    """A block is useless once the one before it is gone, so only leaves may go.

    A change of rank is little more than a write. The order is worked out when something has to go.
    """

    def __init__(self) -> None:
        self.ranks: Int64s = np.zeros(1, np.int64)
        self.parents: Rows = np.zeros(1, np.int32)
        self.children = np.zeros(1, np.int32)
        self.count = 0
        self._passed_over: list[int] = []
        self.grow(1)
        self.forget_order()

    def grow(self, row_count: int) -> None:
        self.ranks, self.parents = grown(self.ranks, row_count), grown(self.parents, row_count)
        self.children = grown(self.children, row_count)
        # Single items are several times faster to reach through a memoryview than through numpy.
        self._views = self.ranks.data, self.parents.data, self.children.data
        self._candidates = max(_MIN_CANDIDATES, row_count // _CANDIDATE_SHARE)

    def forget_order(self) -> None:
        """For one who has written to `ranks` directly."""
        self._lanes = [_Lane(ABSENT), _Lane((1 << LANE_SHIFT) - 1)]

    def add(self, rows: Rows, parents: Rows, ranks: Int64s) -> None:
        self.parents[rows] = parents
        add_at(self.children, parents, 1)
        self.count += len(rows)
        self.set_ranks(rows, ranks)

    def set_ranks(self, rows: Rows, ranks: Int64s | int) -> None:
        self.ranks[rows] = ranks
        self._offer(rows[self.children[rows] == 0].tolist())

    def remove(self, rows: Rows) -> None:
        parents = self.parents[rows]
        self.ranks[rows] = ABSENT
        add_at(self.children, parents, -1)
        self.count -= len(rows)
        self._offer(parents[self.children[parents] == 0].tolist())

    def lowest(self, lane_number: int, bytes_freed_by: Callable[[int], int]) -> tuple[int, int] | None:
        """The lane's lowest leaf that can go, and its bytes. The caller then takes it, or gives it a new rank."""
        ranks, _, children = self._views
        lane = self._lanes[lane_number]
        while lane.heap or self._refill(lane_number):
            rank, row = heapq.heappop(lane.heap)
            if ranks[row] == rank and not children[row]:
                if freed_bytes := bytes_freed_by(row):
                    return row, freed_bytes
                self._passed_over.append(row)
        return None

    def take(self, row: int) -> None:
        ranks, parents, children = self._views
        ranks[row], parent = ABSENT, parents[row]
        children[parent] -= 1
        self.count -= 1
        if (
            not children[parent]
            and (rank := ranks[parent])
            and rank <= (lane := self._lanes[rank >> LANE_SHIFT]).horizon
        ):
            heapq.heappush(lane.heap, (rank, parent))

    def end_search(self) -> None:
        """Leaves that had to stay may go the next time."""
        passed_over, self._passed_over = set(self._passed_over), []
        self._offer(list(passed_over))

    def _offer(self, leaves: list[int]) -> None:
        ranks = self._views[0]
        for row in leaves:
            if (rank := ranks[row]) and rank <= (lane := self._lanes[rank >> LANE_SHIFT]).horizon:
                heapq.heappush(lane.heap, (rank, row))
                if len(lane.heap) > 4 * self._candidates:  # mostly stale
                    self.forget_order()

    def _refill(self, lane_number: int) -> bool:
        """Moves the horizon past the next lowest leaves. False if there are none."""
        lane, top = self._lanes[lane_number], ((lane_number + 1) << LANE_SHIFT) - 1
        if lane.horizon == top:
            return False
        rows = np.flatnonzero((self.children == 0) & (self.ranks > lane.horizon) & (self.ranks <= top))
        lane.horizon = top
        if len(rows) > self._candidates:
            lane.horizon = int(np.partition(self.ranks[rows], self._candidates)[self._candidates])
            rows = rows[self.ranks[rows] <= lane.horizon]
        lane.heap = sorted(zip(self.ranks[rows].tolist(), rows.tolist(), strict=True))
        return bool(lane.heap)


def whole_tails(rows: list[int], parents: Rows, children: Rows) -> list[int]:
    """Those of the rows whose descendants are all among them, each behind its own."""
    left = dict(zip(rows, children[rows].tolist(), strict=True))
    tails = []
    for row in [row for row, count in left.items() if not count]:
        tails.append(row)
        while (row := int(parents[row])) in left:
            left[row] -= 1
            if left[row]:
                break
            tails.append(row)
    return tails
