"""Names for the numpy arrays that cross module borders, and the few operations that all modules share."""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ucm import _native

Bytes: TypeAlias = NDArray[np.uint8]
Int64s: TypeAlias = NDArray[np.int64]  # addresses, offsets, page ids and positions in a call
Keys: TypeAlias = NDArray[np.uint64]  # [blocks, 4]: 32 bytes each
Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = NDArray[np.int32]  # blocks, by their number in the index
Tags: TypeAlias = NDArray[np.uint64]

NO_ROW = 0  # never given to a block, so a column can be indexed with it and reads as "nothing"

_HUGE_COLUMN_BYTES = 8 << 20  # from here on, huge pages waste little and spare lookups their TLB misses

_Column = TypeVar("_Column", bound=NDArray[Any])


class Grid(NamedTuple):
    """One number, mostly an address, for each layer and block: `by_layer[layer] + by_block[block]`.

    The compiled loops add the two up, so that Python never builds anything as large as the list of pages.
    """

    by_layer: Int64s
    by_block: Int64s

    def layers(self, chosen: range) -> "Grid":
        return Grid(self.by_layer[chosen.start : chosen.stop], self.by_block)

    def blocks(self, chosen: Mask | Int64s | slice) -> "Grid":
        return Grid(self.by_layer, self.by_block[chosen])

    def flat(self) -> Int64s:
        return (self.by_layer[:, None] + self.by_block).ravel()


class Packed(NamedTuple):
    """Whole blocks in memory. In each, the layers lie one after another."""

    positions: Int64s  # of each block, in the caller's list
    addresses: Int64s


def grown(column: _Column, length: int) -> _Column:
    """A copy of the column with zeros appended up to `length`."""
    # A mapping of its own, since malloc would keep the memory of all the smaller copies.
    memory = mmap.mmap(-1, length * column[:1].nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if len(memory) >= _HUGE_COLUMN_BYTES:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    larger = cast(_Column, np.frombuffer(memory, column.dtype).reshape(length, *column.shape[1:]))
    larger[: len(column)] = column
    return larger


def add_at(counts: NDArray[np.int32], rows: Rows, amount: int) -> None:
    """`counts[rows] += amount`, where a repeated row counts each time."""
    _native.add_at(counts, np.ascontiguousarray(rows, np.int32), amount)


def leading(mask: Mask | Bytes) -> int:
    """How many entries are true before the first false one."""
    assert mask.itemsize == 1
    first_false = mask.tobytes().find(0)
    return len(mask) if first_false < 0 else first_false


def spans(layers: range, first: int, longest: int) -> Iterator[range]:
    """Cuts layers into spans that double in length. Short ones start a pipeline soon, and long ones run fast."""
    start = 0
    while start < len(layers):
        length = max(1, first, min(start, longest))
        yield layers[start : start + length]
        start += length


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
