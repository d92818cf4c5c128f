"""Remembers the latest use of blocks, evicted ones too, and sorts each request's blocks into classes."""

from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Int64s
from ucm.eviction.policy import Marks, sampled
from ucm.eviction.survival import AGE_BINS, MAX_CLASSES, UNKNOWN, Survival, age_bins

_SLOTS = 1 << 18
_CAPACITIES_REMEMBERED = 4  # where the slots are too few for that, they hold a sample
_MAX_BLOCKS_AFTER = 255
_TURN_BUCKETS = (0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, 5, 6)

# A request's blocks, from its start to its end: those that others use too, those that one other has used, and the rest.
_SHARED, _BORROWED, _OWN = range(3)


class Traits(NamedTuple):
    """A class. Lengths and times go by their logarithms, so no unit or scale is built in."""

    kind: int
    turn: int = 0
    first_prompt: int = 0
    growth: int = 0  # since the turn before
    gap: int = 0


class History:
    """A newer block takes an older one's slot. Time is the number of requests."""

    def __init__(self) -> None:
        self.now = 0
        self.survival = Survival()
        self._classes: dict[Traits, int] = {}
        self._traits = [Traits(_OWN)]  # by class; the first is UNKNOWN's
        self._kinds = np.zeros(MAX_CLASSES, np.int64)
        self._marks = np.zeros(_SLOTS, np.uint64)
        self._class_of = np.zeros(_SLOTS, np.uint16)
        self._used_at = np.zeros(_SLOTS, np.uint32)  # wraps around
        self._votes = np.zeros(_SLOTS, np.float32)  # a request has one for each class; 0 in an empty slot
        self._turns = np.zeros(_SLOTS, np.uint8)
        self._blocks_after = np.zeros(_SLOTS, np.uint8)  # in its request

    @property
    def memory_bytes(self) -> int:
        columns = (*vars(self).values(), *vars(self.survival).values())
        return sum(column.nbytes for column in columns if isinstance(column, np.ndarray))

    def observe(self, marks: Marks, capacity_blocks: float) -> Int64s:
        """The class of each of a request's blocks."""
        self.now += 1
        places = sampled(marks, _SLOTS / _CAPACITIES_REMEMBERED / capacity_blocks)
        own = marks[places]
        slots = (own % _SLOTS).astype(np.int64)
        is_known, ages = self._marks[slots] == own, self.ages(self._used_at[slots])
        self.survival.count(self._class_of[slots], age_bins(ages), self._votes[slots], is_known)
        kinds, turn = self._read(slots, known := is_known.nonzero()[0], ages)
        sizes, shape = np.bincount(kinds).tolist(), (0, len(marks).bit_length(), 0, 0)
        if turn:
            growth, gap = len(marks) - 1 - int(places[known[-1]]), int(ages[known[-1]])
            shape = _TURN_BUCKETS[turn], 0, 1 + growth.bit_length(), 1 + gap.bit_length() // 2
        by_kind = np.array([self._class(Traits(kind, *shape)) if size else UNKNOWN for kind, size in enumerate(sizes)])
        classes = by_kind[kinds]
        self._marks[slots], self._class_of[slots], self._used_at[slots] = own, classes, self.now % 2**32
        self._votes[slots], self._turns[slots] = 1 / np.array(sizes)[kinds], turn
        self._blocks_after[slots] = np.minimum(np.arange(len(slots))[::-1], _MAX_BLOCKS_AFTER)
        if len(places) == len(marks):
            return classes
        return np.append(classes, self._class(Traits(_OWN, *shape)))[np.searchsorted(places, np.arange(len(marks)))]

    def ages(self, used_at: np.ndarray) -> np.ndarray:
        return np.asarray(np.uint32(self.now % 2**32) - used_at)

    def densities(self) -> np.ndarray:
        """[classes, age bins], from all that is known now."""
        slots, count = np.flatnonzero(self._votes), len(self._traits)
        cells = self._class_of[slots].astype(np.int64) * AGE_BINS + age_bins(self.ages(self._used_at[slots]))
        waiting = np.bincount(cells, self._votes[slots], count * AGE_BINS).reshape(count, AGE_BINS)
        return self.survival.densities(np.array(self._traits), waiting.astype(np.float64))

    def fade(self, factor: float) -> None:
        self._votes *= factor
        self._votes[self._votes < 1e-20] = 0
        self.survival.fade(factor)

    def _read(self, slots: Int64s, known: Int64s, ages: np.ndarray) -> tuple[Int64s, int]:
        """Each block's kind, and the request's turn."""
        kinds = np.full(len(slots), _OWN)
        if not len(known):
            return kinds, 0
        deepest = int(known[-1])
        # A conversation goes on from about the end of its last prompt. Any other request leaves that earlier.
        goes_on = deepest > 0 and self._blocks_after[slots[deepest]] <= 1 + deepest // 8
        is_shared = ages[known] != ages[deepest]
        if not goes_on:
            kinds[: deepest + 1] = _BORROWED
            is_shared |= self._kinds[self._class_of[slots[known]]] != _OWN
        kinds[: known[is_shared].max(initial=-1) + 1] = _SHARED
        return kinds, min(int(self._turns[slots[deepest]]) + 1, len(_TURN_BUCKETS) - 1) if goes_on else 0

    def _class(self, traits: Traits) -> int:
        if traits.kind == _SHARED:  # nothing else about the request says much of these
            traits = Traits(_SHARED)
        if traits not in self._classes and len(self._traits) < MAX_CLASSES:
            self._classes[traits] = len(self._traits)
            self._kinds[len(self._traits)] = traits.kind
            self._traits.append(traits)
        return self._classes.get(traits, UNKNOWN)
