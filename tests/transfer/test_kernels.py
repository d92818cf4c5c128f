"""The compiled loops and the Triton kernels, against plain references. Without a GPU, Triton interprets."""

import numpy as np
import pytest
import torch

from tests.support.faults import run_python
from ucm import _native
from ucm.base.arrays import Grid, round_up
from ucm.storage_backends.nvme.cells import Cells
from ucm.transfer.executors import kernels
from ucm.transfer.table import CopyTable, Runs

GUARD_BYTES = 64
KERNEL_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_bytes(count, device):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(256, (count,), dtype=torch.uint8, generator=generator).to(device)


@pytest.mark.parametrize("executor", ["native", "kernel"])
@pytest.mark.parametrize("to_pages", [False, True])
@pytest.mark.parametrize(
    ("runs", "run_bytes", "shift"),
    [(1, 65536 + 8, 0), (1, 4096, 2), (5, 1, 0), (3, 333, 1), (32, 128, 0), (70, 520, 8)],
)
def test_a_copy_moves_its_bytes_and_no_others(executor, to_pages, runs, run_bytes, shift):
    device, layers, blocks = KERNEL_DEVICE if executor == "kernel" else "cpu", 2, 4
    paged = random_bytes(2 * GUARD_BYTES + layers * 7 * runs * (run_bytes + 8), device)
    packed = random_bytes(2 * GUARD_BYTES + layers * blocks * runs * run_bytes, device)

    def views(paged, packed):  # [layers, pages, runs, bytes] and [blocks, layers, runs, bytes]
        inside = slice(GUARD_BYTES + shift, shift - GUARD_BYTES)
        return paged[inside].view(layers, 7, runs, -1)[..., :run_bytes], packed[inside].view(blocks, layers, runs, -1)

    expected, page_ids = (paged.clone(), packed.clone()), np.array([6, 0, 3, 2])
    pages, blocks_view = views(*expected)
    if to_pages:
        pages[:, page_ids] = blocks_view.transpose(0, 1)
    else:
        blocks_view[:] = pages[:, page_ids].transpose(0, 1)

    pages, blocks_view = views(paged, packed)
    table = CopyTable(
        Grid(pages.data_ptr() + np.arange(layers) * pages.stride(0), page_ids * pages.stride(1)),
        Grid(
            blocks_view.data_ptr() + np.arange(layers) * blocks_view.stride(1),
            np.arange(blocks) * blocks_view.stride(0),
        ),
        Runs(np.arange(runs) * pages.stride(2), run_bytes),
        to_pages,
    )
    kernels.copy(table, lambda numbers: torch.from_numpy(numbers).to(device)) if executor == "kernel" else _native.copy(
        table
    )
    assert torch.equal(paged, expected[0]) and torch.equal(packed, expected[1])


@pytest.mark.parametrize("executor", ["native", "kernel"])
@pytest.mark.parametrize("page_bytes", [1, 1008, 4096, 9001])
def test_a_check_passes_only_sound_cells_with_the_right_tag(executor, page_bytes):
    cell_bytes, tags = round_up(page_bytes, 16) + 16, np.arange(7) - 3
    pages, cells = random_bytes(7 * page_bytes, "cpu"), torch.zeros(7, cell_bytes, dtype=torch.uint8)
    sources = Grid(np.array([pages.data_ptr()]), np.arange(7) * page_bytes)
    _native.seal_cells(cells.numpy(), sources, Grid(np.array([0]), tags), page_bytes)
    cells[1, 0] ^= 1
    cells[2, page_bytes - 1] ^= 128
    cells[3, -1] ^= 4
    cells[4], tags[4] = 0, 0  # as an unwritten part of a file reads
    tags[5] += 1 << 40
    device = KERNEL_DEVICE if executor == "kernel" else "cpu"
    apart = [part.contiguous().to(device) for part in cells.split([cell_bytes - 16, 16], dim=1)]
    grids = [Grid(np.array([part.data_ptr()]), np.arange(7) * part.shape[1]) for part in apart]
    check = Cells(*grids, Grid(np.array([0]), tags), page_bytes, np.ones(7, bool))
    kernels.check_cells(check, device) if executor == "kernel" else _native.check_cells(check)
    assert np.flatnonzero(check.intact).tolist() == [0, 6]


@pytest.mark.parametrize("length", [0, 7, 8, 255, 256, 257, 512, 4079, 4080, 4081, 13000])
def test_the_checksum_is_crc32c(length):
    data, state = np.random.default_rng(length).bytes(length), 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = (state >> 1) ^ (0x82F63B78 * (state & 1))
    assert _native.crc32c(data) == state ^ 0xFFFFFFFF
    assert _native.crc32c(b"123456789") == 0xE3069283


def test_every_kernel_variant_compiles_for_sm_90(tmp_path):
    script = """
        import itertools, triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from ucm.transfer.executors import kernels

        def build(kernel, types, constants, warps):
            source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
            built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
            print(".target sm_90" in built.asm["ptx"] and len(built.asm["cubin"]) > 0)

        types = {"table": "*i64", "count": "i32", "runs": "i32", "run_words": "i32"}
        for number, (word_bytes, words) in enumerate(itertools.product([8, 2, 1], [16, 64, 512, 4096])):
            constants = {"TO_PAGES": number % 3 == 0} | kernels.copy_constants(word_bytes, words * word_bytes)
            build(kernels.copy_kernel, types, constants, kernels.COPY_WARPS)
        types = {"table": "*i64", "constants": "*i32", "intact": "*i8", "count": "i32", "cell_words": "i32"}
        build(kernels.check_kernel, types, {"LANES": kernels.CHECK_LANES}, 4)
    """
    assert run_python(script, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).split() == ["True"] * 13
