"""The interface between a tier and its policy."""

from collections.abc import Callable
from typing import Protocol

from ucm.arrays import Rows


class Policy(Protocol):
    """Tracks the blocks of one tier, by row. The tier calls it from one thread at a time."""

    @property
    def memory_bytes(self) -> int: ...

    def grow(self, row_count: int) -> None:
        """All later calls name rows below `row_count`."""

    def add(self, rows: Rows, parents: Rows) -> None:
        """The blocks entered the tier. A parent need not be in it."""

    def touch(self, rows: Rows) -> None:
        """Blocks in the tier were used, in this order."""

    def remove(self, rows: Rows) -> None:
        """The blocks left for a reason of the tier's own."""

    def evict(self, wanted_bytes: int, bytes_freed_by: Callable[[int], int]) -> Rows:
        """Chooses and forgets blocks that free `wanted_bytes`, or as many as can go.

        `bytes_freed_by(row)` is 0 for a block that must stay. No block goes while a child of it stays.
        """
