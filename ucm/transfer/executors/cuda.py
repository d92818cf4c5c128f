"""A CUDA device, whose copies reach registered host memory: large pieces by batched DMA, small ones by a kernel."""

import contextlib
import functools
import itertools
import logging
import threading
import weakref
from typing import Any

from ucm.base.arrays import round_up
from ucm.base.sizes import KIB, MIB, format_size
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import Cells
from ucm.transfer.executors import dma, kernels
from ucm.transfer.executors.portable import PortableDevice, PortableStream
from ucm.transfer.table import CopyTable

_log = logging.getLogger(__name__)

LEAST_DMA_PIECE_BYTES = 28 * KIB  # vLLM found batched DMA slower than a kernel below this, on an H100

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_ALREADY_REGISTERED = 712  # a cudaError
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY = 91  # a cudaDeviceAttr


class CudaDevice(PortableDevice):
    step_bytes = 64 * MIB

    def __init__(self, name: str, uses_dma: bool = True) -> None:
        import cupy

        super().__init__(name, "")
        self._runtime = cupy.cuda.runtime
        self._lock = threading.Lock()
        self._unregister = weakref.WeakKeyDictionary[Mapping, weakref.finalize]()  # type: ignore[type-arg]
        self._registered: dict[int, int] = {}  # by the start of each mapping: how far it is done
        self._why_unregistered = ""
        self.batched_copy = dma.find_batched_copy() if uses_dma else None
        if not self._runtime.deviceGetAttribute(_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY, int(name.split(":")[1])):
            raise RuntimeError("its kernels cannot address registered host memory")

    def describe(self) -> str:
        if self._why_unregistered:
            return f"copies from the host tier by torch alone, because {self._why_unregistered}"
        if not self.batched_copy:
            return "copies by a kernel, because the driver has no batched DMA that works (it came with CUDA 12.8)"
        return "copies by batched DMA, and small pieces by a kernel"

    def new_stream(self) -> "CudaStream":
        return CudaStream(self)

    def pin(self, mapping: Mapping) -> None:
        """A piece at a time, since each call may hold up the engine's own. torch would round the size up."""
        start, end = mapping.address, mapping.address + mapping.size_bytes
        pieces: list[int] = []
        with self._lock:
            if mapping in self._unregister:
                return
            # It runs before the memory is unmapped.
            self._unregister[mapping] = weakref.finalize(
                mapping, _unregister, self._runtime, pieces, self._registered, start
            )
        seams = range(round_up(start + 1, dma.SEAM_BYTES), end, dma.SEAM_BYTES)
        try:
            with self.in_use():
                for first, stop in itertools.pairwise([start, *seams, end]):
                    if self._register(first, stop - first):
                        pieces.append(first)
                    self._registered[start] = stop
        except RuntimeError as error:
            self._why_unregistered = f"CUDA cannot pin {format_size(mapping.size_bytes)} of host memory: {error}"
            _log.warning("%s %s", self.name, self.describe())

    def rehearse(self, run_bytes: int) -> None:
        """Triton takes up to a second for each shape, which would make the first load look slow."""
        with self.in_use():
            stream = self.new_stream()
            stream.run(lambda _: kernels.compile_copies(run_bytes, stream.upload))

    def has_registered(self, lowest: int, highest: int) -> bool:
        return any(start <= lowest and highest <= end for start, end in list(self._registered.items()))

    def check_cells(self, cells: Cells) -> None:
        self._checking_stream.run(lambda _: kernels.check_cells(cells, self.device))

    def close(self, timeout_s: float) -> bool:
        with self._lock:
            while self._unregister:
                self._unregister.popitem()[1]()
        return True

    @functools.cached_property
    def _checking_stream(self) -> "CudaStream":
        return self.new_stream()

    def _register(self, address: int, size_bytes: int) -> bool:
        """False if another GPU has done it, for all of them."""
        try:
            self._runtime.hostRegister(address, size_bytes, _REGISTER_PORTABLE_AND_MAPPED)
        except self._runtime.CUDARuntimeError as error:
            if error.status != _ALREADY_REGISTERED:
                raise
            return False
        return True


class CudaStream(PortableStream):
    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._cuda = device

    def _copy(self, table: CopyTable) -> None:
        packed, runs = table.packed, table.runs
        if not len(packed.by_block):
            return
        lowest = int(packed.by_layer.min() + packed.by_block.min())
        highest = int(packed.by_layer.max() + packed.by_block.max()) + len(runs.offsets) * runs.run_bytes
        if self._cuda.has_registered(lowest, highest):
            self._cross_the_link(table)
        elif self._is_in_host(table):  # its registration is still under way, or has failed
            super()._copy(table)
        else:
            kernels.copy(table, self.upload)

    def _cross_the_link(self, table: CopyTable) -> None:
        # Only a page's single run can merge with its neighbours'.
        if self._cuda.batched_copy and (len(table.runs.offsets) == 1 or table.runs.run_bytes >= LEAST_DMA_PIECE_BYTES):
            pieces = dma.pieces_of(table)
            if pieces[2].mean() >= LEAST_DMA_PIECE_BYTES:
                self._cuda.batched_copy(pieces, table.to_pages, self._stream.cuda_stream)
                return
        kernels.copy(table, self.upload)


def _unregister(runtime: Any, addresses: list[int], registered: dict[int, int], start: int) -> None:
    registered.pop(start, None)
    for address in addresses:
        with contextlib.suppress(runtime.CUDARuntimeError), dma.beside_captures():  # at exit the driver may be gone
            runtime.hostUnregister(address)
