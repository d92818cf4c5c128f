# mypy: allow-untyped-decorators
"""Triton kernels: gather and scatter by a copy table, and the check of cells that a drive put on the GPU.

Both run on torch's current stream. Loops are `while`, because Triton 3.6 cannot interpret a run-time `range`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ucm.base.arrays import Int64s, round_up
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.format import TRAILER_BYTES
from ucm.transfer.table import CopyTable

# A few programs fill a PCIe link, and leave the other multiprocessors to the model.
COPY_PROGRAMS = 12
COPY_WARPS = 8
COPY_TILE_BYTES = 32768
CHECK_LANES = 256

_POLYNOMIAL = 0x82F63B78  # CRC-32C. Its bits are reversed: bit 31 stands for x^0.


@triton.jit(do_not_specialize=["count", "runs", "run_words"])
def copy_kernel(
    table: tl.tensor,  # int64: `count` page addresses, `count` packed addresses, `runs` offsets
    count: tl.tensor,
    runs: tl.tensor,
    run_words: tl.tensor,
    TO_PAGES: tl.constexpr,
    WORD: tl.constexpr,
    WORD_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program copies tiles of ROWS runs by COLUMNS words, so short runs keep its threads busy too."""
    total = count.to(tl.int64) * runs
    tiles_per_run = (run_words + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0).to(tl.int64)
    while tile < (total + ROWS - 1) // ROWS * tiles_per_run:
        run = tile // tiles_per_run * ROWS + tl.arange(0, ROWS)
        word = tile % tiles_per_run * COLUMNS + tl.arange(0, COLUMNS)
        real = run < total
        page, within = run // runs, run % runs
        paged = tl.load(table + page, mask=real) + tl.load(table + 2 * count + within, mask=real)
        packed = tl.load(table + count + page, mask=real) + within * run_words * WORD_BYTES
        in_page = paged.to(tl.pointer_type(WORD))[:, None] + word[None, :]
        in_packed = packed.to(tl.pointer_type(WORD))[:, None] + word[None, :]
        mask = real[:, None] & (word < run_words)[None, :]
        if TO_PAGES:
            tl.store(in_page, tl.load(in_packed, mask=mask), mask=mask)
        else:
            tl.store(in_packed, tl.load(in_page, mask=mask), mask=mask)
        tile += tl.num_programs(0)


@triton.jit(do_not_specialize=["count", "cell_words"])
def check_kernel(
    table: tl.tensor,  # int64: `count` page addresses, then their trailers' addresses, then their tags
    constants: tl.tensor,  # int32, from `_crc_constants`
    intact: tl.tensor,
    count: tl.tensor,
    cell_words: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """A cell with its first and last word inverted is a multiple of the CRC's polynomial.

    Lane j sums every LANES-th word by Horner's rule. The sums are then shifted into place and added up.
    """
    cell = tl.program_id(0)
    address = tl.load(table + cell)
    trailer = tl.load(table + count + cell)
    page_words = cell_words - 4
    lane = tl.arange(0, LANES)
    rounds = (cell_words + LANES - 1) // LANES
    at = lane + cell_words - rounds * LANES  # leading zeros change nothing, so the padding goes first
    sums = tl.zeros([LANES], tl.int32)
    while rounds > 0:
        place = tl.where(at < page_words, address + 4 * at, trailer + 4 * (at - page_words))
        word = tl.load(place.to(tl.pointer_type(tl.int32)), mask=at >= 0, other=0)
        word = tl.where((at == 0) | (at == cell_words - 1), word ^ -1, word)
        for byte in tl.static_range(4):
            word ^= tl.load(constants + 256 * byte + ((sums >> (8 * byte)) & 255))
        sums = word
        at += LANES
        rounds -= 1
    shifted = tl.zeros([LANES], tl.int32)
    for bit in tl.static_range(32):
        shifted ^= tl.load(constants + 1024 + bit * LANES + lane) * ((sums >> bit) & 1)
    tag = tl.load(trailer.to(tl.pointer_type(tl.int64)))
    good = (tl.xor_sum(shifted, axis=0) == 0) & (tag == tl.load(table + 2 * count + cell))
    tl.store(intact + cell, good.to(tl.int8))


def copy(table: CopyTable, upload: Callable[[Int64s], torch.Tensor]) -> None:
    pages, runs = table.pages.flat(), table.runs
    if count := len(pages):
        flat = np.concatenate([pages, table.packed.flat(), runs.offsets])
        shape = copy_constants(int(np.bitwise_or.reduce(flat)), runs.run_bytes)
        sizes = count, len(runs.offsets), runs.run_bytes // shape["WORD_BYTES"]
        copy_kernel[(COPY_PROGRAMS,)](upload(flat), *sizes, table.to_pages, **shape, num_warps=COPY_WARPS)


def compile_copies(run_bytes: int, upload: Callable[[Int64s], torch.Tensor]) -> None:
    """Launches both directions with no pages."""
    shape = copy_constants(0, run_bytes)
    for to_pages in (True, False):
        copy_kernel[(COPY_PROGRAMS,)](upload(np.zeros(1, np.int64)), 0, 1, 1, to_pages, **shape, num_warps=COPY_WARPS)


def copy_constants(address_bits: int, run_bytes: int) -> dict[str, Any]:
    """The widest word that all addresses allow, and a tile shape to suit the runs. Each is one compilation."""
    word_bytes = next(size for size in (8, 2, 1) if (address_bits | run_bytes) % size == 0)
    tile_words = COPY_TILE_BYTES // 8
    columns = min(tile_words, max(16, triton.next_power_of_2(run_bytes // word_bytes)))
    word = {8: tl.int64, 2: tl.int16, 1: tl.int8}[word_bytes]
    return {"WORD": word, "WORD_BYTES": word_bytes, "ROWS": tile_words // columns, "COLUMNS": columns}


def check_cells(cells: Cells, device: torch.device) -> None:
    """It waits for the answer."""
    table = torch.from_numpy(np.concatenate([cells.pages.flat(), cells.trailers.flat(), cells.tags.flat()])).to(device)
    count, cell_words = len(table) // 3, (round_up(cells.page_bytes, TRAILER_BYTES) + TRAILER_BYTES) // 4
    passed = torch.empty(count, dtype=torch.int8, device=device)
    check_kernel[(count,)](table, _crc_constants(device), passed, count, cell_words, CHECK_LANES)
    cells.intact[~passed.cpu().numpy().reshape(-1, len(cells.intact)).all(axis=0)] = False


@functools.cache
def _crc_constants(device: torch.device) -> torch.Tensor:
    """[4, 256]: each byte of a word times x^(32 LANES). Then [32, LANES]: each bit, shifted to a lane's place."""
    powers = [1 << 31]  # x^0, x^1, ... modulo the polynomial
    while len(powers) < 32 * (CHECK_LANES + 1):
        powers.append((powers[-1] >> 1) ^ (_POLYNOMIAL * (powers[-1] & 1)))
    by_word = np.array(powers, np.uint32).reshape(-1, 32)[:, ::-1]  # [n, bit]: that bit times x^(32 n)
    bits = (np.arange(256, dtype=np.uint32)[:, None] >> np.arange(8, dtype=np.uint32)) & 1
    by_byte = np.bitwise_xor.reduce(by_word[CHECK_LANES].reshape(4, 1, 8) * bits, axis=2)
    by_lane = by_word[CHECK_LANES - 1 :: -1].T
    return torch.from_numpy(np.concatenate([by_byte.ravel(), by_lane.ravel()]).view(np.int32)).to(device)
