"""The compiled loops in ucm/native. Arrays must be C-contiguous. Counts of items done are returned."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucm.base.arrays import Bytes, Grid, Int64s, Keys, Rows
from ucm.storage_backends.nvme.read import Check
from ucm.transfer.table import CopyTable

def pack_tokens(tokens: list[Any], /) -> bytes | None:
    """Little-endian uint32s, or None unless every item is a plain int that fits."""

def has_crc_instruction() -> bool: ...
def crc32c(data: bytes | memoryview | Bytes, /) -> int: ...
def crc32c_rows(rows: NDArray[Any], row_bytes: int, crcs: NDArray[np.uint32], /) -> int: ...

# These release the GIL.
def copy(table: CopyTable, check: Check = ..., /) -> int:
    """With a check, the packed pages are cells, and each is copied only after it has passed."""

def score_summaries(summaries: Bytes, queries: NDArray[np.float32], logits: NDArray[np.float32], /, *sizes: int) -> int:
    """`sizes` are the heads, the group, the keys' width, a block's tokens and a summary's bytes. 0 if it cannot."""

def attend_pages(
    pages: Bytes, ids: Int64s, queries: NDArray[np.float32], outputs: NDArray[np.float32], /, *sizes: int
) -> int:
    """`sizes`: heads, group, width, tokens in a page and in the last one, and the type's number. 0 if it cannot."""

def seal_cells(cells: Bytes, sources: Int64s, tags: Int64s, page_bytes: int, cell_bytes: int, /) -> int: ...
def check_cells(cells: Grid, check: Check, /) -> int: ...
def send_cells(descriptor: int, pages: Grid, tags: Grid, page_bytes: int, cell_bytes: int, sent: int, /) -> int: ...
def transfer_file(path: bytes, flags: int, buffer: Bytes, offset: int, /) -> int:
    """Writes the buffer if `flags` has O_WRONLY, and otherwise fills it as far as the file goes."""

# `slots` has a power of two of entries.
def find_keys(slots: Rows, keys: Keys, seed: int, wanted: Keys, rows: Rows, /) -> int: ...
def intern_keys(slots: Rows, keys: Keys, seed: int, wanted: Keys, spare: Rows, rows: Rows, /) -> int:
    """Returns how many of the spare rows went to new keys."""

def remove_keys(slots: Rows, keys: Keys, seed: int, rows: Rows, /) -> int: ...
