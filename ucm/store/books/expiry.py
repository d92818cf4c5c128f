"""Blocks that were given a time to live."""

import math
import time

import numpy as np

from ucm.base.arrays import Rows, grown
from ucm.eviction.leaves import whole_tails
from ucm.store.books.index import BlockIndex

_REST_S_PER_ROW = 2e-7  # between scans, which so take a few percent of the time at most
_RETRY_S = 0.1


class Expiry:
    """Each use starts a block's time anew. It costs nothing until the first hint. All under the store's lock."""

    def __init__(self, index: BlockIndex) -> None:
        self._index = index
        self._lives_s = np.zeros(1, np.float32)  # 0 for no limit
        self._ends_at = np.zeros(1, np.float64)
        self._is_changed = np.zeros(1, np.bool_)  # since the disk last took note
        self._scan_at = math.inf
        self.has_changes = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._scan_at

    def set(self, rows: Rows, ttl_s: float) -> None:
        self.restore(rows, ttl_s, ttl_s)
        self.note_change(rows)

    def restore(self, rows: Rows, lives_s: float | np.ndarray, left_s: float | np.ndarray) -> None:
        if self._grow not in self._index.on_grow:
            self._index.on_grow.append(self._grow)
            self._grow(len(self._index.keys))
        self._lives_s[rows], self._ends_at[rows] = lives_s, time.monotonic() + left_s
        self._scan_at = float(self._ends_at[rows].min(initial=self._scan_at))

    def touch(self, rows: Rows) -> None:
        """Also for rows that are about to be stored, which may have been another block's."""
        if len(self._lives_s) > 1:
            self._lives_s[rows] *= self._index.tiers[rows] != 0
            self._ends_at[rows] = self._lives_s[rows].astype(np.float64) + time.monotonic()
            self.note_change(rows)

    def limited(self, rows: Rows) -> Rows:
        """Those of the blocks that have a time to live."""
        if len(self._lives_s) == 1:
            return rows[:0]
        return rows.compress(self._lives_s[rows] > 0)

    def times_of(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each block's time to live, and what is left of it, in seconds."""
        return self._lives_s[rows], self._ends_at[rows] - time.monotonic()

    def note_change(self, rows: Rows) -> None:
        if len(rows := self.limited(rows)):
            self._is_changed[rows] = self.has_changes = True

    def take_changed(self) -> Rows:
        rows = np.flatnonzero(self._is_changed).astype(np.int32)
        self._is_changed[rows] = self.has_changes = False
        return self.limited(rows)

    def take_expired(self) -> Rows:
        """Without those that are pinned, or that living blocks follow."""
        index, now = self._index, time.monotonic()
        rows = np.flatnonzero((self._lives_s > 0) & (index.tiers != 0))
        due = rows[(self._ends_at[rows] <= now) & (index.pins[rows] == 0)]
        expired = np.array(whole_tails(due.tolist(), index.parents, index.children), np.int32)
        self._lives_s[expired] = 0
        next_end = float(self._ends_at[rows][self._lives_s[rows] > 0].min(initial=math.inf))
        rest_s = _REST_S_PER_ROW * (len(index.tiers) + 50 * len(due)) + _RETRY_S * (next_end <= now)
        self._scan_at = max(next_end, now + rest_s)
        return expired

    def _grow(self, row_count: int) -> None:
        self._lives_s, self._ends_at = grown(self._lives_s, row_count), grown(self._ends_at, row_count)
        self._is_changed = grown(self._is_changed, row_count)
