"""Hands out pieces of one range of bytes."""

import numpy as np

from ucm.arrays import Int64s


class Extents:
    """First fit over sorted free extents. Pieces of one size never fragment it."""

    def __init__(self, size_bytes: int) -> None:
        self._starts = np.array([0], np.int64)
        self._ends = np.array([size_bytes], np.int64)
        self.free_bytes = size_bytes

    def take(self, piece_bytes: int, count: int) -> Int64s:
        """The offsets of `count` pieces, or of as many as fit."""
        fitting = (self._ends - self._starts) // piece_bytes
        before = np.cumsum(fitting) - fitting
        taken = np.clip(count - before, 0, fitting)
        offsets: Int64s = np.repeat(self._starts - before * piece_bytes, taken) + np.arange(taken.sum()) * piece_bytes
        starts = self._starts + taken * piece_bytes
        left = starts < self._ends
        self._starts, self._ends = starts[left], self._ends[left]
        self.free_bytes -= len(offsets) * piece_bytes
        return offsets

    def leftover_bytes(self, piece_bytes: int) -> int:
        return int(((self._ends - self._starts) % piece_bytes).sum())

    def give_back(self, offsets: Int64s, piece_bytes: Int64s | int) -> None:
        if not len(offsets):
            return
        # Extents never overlap, so starts and ends sort into the same order.
        starts = np.sort(np.concatenate([self._starts, offsets]))
        ends = np.sort(np.concatenate([self._ends, offsets + piece_bytes]))
        assert (starts[1:] >= ends[:-1]).all(), "a piece was given back twice"
        apart = starts[1:] > ends[:-1]
        self._starts, self._ends = starts[np.append(True, apart)], ends[np.append(apart, True)]
        self.free_bytes = int((self._ends - self._starts).sum())
