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
        self._scan_at = math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._scan_at

    def set(self, rows: Rows, ttl_s: float) -> None:
        if self._grow not in self._index.on_grow:
            self._index.on_grow.append(self._grow)
            self._grow(len(self._index.keys))
        self._lives_s[rows], self._ends_at[rows] = ttl_s, time.monotonic() + ttl_s
        self._scan_at = min(self._scan_at, time.monotonic() + ttl_s)

    def touch(self, rows: Rows) -> None:
        """Also for rows that are about to be stored, which may have been another block's."""
        if len(self._lives_s) > 1:
            self._lives_s[rows] *= self._index.tiers[rows] != 0
            self._ends_at[rows] = self._lives_s[rows].astype(np.float64) + time.monotonic()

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
