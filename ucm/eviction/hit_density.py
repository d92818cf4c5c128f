"""Learns which blocks come back and when, and evicts those that earn the fewest hits for their room."""

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Rows, grown
from ucm.eviction.history import History
from ucm.eviction.notes import Notes
from ucm.eviction.policy import STAMP_BITS, STAMP_MASK, BytesFreedBy, Marks, Policy, Request, Tuning
from ucm.eviction.survival import AGE_BINS, MAX_CLASSES, UNKNOWN, age_bins

_FIT_EVERY = range(100, 1000)  # requests; more as the evidence grows
_LEAST_HALF_LIFE = 20_000  # requests
_RANKINGS_PER_TURNOVER = 16
_LEVELS_PER_DOUBLING = 16
_LEAST_DENSITY = 2.0**-40


class Learner:
    """One can serve several tiers that see the same requests."""

    def __init__(self) -> None:
        self.history = History()
        self.notes = Notes()
        self.levels = np.zeros((MAX_CLASSES, AGE_BINS), np.int16)
        self.fitted_at = 0

    def observe(self, request: Request, capacity_bytes: int) -> Int64s:
        history = self.history
        classes = history.observe(request.marks, max(1, capacity_bytes / request.block_bytes))
        self.notes.write(request.marks, classes)
        if (waited := history.now - self.fitted_at) >= min(max(_FIT_EVERY.start, history.now // 16), _FIT_EVERY.stop):
            densities = history.densities()
            self.levels[: len(densities)] = _LEVELS_PER_DOUBLING * np.log2(1 + densities / _LEAST_DENSITY)
            self.levels[len(densities) :] = self.levels[UNKNOWN]
            history.fade(0.5 ** (waited / max(_LEAST_HALF_LIFE, 4 * history.survival.mean_age())))
            self.fitted_at = history.now
        return classes


class HitDensity(Policy):
    """A block's level follows from its class and its age. With `is_ranking` off, it learns and evicts as LRU."""

    def __init__(self, tuning: Tuning, learner: Learner | None = None) -> None:
        super().__init__(tuning)
        self.learner = learner or Learner()
        self.is_ranking = True
        self._classes = np.zeros(1, np.uint16)
        self._used_at = np.zeros(1, np.uint32)
        self._evicted_since_ranking = 0
        self._ranked_by = 0, True  # the fit, and `is_ranking`

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + self.learner.history.memory_bytes + self.learner.levels.nbytes

    def grow(self, row_count: int) -> None:
        super().grow(row_count)
        self._classes, self._used_at = grown(self._classes, row_count), grown(self._used_at, row_count)

    def request(self, request: Request) -> None:
        self.classify(request.rows, self.learner.observe(request, self.tuning.capacity_bytes))

    def classify(self, rows: Rows, classes: Int64s) -> None:
        self._classes[rows] = classes
        self._classes[NO_ROW] = UNKNOWN
        if len(rows := rows[rows != NO_ROW]):
            self._set_levels(rows, self._levels(rows))

    def evict(self, wanted_bytes: int, bytes_freed_by: BytesFreedBy) -> Rows:
        has_aged = self.is_ranking and self._evicted_since_ranking > self.leaves.count // _RANKINGS_PER_TURNOVER
        if has_aged or self._ranked_by != (self.learner.fitted_at * self.is_ranking, self.is_ranking):
            self._rank_all()
        victims = super().evict(wanted_bytes, bytes_freed_by)
        self._evicted_since_ranking += len(victims)
        return victims

    def _first_levels(self, rows: Rows, parents: Rows, marks: Marks) -> Int64s:
        self._classes[rows] = self.learner.notes.read(marks, int(self._classes[parents[0]]))
        return self._levels(rows)

    def _levels(self, rows: Rows) -> Int64s:
        """Of blocks that are used now."""
        self._used_at[rows] = self.learner.history.now % 2**32
        levels: Int64s = self.learner.levels[self._classes[rows], 0] * np.int64(self.is_ranking)
        return levels

    def _rank_all(self) -> None:
        ranks, rows = self.leaves.ranks, np.flatnonzero(self.leaves.ranks)
        levels = self.learner.levels[self._classes[rows], age_bins(self.learner.history.ages(self._used_at[rows]))]
        ranks[rows] = ranks[rows] & STAMP_MASK | levels * np.int64(self.is_ranking) << STAMP_BITS
        self.leaves.forget_order()
        self._evicted_since_ranking, self._ranked_by = 0, (self.learner.fitted_at * self.is_ranking, self.is_ranking)
