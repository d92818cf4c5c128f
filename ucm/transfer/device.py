"""The little that transfers need of a device. On a CPU, a stream is just the calling thread."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from ucm import _native
from ucm.base.arrays import Grid
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.read import Check
from ucm.transfer.table import CopyTable

Work: TypeAlias = Callable[[Callable[[CopyTable], None]], None]


class Stream(Protocol):
    """Runs its work in order, at some time before `synchronize` returns."""

    def wait(self, fence: Any) -> None: ...

    def copy(self, table: CopyTable) -> None: ...

    def run(self, work: Work) -> None:
        """`work` mixes torch's operations with copies, made by the function that it is given. They keep their order."""

    def synchronize(self) -> None: ...


class Device(Protocol):
    name: str

    def fence(self) -> Any:
        """Marks the work that the calling thread, the engine's, has queued so far."""

    def stream(self) -> Stream:
        """The calling worker thread's own stream."""

    def pin(self, mapping: Mapping) -> None:
        """Lets streams reach this host memory, for as long as the caller keeps it."""


class GpuMemory(NamedTuple):
    address: int  # sector-aligned
    array: Any  # owns the bytes, and shows them through __cuda_array_interface__


class Gpu(Device, Protocol):
    def allocate(self, size_bytes: int) -> GpuMemory: ...

    def check_cells(self, cells: Grid, check: Check) -> None:
        """Verifies cells in GPU memory, on the calling thread's stream, and waits for the answer."""

    def close(self) -> None: ...


class Cpu:
    name = "cpu"

    def fence(self) -> None:
        """The engine's writes are done when its calls return."""

    def stream(self) -> "Cpu":
        return self

    def pin(self, mapping: Mapping) -> None:
        """Threads reach all host memory."""

    def wait(self, fence: None) -> None:
        """See `fence`."""

    def copy(self, table: CopyTable) -> None:
        _native.copy(table)

    def run(self, work: Work) -> None:
        work(self.copy)

    def synchronize(self) -> None:
        """Each copy is done when it returns."""


CPU = Cpu()
