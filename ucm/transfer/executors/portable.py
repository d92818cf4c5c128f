"""Any accelerator that torch drives, through torch alone: rows are gathered or scattered by index."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ucm import _native
from ucm.base.arrays import Grid, Int64s, round_up
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB, SECTOR_BYTES, format_size
from ucm.storage_backends.memory import Mapping
from ucm.transfer.executors import dma
from ucm.transfer.table import CopyTable, Event, Runs, Work, one_run

_UPLOADS_IN_FLIGHT = 4  # each holds a step's bytes in torch's pinned memory
_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.uint8}  # not every backend indexes 64-bit numbers


def torch_device(name: str) -> torch.device:
    return torch.device(name)


def is_cuda(name: str) -> bool:
    """torch calls ROCm's devices cuda too."""
    return name.startswith("cuda") and not torch.version.hip


class DeviceMemory:
    """Bytes on a device, from the start of a sector."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self.tensor = torch.empty(size_bytes + SECTOR_BYTES, dtype=torch.uint8, device=device)
        self.address = round_up(self.tensor.data_ptr(), SECTOR_BYTES)
        self.size_bytes = size_bytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size_bytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}


class PortableDevice:
    step_bytes = 16 * MIB

    def __init__(self, name: str, why: str) -> None:
        self.name = name
        self.why_portable = why
        self.device = torch_device(name)
        self.api: Any = torch.get_device_module(self.device)
        self._allocations = weakref.WeakValueDictionary[int, DeviceMemory]()

    def describe(self) -> str:
        return f"copies by torch alone, because {self.why_portable}"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self.api.device(self.device), dma.beside_captures() if is_cuda(self.name) else contextlib.nullcontext():
            yield

    def rehearse(self, run_bytes: int) -> None:
        pass

    def new_stream(self) -> "PortableStream":
        return PortableStream(self)

    def fence(self) -> Any:
        return self.api.current_stream(self.device).record_event(self.new_event())

    def new_event(self) -> Any:
        """A wait for any other kind of CUDA event spins."""
        return self.api.Event(blocking=True) if self.name.startswith("cuda") else self.api.Event()

    def order(self, stream: Any, event: Event) -> None:
        (stream or self.api.current_stream(self.device)).wait_event(event)

    def pin(self, mapping: Mapping) -> None:
        """Bytes pass through torch's own pinned memory."""

    def allocate(self, size_bytes: int) -> DeviceMemory:
        try:
            memory = DeviceMemory(size_bytes, self.device)
        except RuntimeError as error:
            raise InvalidArgumentError(f"{self.name} has no room for {format_size(size_bytes)}") from error
        self._allocations[memory.address] = memory
        return memory

    def storage_at(self, address: int, tensors: Sequence[torch.Tensor]) -> torch.UntypedStorage | None:
        """None for host memory."""
        allocated = (each.tensor for reference in self._allocations.valuerefs() if (each := reference()))
        for tensor in (*tensors, *allocated):
            storage = tensor.untyped_storage()
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return storage
        return None

    def close(self, timeout_s: float) -> bool:
        return True


