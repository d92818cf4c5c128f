"""What all policies share. By itself it evicts the least recently used leaf."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ucm.base.arrays import Int64s, Keys, Rows
from ucm.eviction.leaves import LANE_SHIFT, Leaves

Marks: TypeAlias = NDArray[np.uint64]  # a hash of each key, by which a block is known after it has left
BytesFreedBy: TypeAlias = Callable[[int], int]  # for a row; 0 for a block that must stay

# A rank is a level, and below it the stamp of the last use. So a policy has only to choose levels.
STAMP_BITS = 48
STAMP_MASK = (1 << STAMP_BITS) - 1
SECOND_LANE = 1 << (LANE_SHIFT - STAMP_BITS)  # the lowest level in it

_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)


class Request(NamedTuple):
    """A prompt that was looked up. Requests are what policies count, and their only clock."""

    marks: Marks
    rows: Rows  # NO_ROW where the tier lacks the block
    block_bytes: int
    block_tokens: int


@dataclass(frozen=True)
class Tuning:
    capacity_bytes: int
    target_tokens: int = 0  # that a request may compute and still meet its TTFT target; 0 if there is none


class Policy:
    """Tracks the blocks of one tier, by row. One thread at a time calls it."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.leaves = Leaves()
        self._stamp = 0

    @property
    def memory_bytes(self) -> int:
        columns = (*vars(self).values(), *vars(self.leaves).values())
        return sum(column.nbytes for column in columns if isinstance(column, np.ndarray))

    def grow(self, row_count: int) -> None:
        """All later calls name rows below `row_count`."""
        self.leaves.grow(row_count)

    def request(self, request: Request) -> None:
        """Comes before the request's missing blocks are added."""

    def add(self, rows: Rows, parents: Rows, marks: Marks) -> None:
        """The blocks entered the tier. A parent need not be in it."""
        self.leaves.add(rows, parents, self._stamped(self._first_levels(rows, parents, marks), len(rows)))

    def touch(self, rows: Rows) -> None:
        """Blocks in the tier were loaded or saved again, in this order."""
        self.leaves.set_ranks(rows, self._stamped(self._levels(rows), len(rows)))

    def remove(self, rows: Rows) -> None:
        """The blocks left for a reason of the tier's own."""
        self.leaves.remove(rows)

    def evict(self, wanted_bytes: int, bytes_freed_by: BytesFreedBy) -> Rows:
        """Chooses and forgets blocks that free `wanted_bytes`, or as many as can go. None goes before its children."""
        victims = []
        while wanted_bytes > 0 and (victim := self._choose(bytes_freed_by)):
            self.leaves.take(victim[0])
            victims.append(victim[0])
            wanted_bytes -= victim[1]
        self.leaves.end_search()
        return np.array(victims, np.int32)

    def oldest_first(self) -> Rows:
        rows = np.flatnonzero(self.leaves.ranks).astype(np.int32)
        return rows[np.argsort(self.leaves.ranks[rows] & STAMP_MASK)]

    def _choose(self, bytes_freed_by: BytesFreedBy) -> tuple[int, int] | None:
        return self.leaves.lowest(0, bytes_freed_by)

    def _first_levels(self, rows: Rows, parents: Rows, marks: Marks) -> Int64s | int:
        return 0

    def _levels(self, rows: Rows) -> Int64s:
        return self.leaves.ranks[rows] >> STAMP_BITS

    def _set_levels(self, rows: Rows, levels: Int64s | int) -> None:
        self.leaves.set_ranks(rows, self.leaves.ranks[rows] & STAMP_MASK | levels << STAMP_BITS)

    def _stamped(self, levels: Int64s | int, count: int) -> Int64s:
        self._stamp += count
        return np.arange(self._stamp - count + 1, self._stamp + 1) | levels << STAMP_BITS


def marks_of(keys: Keys) -> Marks:
    """Evenly spread, even if the caller made its keys up."""
    mixed: Marks = keys @ _MULTIPLIERS
    for multiplier in _MULTIPLIERS[:2]:
        mixed ^= mixed >> 32
        mixed *= multiplier
    mixed ^= mixed >> 32
    return mixed


def sampled(marks: Marks, share: float) -> Int64s:
    """The places of the same blocks in every request. Those of a prefix are a prefix of them."""
    return (marks <= min(int(share * 2**64), 2**64 - 1)).nonzero()[0]
