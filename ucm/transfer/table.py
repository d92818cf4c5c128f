"""A transfer, as data."""

from dataclasses import dataclass

import numpy as np

from ucm.arrays import Int64s


@dataclass(frozen=True)
class Runs:
    """Where a page's bytes lie, in stored order: one run of `run_bytes` at each offset from its address."""

    offsets: Int64s
    run_bytes: int

    @classmethod
    def contiguous(cls, page_bytes: int) -> "Runs":
        return cls(np.zeros(1, np.int64), page_bytes)


@dataclass(frozen=True)
class CopyTable:
    """Copies each page, strided as `runs` says, to or from the packed bytes at the same position.

    Executors trust the addresses. Whoever builds a table checks them, and keeps their memory alive.
    """

    pages: Int64s
    packed: Int64s
    runs: Runs
    to_pages: bool
