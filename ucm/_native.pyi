"""The compiled loops in ucm/native. Arrays must be C-contiguous. Counts of items done are returned."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucm.arrays import Bytes, Int64s, Keys, Mask, Rows, Tags

def pack_tokens(tokens: list[Any], /) -> bytes | None:
    """Little-endian uint32s, or None unless every item is a plain int that fits."""

def has_crc_instruction() -> bool: ...
def crc32c(data: bytes | memoryview | Bytes, /) -> int: ...
def crc32c_rows(rows: NDArray[Any], row_bytes: int, crcs: NDArray[np.uint32], /) -> int: ...

# These three release the GIL.
def copy(pages: Int64s, packed: Int64s, run_offsets: Int64s, run_bytes: int, to_pages: bool, /) -> int: ...
def seal_cells(cells: Bytes, sources: Int64s, tags: Tags, page_bytes: int, cell_bytes: int, /) -> int: ...
def check_cells(cells: Int64s, tags: Tags, cell_bytes: int, intact: Mask, /) -> int: ...

# `slots` has a power of two of entries.
def find_keys(slots: Rows, keys: Keys, seed: int, wanted: Keys, rows: Rows, /) -> int: ...
def intern_keys(slots: Rows, keys: Keys, seed: int, wanted: Keys, spare: Rows, rows: Rows, /) -> int:
    """Returns how many of the spare rows went to new keys."""

def remove_keys(slots: Rows, keys: Keys, seed: int, rows: Rows, /) -> int: ...
