"""Plans the moves that join a tier's small holes into room for larger blocks."""

from typing import NamedTuple

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Mask, Rows
from ucm.base.sizes import SECTOR_BYTES


class Pieces(NamedTuple):
    """Holes, and blocks that may move, in the order of their places. What lies between two pieces must stay."""

    starts: Int64s
    ends: Int64s
    rows: Rows  # NO_ROW for a hole

    @property
    def sizes(self) -> Int64s:
        return self.ends - self.starts

    def only(self, chosen: Mask | Int64s | slice) -> "Pieces":
        return Pieces(self.starts[chosen], self.ends[chosen], self.rows[chosen])

    def last_in_reach(self) -> Int64s:
        """For each piece, the last one before something that must stay."""
        lasts = np.flatnonzero(np.append(self.ends[:-1] != self.starts[1:], True))
        return lasts[np.searchsorted(lasts, np.arange(len(self.rows)))]


def emptiest_zone(hole_starts: Int64s, hole_ends: Int64s, zone_bytes: int) -> range:
    """The stretch around a hole that has the most free bytes."""
    free_before = np.append(0, np.cumsum(hole_ends - hole_starts))
    firsts = np.searchsorted(hole_starts, hole_starts - zone_bytes // 2)
    stops = np.searchsorted(hole_starts, hole_starts + zone_bytes // 2)
    middle = int(hole_starts[np.argmax(free_before[stops] - free_before[firsts])])
    return range(middle - zone_bytes // 2, middle + zone_bytes // 2)


def cheapest_windows(pieces: Pieces, slot_bytes: int, align_bytes: int, count: int) -> list[Pieces]:
    """Up to `count` separate stretches that would each take a slot if their blocks left, those with the least first."""
    if not len(pieces.rows):
        return []
    lasts = np.searchsorted(pieces.ends, pieces.starts + -pieces.starts % align_bytes + slot_bytes)
    firsts = np.flatnonzero(lasts <= pieces.last_in_reach())
    used_before = np.append(0, np.cumsum(np.where(pieces.rows == NO_ROW, 0, pieces.sizes)))
    costs = used_before[lasts[firsts] + 1] - used_before[firsts]
    windows: list[Pieces] = []
    is_taken = np.zeros(len(pieces.rows), np.bool_)
    for first in firsts[np.argsort(costs, kind="stable")].tolist():
        window = slice(first, lasts[first] + 1)
        if not is_taken[window].any():
            is_taken[window] = True
            windows.append(pieces.only(window))
            if len(windows) == count:
                break
    return windows


def shortest_slide(pieces: Pieces, slot_bytes: int, count: int, keeps_sectors: bool) -> tuple[Pieces, Int64s] | None:
    """A stretch whose blocks can slide down to leave room for up to `count` slots, and how far each piece goes."""
    if not len(pieces.rows):
        return None
    gains = np.where(pieces.rows == NO_ROW, pieces.sizes, 0)
    spare_bytes = 0
    if keeps_sectors and ((pieces.starts | pieces.ends) % SECTOR_BYTES).any():
        gains -= gains % SECTOR_BYTES
        spare_bytes = SECTOR_BYTES  # the room may start within a sector
    gained_before, in_reach = np.append(0, np.cumsum(gains)), pieces.last_in_reach()
    count = min(count, int((gained_before[in_reach + 1] - gained_before[:-1]).max() - spare_bytes) // slot_bytes)
    if count < 1:
        return None
    lasts = np.searchsorted(gained_before, gained_before[:-1] + count * slot_bytes + spare_bytes) - 1
    firsts = np.flatnonzero(lasts <= in_reach)
    first = firsts[np.argmin(pieces.ends[lasts[firsts]] - pieces.starts[firsts])]
    span = slice(first, lasts[first] + 1)
    return pieces.only(span), np.cumsum(gains[span])
