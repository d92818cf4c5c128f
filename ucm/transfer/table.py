"""A transfer, as data."""

from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Grid, Int64s


class Runs(NamedTuple):
    """Where a page's bytes lie, in stored order: one run of `run_bytes` at each offset from its address."""

    offsets: Int64s
    run_bytes: int

    @classmethod
    def contiguous(cls, page_bytes: int) -> "Runs":
        return cls(np.zeros(1, np.int64), page_bytes)


class CopyTable(NamedTuple):
    """Copies each page, strided as `runs` says, to or from the packed bytes of the same layer and block.

    Executors trust the addresses. Whoever builds a table checks them, and keeps their memory alive.
    """

    pages: Grid
    packed: Grid
    runs: Runs
    to_pages: bool