class PortableStream:
    def __init__(self, device: PortableDevice) -> None:
        self._device = device
        # High priority, so that a copy's few blocks are scheduled between the model's kernels.
        self._stream = device.api.Stream(device.device, priority=-1)
        self._uploads: deque[Event] = deque()

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)

    def copy(self, table: CopyTable) -> None:
        self.run(lambda copy: copy(table))

    def run(self, work: Work) -> None:
        # The work's tensors are allocated on this stream, so torch reuses them only behind it.
        with self._device.api.stream(self._stream), torch.inference_mode():
            work(self._copy)

    def record(self) -> Event:
        event: Event = self._stream.record_event(self._device.new_event())
        return event

    def upload(self, numbers: Int64s) -> torch.Tensor:
        """From pageable memory, the call would wait for the stream."""
        return torch.from_numpy(numbers).pin_memory().to(self._device.device, non_blocking=True)

    def _copy(self, table: CopyTable) -> None:
        page_bytes = len(table.runs.offsets) * table.runs.run_bytes
        shape = len(table.pages.by_layer), len(table.pages.by_block), page_bytes
        if not all(shape):
            return
        is_in_host = self._is_in_host(table)
        if table.to_pages and is_in_host:
            self._scatter(self._from_host(table.packed, shape), table.pages, table.runs, table.tensors)
        elif table.to_pages:
            data = self._gather(table.packed, one_run(page_bytes), table.tensors)
            self._scatter(data, table.pages, table.runs, table.tensors)
        elif is_in_host:
            self._to_host(self._gather(table.pages, table.runs, table.tensors), table.packed)
        else:
            data = self._gather(table.pages, table.runs, table.tensors)
            self._scatter(data, table.packed, one_run(page_bytes), table.tensors)

    def _is_in_host(self, table: CopyTable) -> bool:
        first = int(table.packed.by_layer[0] + table.packed.by_block[0])
        return self._device.storage_at(first, table.tensors) is None

    def _from_host(self, packed: Grid, shape: tuple[int, int, int]) -> torch.Tensor:
        if len(self._uploads) == _UPLOADS_IN_FLIGHT:
            self._uploads.popleft().synchronize()
        pinned = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        _native.copy(CopyTable(_grid_of(pinned), packed, one_run(shape[2]), to_pages=True))
        data = pinned.to(self._device.device, non_blocking=True)
        self._uploads.append(self.record())
        return data

    def _to_host(self, data: torch.Tensor, packed: Grid) -> None:
        pinned = torch.empty(data.shape, dtype=torch.uint8, pin_memory=True)
        pinned.copy_(data, non_blocking=True)
        self.record().synchronize()
        _native.copy(CopyTable(_grid_of(pinned), packed, one_run(data.shape[2]), to_pages=False))

    def _gather(self, grid: Grid, runs: Runs, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """[layers, blocks, bytes]"""
        layers = [rows.index_select(0, index).view(torch.uint8) for rows, index in self._rows(grid, runs, tensors)]
        return torch.stack([layer.view(len(grid.by_block), -1) for layer in layers])

    def _scatter(self, data: torch.Tensor, grid: Grid, runs: Runs, tensors: Sequence[torch.Tensor]) -> None:
        for layer, (rows, index) in zip(data, self._rows(grid, runs, tensors), strict=True):
            rows.index_copy_(0, index, layer.view(-1).view(rows.dtype).view(len(index), -1))

    def _rows(
        self, grid: Grid, runs: Runs, tensors: Sequence[torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For each layer: its memory as the longest rows that all runs are made of, and which of them the runs are."""
        starts = (grid.by_block[:, None] + runs.offsets).ravel()
        lowest = int(starts.min())
        row_bytes = int(np.gcd.reduce(starts - lowest, initial=runs.run_bytes))
        numbers = (((starts - lowest) // row_bytes)[:, None] + np.arange(runs.run_bytes // row_bytes)).ravel()
        index, size_bytes = self.upload(numbers), (int(numbers.max()) + 1) * row_bytes
        for address in (grid.by_layer + lowest).tolist():
            storage = self._device.storage_at(address, tensors)
            assert storage is not None, "a table must name the tensors of its addresses"
            offset = address - storage.data_ptr()
            word = next(dtype for size, dtype in _WORDS.items() if offset % size == row_bytes % size == 0)
            memory = torch.empty(0, dtype=torch.uint8, device=self._device.device).set_(storage)
            yield memory[offset : offset + size_bytes].view(word).view(size_bytes // row_bytes, -1), index


def _grid_of(tensor: torch.Tensor) -> Grid:
    layers, blocks, page_bytes = tensor.shape
    return Grid(tensor.data_ptr() + np.arange(layers) * (blocks * page_bytes), np.arange(blocks) * page_bytes)
