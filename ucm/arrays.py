"""Names for the numpy arrays that cross module borders, and the few operations that all modules share."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Int64s: TypeAlias = NDArray[np.int64]  # addresses, offsets, page ids and positions in a call
Keys: TypeAlias = NDArray[np.uint64]  # [blocks, 4]: 32 bytes each
Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = NDArray[np.int32]  # blocks, by their number in the index
Tags: TypeAlias = NDArray[np.uint64]

NO_ROW = 0  # never given to a block, so a column can be indexed with it and reads as "nothing"

_Column = TypeVar("_Column", bound=NDArray[Any])


def grown(column: _Column, length: int) -> _Column:
    """A copy of the column with zeros appended up to `length`."""
    larger = np.zeros_like(column, shape=(length, *column.shape[1:]))
    larger[: len(column)] = column
    return larger


def add_at(counts: NDArray[np.int32], rows: Rows, amount: int) -> None:
    """`counts[rows] += amount`, where a repeated row counts each time."""
    np.add.at(counts, rows, np.int32(amount))  # a plain int takes a path that is 20 times slower


def leading(mask: Mask) -> int:
    """How many entries are true before the first false one."""
    return len(mask) if mask.all() else int(mask.argmin())


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
