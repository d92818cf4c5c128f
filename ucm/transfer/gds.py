"""GPUDirect Storage through kvikio: from the drive into GPU memory, past the host."""

import contextlib
import os
from pathlib import Path

from ucm.base.arrays import Grid, round_up
from ucm.storage_backends.nvme.read import BUFFER_BYTES, Check
from ucm.storage_backends.nvme.region import Region
from ucm.transfer.device import Gpu

_KERNEL_MODULE = Path("/proc/driver/nvidia-fs")


class GdsError(Exception):
    """kvikio failed. It cannot tell a bad file from a bad driver, so this says nothing about the blocks."""


def why_no_kvikio() -> str | None:
    try:
        import kvikio  # noqa: F401
    except Exception as error:  # a missing native library does not raise ImportError
        return f"kvikio cannot be imported ({error}): install UCM with its cuda12 or cuda13 extra"
    return None


def why_no_gds() -> str | None:
    """None if reads through kvikio would be true DMA. Its fallback is slower than the pinned-host route."""
    # This comes first: without a driver, loading cuFile can hang.
    if not _KERNEL_MODULE.exists():
        return "the nvidia-fs kernel module is not loaded"
    if reason := why_no_kvikio():
        return reason
    import kvikio.defaults

    if kvikio.defaults.is_compat_mode_preferred():
        return "kvikio is in compatibility mode (no libcufile, WSL, no /run/udev, or KVIKIO_COMPAT_MODE)"
    return None


class GdsReadBuffer:
    """Cells land in one registered buffer and are verified there, so a bad one never reaches a page.

    kvikio knows nothing of streams. Whoever copies out of the buffer must synchronize before the next read.
    """

    def __init__(self, gpu: Gpu) -> None:
        import kvikio

        self._kvikio = kvikio
        self._gpu = gpu
        self._allocate(BUFFER_BYTES)

    def read(self, region: Region, offset: int, length: int) -> range:
        if length > self._size_bytes:
            self.close()
            self._allocate(round_up(length, BUFFER_BYTES))
        # By descriptor, since the region may be renamed. kvikio raises on a read past the end of a file.
        with region.opened(os.O_RDONLY) as descriptor:
            length = max(0, min(length, os.fstat(descriptor).st_size - offset))
            try:
                with self._kvikio.CuFile(f"/proc/self/fd/{descriptor}", "r") as file:
                    # raw_read runs on this thread; pread would queue behind kvikio's single one.
                    read_bytes = file.raw_read(self._memory.array, length, offset) if length else 0
            except RuntimeError as error:
                raise GdsError(str(error)) from error
        return range(self._memory.address, self._memory.address + read_bytes)

    def check(self, cells: Grid, check: Check) -> None:
        self._gpu.check_cells(cells, check)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._kvikio.memory_deregister(self._memory.array)

    def _allocate(self, size_bytes: int) -> None:
        self._memory, self._size_bytes = self._gpu.allocate(size_bytes), size_bytes
        with contextlib.suppress(RuntimeError):  # cuFile then goes through a GPU buffer of its own
            self._kvikio.memory_register(self._memory.array)
