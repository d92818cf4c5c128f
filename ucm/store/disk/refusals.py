"""The blocks that a save reported as stored, and for which the disk had no room."""

from collections import deque

import numpy as np

from ucm.base.arrays import Keys
from ucm.base.family import Family
from ucm.eviction.policy import marks_of

_MAX_BLOCKS = 1 << 18


class Refusals:
    """They go by key, so that a flush knows of them after they have left host memory. Under the store's lock."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Family, Keys]] = deque()  # heads first
        self._marks: set[int] = set()  # of those blocks that are still owed
        self._blocks = 0  # in the batches
        self._has_lost_track = False

    def __bool__(self) -> bool:
        return bool(self._marks) or self._has_lost_track

    def add(self, family: Family, keys: Keys) -> None:
        if not len(keys):
            return
        keys = keys[~self._are_owed(keys)]
        if self._blocks + len(keys) > _MAX_BLOCKS:
            self._has_lost_track = True
        elif len(keys):
            self._batches.append((family, keys))
            self._marks.update(marks_of(keys).tolist())
            self._blocks += len(keys)

    def remove(self, keys: Keys) -> None:
        """These have reached the disk, or have no business there any more."""
        if self._marks:
            self._marks.difference_update(marks_of(keys).tolist())
            if not self._marks:
                self._batches.clear()
                self._blocks = 0

    def owed_keys(self) -> Keys:
        return np.concatenate([np.zeros((0, 4), np.uint64), *(keys for _, keys in self.batches())])

    def batches(self) -> list[tuple[Family, Keys]]:
        return [(family, keys[self._are_owed(keys)]) for family, keys in self._batches]

    def take(self) -> list[tuple[Family, Keys]]:
        batches = self.batches()
        self._batches, self._marks, self._blocks, self._has_lost_track = deque(), set(), 0, False
        return batches

    def _are_owed(self, keys: Keys) -> np.ndarray:
        return np.array([mark in self._marks for mark in marks_of(keys).tolist()], np.bool_)
