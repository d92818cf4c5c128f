"""The calls of the CUDA driver that neither torch nor cupy offers, above all its batched copy."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import numpy as np

from ucm import _native
from ucm.base.arrays import Int64s
from ucm.base.sizes import GIB
from ucm.transfer.table import CopyTable

SEAM_BYTES = GIB  # host memory is registered in pieces that meet at multiples of this, and no copy may cross one

# CUmemcpySrcAccessOrder. A load's source is complete before its copy is queued, and a save's is not.
_IN_STREAM_ORDER, _IN_ANY_ORDER = 1, 3
_PREFER_OVERLAP_WITH_COMPUTE = 1
_RELAXED_CAPTURE_MODE = 2

BatchedCopy = Callable[[Int64s, bool, int], None]


def pieces_of(table: CopyTable) -> Int64s:
    """[3, pieces]: destinations, sources and sizes."""
    capacity = len(table.pages.by_layer) * len(table.pages.by_block) * len(table.runs.offsets) + 8
    while True:
        columns = np.empty((3, capacity), np.int64)
        if (count := _native.list_pieces(table, SEAM_BYTES, columns)) <= capacity:
            return columns[:, :count]
        capacity *= 2  # seams have cut many


@functools.cache
def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """By default, a thread that registers memory or waits for an event spoils the graph that another is capturing."""
    exchange, mode = load_driver().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def find_batched_copy() -> BatchedCopy | None:
    """None before CUDA 12.8. In 13.0, the call lost the argument that names the piece which failed."""
    driver = load_driver()
    is_new = hasattr(driver, "cuMemcpyBatchAsync_v2")
    if not is_new and not hasattr(driver, "cuMemcpyBatchAsync"):
        return None
    call = driver.cuMemcpyBatchAsync_v2 if is_new else driver.cuMemcpyBatchAsync

    def copy(pieces: Int64s, to_device: bool, stream: int) -> None:
        order = _IN_ANY_ORDER if to_device else _IN_STREAM_ORDER
        attributes = (ctypes.c_int * 6)(order, 0, 0, 0, 0, _PREFER_OVERLAP_WITH_COMPUTE)  # with no location hints
        first_piece, failed_piece = ctypes.c_size_t(0), ctypes.c_size_t()
        columns = [ctypes.c_void_p(column.ctypes.data) for column in pieces]
        arguments = [
            *columns,
            ctypes.c_size_t(pieces.shape[1]),
            attributes,
            ctypes.byref(first_piece),
            ctypes.c_size_t(1),
        ]
        if not is_new:
            arguments.append(ctypes.byref(failed_piece))
        if status := call(*arguments, ctypes.c_void_p(stream)):
            raise RuntimeError(f"cuMemcpyBatchAsync failed with CUDA error {status}")

    return copy
