"""Keeps each tenant within its share, at the cost of its own oldest blocks."""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from ucm.arrays import Rows, grown
from ucm.storage_backends.family import Family
from ucm.store.index import BlockIndex

_SCANS_PER_QUOTA = 32  # each scan of the index frees at least this share of a quota


class Quotas:
    """A block counts once, in however many tiers it is. All under the store's lock."""

    def __init__(self, limits_bytes: Mapping[str, int], index: BlockIndex, drop: Callable[[Rows], None]) -> None:
        self.limits_bytes = limits_bytes
        self.reserved_bytes = Counter[str]()
        self._index = index
        self._drop = drop
        self._used_at = np.zeros(1, np.int64)
        self._clock = 0
        if limits_bytes:
            index.on_grow.append(self._grow)

    def touch(self, rows: Rows) -> None:
        """A chain's tail counts as older than its head, so that the oldest blocks are leaves."""
        if self.limits_bytes:
            self._clock += len(rows)
            self._used_at[rows] = self._clock - np.arange(len(rows))

    def make_room(self, family: Family, count: int) -> int:
        """How many of `count` more blocks the tenant may have."""
        if (limit_bytes := self.limits_bytes.get(tenant := family.tenant)) is None:
            return count
        if (excess_bytes := count * family.block_bytes - self._free_bytes(tenant)) > 0:
            rows = self._index.stored_rows(lambda each: each.tenant == tenant)
            rows = rows[self._index.pins[rows] == 0]
            rows = rows[np.argsort(self._used_at[rows])]
            freed_bytes = np.cumsum(self._index.block_bytes(rows))
            self._drop(rows[: np.searchsorted(freed_bytes, max(excess_bytes, limit_bytes // _SCANS_PER_QUOTA)) + 1])
        return max(0, min(count, self._free_bytes(tenant) // family.block_bytes))

    def _free_bytes(self, tenant: str) -> int:
        stored = (blocks * family.block_bytes for family, blocks in self._index.counts() if family.tenant == tenant)
        return self.limits_bytes[tenant] - self.reserved_bytes[tenant] - sum(stored)

    def _grow(self, row_count: int) -> None:
        self._used_at = grown(self._used_at, row_count)
