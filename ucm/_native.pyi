"""The compiled code in ucm/native. Arrays must be C-contiguous."""

from typing import Any, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ucm.base.arrays import Bytes, Grid, Int64s, Keys, Rows
from ucm.storage_backends.nvme.cells import Cells
from ucm.transfer.executors.native import Step
from ucm.transfer.table import CopyTable

File = NewType("File", object)
Pool = NewType("Pool", object)
Job = NewType("Job", object)
_KeyTable: TypeAlias = tuple[Rows, Keys, int]  # a power of two of slots, each row's key, and the seed

def pack_tokens(tokens: list[Any], /) -> bytes | None:
    """Little-endian uint32s, or None unless every item is a plain int that fits."""

def has_crc_instruction() -> bool: ...
def crc32c(data: bytes | memoryview | Bytes, /) -> int: ...
def crc32c_rows(rows: NDArray[Any], row_bytes: int, crcs: NDArray[np.uint32], /) -> None: ...
def find_keys(table: _KeyTable, wanted: Keys, rows: Rows, /) -> None: ...
def intern_keys(table: _KeyTable, wanted: Keys, spare: Rows, rows: Rows, /) -> int:
    """Returns how many of the spare rows went to new keys."""

def remove_keys(table: _KeyTable, rows: Rows, /) -> None: ...
def add_at(counts: NDArray[np.int32], rows: Rows, amount: int, /) -> None: ...
def stored_prefix(
    tiers: Bytes, family_ids: NDArray[np.int32], rows: Rows, family_id: int, reachable: int, fastest: Bytes, /
) -> int: ...
def are_page_ids(ids: Int64s, page_count: int, distinct: bool, /) -> bool: ...
def new_file(path: bytes, flags: int, /) -> File: ...
def load_cipher() -> bool:
    """Before any job has a key. False if the system lacks OpenSSL's libcrypto."""

def new_pool(threads: int, most_saving: int, /) -> Pool: ...
def stop_pool(pool: Pool, /) -> None: ...
def job_state(job: Job, /) -> tuple[int, float, int]:
    """Its leading intact blocks, the monotonic time of its last progress, and its first error's number or 0."""

# These release the GIL.
def copy(table: CopyTable, cells: Cells = ..., /) -> None:
    """With cells, those are the packed side, and each is copied only after it has passed its check."""

def list_pieces(table: CopyTable, seam_bytes: int, columns: Int64s, /) -> int:
    """Fills [3, capacity] with destinations, sources and sizes. A count above the capacity means that it is full."""

def seal_cells(buffer: Bytes, pages: Grid, tags: Grid, page_bytes: int, /) -> int: ...
def check_cells(cells: Cells, /) -> None: ...
def send_cells(descriptor: int, pages: Grid, tags: Grid, page_bytes: int, sent: int, /) -> int: ...
def rename_file(file: File, path: bytes, /) -> None: ...
def write_file(file: File, sectors: Bytes, offset: int, /) -> None: ...
def close_file(file: File, /) -> None: ...
def serve_pool(pool: Pool, /) -> None:
    """Lends the calling thread to the pool, until that is stopped and has no more to do."""

def start_job(steps: tuple[Step, ...], count: int, lookahead: int, is_save: bool, bell: int, token: int, /) -> Job:
    """At its end, the job writes `token` as 8 bytes to the descriptor `bell`."""

def wait_job(job: Job, stages: int, timeout_s: float, /) -> bool:
    """True once this many stages are ready, or the job has ended. The caller copies too, while it waits."""

def close_job(job: Job, /) -> None: ...
def score_summaries(
    summaries: Bytes, queries: NDArray[np.float32], logits: NDArray[np.float32], /, *sizes: int
) -> bool:
    """`sizes`: the heads, the group, the keys' width, a block's tokens and a summary's bytes. False if it cannot."""

def attend_pages(
    pages: Bytes, ids: Int64s, queries: NDArray[np.float32], outputs: NDArray[np.float32], /, *sizes: int
) -> bool:
    """`sizes`: heads, group, width, tokens in a page and in the last one, and the type's number. False if it cannot."""
