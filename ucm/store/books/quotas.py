"""Keeps each tenant within its share, at the cost of its own oldest blocks."""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from ucm.base.arrays import Int64s, Rows, grown, round_up
from ucm.base.family import Family
from ucm.store.books.index import BlockIndex
from ucm.store.books.memory_tier import ALIGN_BYTES, MemoryTier

_LEAST_BLOCK_BYTES = 2048
_LEAST_PAGE_BYTES = 256
_SCANS_PER_QUOTA = 32  # each scan of the index frees at least this share of a quota


def charge_bytes(family: Family) -> int:
    """Its size, unless it is so small that its trailers and its row in the index would matter."""
    return max(_LEAST_BLOCK_BYTES, family.layers * max(_LEAST_PAGE_BYTES, round_up(family.page_bytes, ALIGN_BYTES)))


class Quotas:
    """A block counts once, in however many tiers it is. All under the store's lock."""

    def __init__(
        self,
        limits_bytes: Mapping[str, int],
        index: BlockIndex,
        memory: Mapping[int, MemoryTier],
        drop: Callable[[Rows], None],
    ) -> None:
        self.limits_bytes = limits_bytes
        self.reserved_bytes = Counter[str]()
        self._index = index
        self._memory = memory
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
        if (excess_bytes := count * charge_bytes(family) - self._free_bytes(tenant)) > 0:
            rows = self._index.stored_rows(lambda each: each.tenant == tenant)
            rows = rows[self._index.pins[rows] == 0]
            rows = rows[np.argsort(self._used_at[rows])]
            freed_bytes = np.cumsum(self._charges(rows))
            self._drop(rows[: np.searchsorted(freed_bytes, max(excess_bytes, limit_bytes // _SCANS_PER_QUOTA)) + 1])
        return max(0, min(count, self._free_bytes(tenant) // charge_bytes(family)))

    def _free_bytes(self, tenant: str) -> int:
        stored = (blocks * charge_bytes(family) for family, blocks in self._index.counts() if family.tenant == tenant)
        # Blocks that were deleted while being read still take their room.
        lingering = [rows for tier in self._memory.values() for rows in tier.lingering_rows()]
        families = (self._index.families[each] for rows in lingering for each in self._index.family_ids[rows].tolist())
        lingering_bytes = sum(charge_bytes(family) for family in families if family.tenant == tenant)
        return self.limits_bytes[tenant] - self.reserved_bytes[tenant] - sum(stored) - lingering_bytes

    def _charges(self, rows: Rows) -> Int64s:
        return np.array([charge_bytes(family) for family in self._index.families], np.int64)[
            self._index.family_ids[rows]
        ]

    def _grow(self, row_count: int) -> None:
        self._used_at = grown(self._used_at, row_count)
