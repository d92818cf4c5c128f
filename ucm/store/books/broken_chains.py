"""Counts the blocks that no lookup finds, because one before them is gone."""

from typing import NamedTuple

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Mask, Rows


class BrokenChains(NamedTuple):
    """Copies of the index's columns, because counting takes too long for the store's lock."""

    parents: Rows  # NO_ROW for a block that is not stored
    is_missing: Mask
    family_ids: Rows
    family_bytes: Int64s

    def unreachable_bytes(self) -> int:
        ancestors, is_broken = self.parents.copy(), self.is_missing.copy()
        while len(climbing := np.flatnonzero(ancestors != NO_ROW)):  # each round doubles the distance covered
            is_broken[climbing] |= is_broken[ancestors[climbing]]
            ancestors[climbing] = ancestors[ancestors[climbing]]
        return int(self.family_bytes[self.family_ids[is_broken & ~self.is_missing]].sum())
