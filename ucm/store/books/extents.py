"""Hands out pieces of one range of bytes."""

import numpy as np

from ucm.base.arrays import Int64s

_ENDLESS_BYTES = 1 << 62


class Extents:
    """First fit over sorted free extents. Pieces of one size never fragment it."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes  # it may change; pieces beyond it stay their owners'
        self._starts = np.array([0], np.int64)
        self._ends = np.array([_ENDLESS_BYTES], np.int64)

    @property
    def free_bytes(self) -> int:
        return int(self._usable_bytes().sum())

    @property
    def used_bytes(self) -> int:
        return _ENDLESS_BYTES - int((self._ends - self._starts).sum())

    @property
    def end_bytes(self) -> int:
        """Where the last piece in use ends."""
        return int(self._starts[-1])

    def take(self, piece_bytes: int, count: int, align_bytes: int = 1) -> Int64s:
        """The offsets of `count` pieces, or of as many as fit. A piece is a whole number of `align_bytes`."""
        firsts = self._starts + -self._starts % align_bytes
        fitting = np.maximum(0, np.minimum(self._ends, self.limit_bytes) - firsts) // piece_bytes
        before = np.cumsum(fitting) - fitting
        taken = np.clip(count - before, 0, fitting)
        offsets: Int64s = np.repeat(firsts - before * piece_bytes, taken) + np.arange(taken.sum()) * piece_bytes
        skips = (taken > 0) & (firsts > self._starts)
        skipped, skipped_bytes = self._starts[skips], (firsts - self._starts)[skips]
        starts = np.where(taken, firsts + taken * piece_bytes, self._starts)
        left = starts < self._ends
        self._starts, self._ends = starts[left], self._ends[left]
        self.give_back(skipped, skipped_bytes)
        return offsets

    def holes(self) -> tuple[Int64s, Int64s]:
        """The starts and ends of the free extents within the limit."""
        is_within = self._starts < self.limit_bytes
        return self._starts[is_within], np.minimum(self._ends[is_within], self.limit_bytes)

    def take_at(self, starts: Int64s, ends: Int64s) -> None:
        """Takes these free bytes."""
        all_starts = np.sort(np.concatenate([self._starts, ends]))
        all_ends = np.sort(np.concatenate([self._ends, starts]))
        assert (all_starts <= all_ends).all(), "a piece was taken twice"
        left = all_starts < all_ends
        self._starts, self._ends = all_starts[left], all_ends[left]

    def leftover_bytes(self, piece_bytes: int) -> int:
        return int((self._usable_bytes() % piece_bytes).sum())

    def give_back(self, offsets: Int64s, piece_bytes: Int64s | int) -> None:
        if not len(offsets):
            return
        # Extents never overlap, so starts and ends sort into the same order.
        starts = np.sort(np.concatenate([self._starts, offsets]))
        ends = np.sort(np.concatenate([self._ends, offsets + piece_bytes]))
        assert (starts[1:] >= ends[:-1]).all(), "a piece was given back twice"
        apart = starts[1:] > ends[:-1]
        self._starts, self._ends = starts[np.append(True, apart)], ends[np.append(apart, True)]

    def _usable_bytes(self) -> Int64s:
        return np.maximum(0, np.minimum(self._ends, self.limit_bytes) - self._starts)
