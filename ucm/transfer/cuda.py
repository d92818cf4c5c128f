"""A CUDA device: torch's streams and events, cupy's memory, and the kernels."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ucm.base.arrays import Grid, round_up
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import GIB, format_size
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import SECTOR_BYTES
from ucm.storage_backends.nvme.read import Check
from ucm.transfer.device import GpuMemory, Work
from ucm.transfer.table import CopyTable

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_REGISTER_PIECE_BYTES = 64 * GIB  # one call is known to fail at 512 GiB; kernels may cross the seams
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY = 91  # a cudaDeviceAttr


def why_no_cuda() -> str | None:
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no CUDA device"
    try:
        import cupy  # noqa: F401
        import triton  # noqa: F401
    except ImportError as error:
        return f"{error.name} is missing: install UCM with its cuda12 or cuda13 extra"
    return None


def current_device_name() -> str:
    if reason := why_no_cuda():
        raise InvalidArgumentError(f"gpu_size is set, but {reason}")
    return f"cuda:{torch.cuda.current_device()}"


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        # High priority, so that a copy's few blocks are scheduled between the model's kernels.
        self.torch_stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]

    def wait(self, fence: torch.cuda.Event) -> None:
        self.torch_stream.wait_event(fence)

    def copy(self, table: CopyTable) -> None:
        from ucm.transfer import kernels

        # The table's tensors are allocated on this stream, so torch reuses them only behind the kernel.
        with torch.cuda.stream(self.torch_stream):
            kernels.copy(table, self.torch_stream.device)

    def run(self, work: Work) -> None:
        with torch.cuda.stream(self.torch_stream):  # as above, for the work's own tensors
            work(self.copy)

    def synchronize(self) -> None:
        self._finished.record(self.torch_stream)  # a blocking event sleeps where a stream would spin
        self._finished.synchronize()


class CudaDevice:
    def __init__(self, name: str) -> None:
        if reason := why_no_cuda():
            raise InvalidArgumentError(f"cannot use {name}: {reason}")
        import cupy

        self.name = name
        self._cupy = cupy
        self._device = torch.device(name)
        self._per_thread = threading.local()
        self._lock = threading.Lock()
        self._pinned = weakref.WeakKeyDictionary[Mapping, Callable[[], object]]()  # to the call that unpins it
        if not cupy.cuda.runtime.deviceGetAttribute(_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY, self._device.index):
            raise InvalidArgumentError(f"cannot use {name}: its kernels cannot address registered host memory")

    def fence(self) -> torch.cuda.Event:
        event: torch.cuda.Event = torch.cuda.current_stream(self._device).record_event()
        return event

    def stream(self) -> CudaStream:
        stream: CudaStream | None = getattr(self._per_thread, "stream", None)
        if stream is None:
            stream = self._per_thread.stream = CudaStream(self._device)
        torch.cuda.set_device(self._device)  # Triton and cuFile use the thread's current device
        return stream

    def pin(self, mapping: Mapping) -> None:
        # torch's pinned allocator would round the size up to a power of two.
        runtime = self._cupy.cuda.runtime
        with self._lock, self._cupy.cuda.Device(self._device.index):
            if mapping in self._pinned:
                return
            pieces: list[int] = []
            unpin = weakref.finalize(mapping, _unregister, runtime, pieces)  # it runs before the memory is unmapped
            for start in range(0, mapping.size_bytes, _REGISTER_PIECE_BYTES):
                length = min(_REGISTER_PIECE_BYTES, mapping.size_bytes - start)
                try:
                    runtime.hostRegister(mapping.address + start, length, _REGISTER_PORTABLE_AND_MAPPED)
                    pieces.append(mapping.address + start)
                except runtime.CUDARuntimeError as error:
                    if "AlreadyRegistered" not in str(error):  # by another GPU, and portable
                        unpin()
                        size = format_size(mapping.size_bytes)
                        raise InvalidArgumentError(f"CUDA cannot pin {size} of host memory: {error}") from error
            self._pinned[mapping] = unpin

    def allocate(self, size_bytes: int) -> GpuMemory:
        cuda = self._cupy.cuda
        with cuda.Device(self._device.index):
            try:
                memory = cuda.Memory(size_bytes + SECTOR_BYTES)  # not cupy's pool, which would keep it
            except (cuda.runtime.CUDARuntimeError, MemoryError) as error:
                raise InvalidArgumentError(f"{self.name} has no room for {format_size(size_bytes)}") from error
            address = round_up(memory.ptr, SECTOR_BYTES)
            pointer = cuda.MemoryPointer(memory, address - memory.ptr)
            return GpuMemory(address, self._cupy.ndarray((size_bytes,), "uint8", pointer))

    def check_cells(self, cells: Grid, check: Check) -> None:
        from ucm.transfer import kernels

        with torch.cuda.stream(self.stream().torch_stream):
            kernels.check_cells(cells, check, self._device)

    def close(self) -> None:
        with self._lock:
            while self._pinned:
                self._pinned.popitem()[1]()


def _unregister(runtime: Any, addresses: list[int]) -> None:
    for address in addresses:
        with contextlib.suppress(runtime.CUDARuntimeError):  # at exit the driver may be gone already
            runtime.hostUnregister(address)
