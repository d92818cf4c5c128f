"""Times a wheel's compiled code beside the checkout's, in trials that alternate in one process.

python tools/wheel_speed.py dist/ucm_kv-*_x86_64.whl
"""

import importlib.util
import statistics
import sys
import tempfile
import timeit
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from ucm import _native
from ucm.base.arrays import Grid
from ucm.base.sizes import KIB
from ucm.speculation import PMRTree
from ucm.speculation import _native as _native_drafts
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.format import TRAILER_BYTES
from ucm.transfer.table import CopyTable, one_run

TRIALS = 61
MODULES = (_native, _native_drafts)
RANDOM = np.random.default_rng(0)

PAGES, PAGE_BYTES = 4096, 32 * KIB
CELL_BYTES = PAGE_BYTES + TRAILER_BYTES
# Tables hold bare addresses, so this memory must outlive them.
PAGE_MEMORY, CELL_MEMORY = np.ones(PAGES * PAGE_BYTES, np.uint8), np.ones(PAGES * CELL_BYTES, np.uint8)

Work = Callable[[], object]


def transfers() -> dict[str, Work]:
    pages = Grid(np.array([PAGE_MEMORY.ctypes.data]), RANDOM.permutation(PAGES) * PAGE_BYTES)
    packed = Grid(np.array([CELL_MEMORY.ctypes.data]), np.arange(PAGES) * CELL_BYTES)
    tags = Grid(np.zeros(1, np.int64), np.arange(PAGES))
    cells = Cells(packed, Grid(packed.by_layer + PAGE_BYTES, packed.by_block), tags, PAGE_BYTES, np.ones(PAGES, bool))
    load = CopyTable(pages, packed, one_run(PAGE_BYTES), to_pages=True)
    _native.seal_cells(CELL_MEMORY, pages, tags, PAGE_BYTES)
    _native.copy(load, cells)
    assert cells.intact.all()
    return {
        "Copy into scattered pages": lambda: _native.copy(load),
        "Checksum pages for the disk": lambda: _native.seal_cells(CELL_MEMORY, pages, tags, PAGE_BYTES),
        "Check pages and copy them": lambda: _native.copy(load, cells),
    }


def attention() -> dict[str, Work]:
    heads, group, width, block_tokens, float32 = 4, 4, 128, 16, 0
    pages = RANDOM.standard_normal((PAGES, block_tokens, 2 * width), np.float32)
    queries = RANDOM.standard_normal((heads, group, width), np.float32)
    arrays = pages.view(np.uint8), RANDOM.permutation(PAGES), queries, np.empty_like(queries)
    sizes = heads, group, width, block_tokens, block_tokens, float32
    assert _native.attend_pages(*arrays, *sizes)
    return {"Sparse attention on a CPU": lambda: _native.attend_pages(*arrays, *sizes)}


def drafting() -> dict[str, Work]:
    vocabulary = 50
    drafter = PMRTree().new_drafter(RANDOM.integers(vocabulary, size=20_000).tolist(), vocabulary, None)
    return {"Drafting": lambda: [drafter.draft(32, 8, 0, True) for _ in range(200)]}


def functions_in(wheel: str, folder: str) -> list[dict[str, Any]]:
    found = []
    with zipfile.ZipFile(wheel) as archive:
        for name in (module.__name__ for module in MODULES):
            path = archive.extract(f"{name.replace('.', '/')}.abi3.so", folder)
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec
            found.append(dict(vars(importlib.util.module_from_spec(spec))))
    return found


def seconds_with(functions: list[dict[str, Any]], work: Work) -> float:
    for module, own in zip(MODULES, functions, strict=True):
        vars(module).update(own)
    return timeit.timeit(work, number=1)


def main(wheel: str) -> None:
    local = [dict(vars(module)) for module in MODULES]
    with tempfile.TemporaryDirectory() as folder:
        packaged = functions_in(wheel, folder)
    assert packaged[0]["copy"] is not local[0]["copy"]
    for name, work in (transfers() | attention() | drafting()).items():
        ratios = [seconds_with(local, work) / seconds_with(packaged, work) for _ in range(TRIALS)]
        low, median, high = statistics.quantiles(ratios)
        print(f"{name}: {median:.2f} of the local build's speed (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main(sys.argv[1])
