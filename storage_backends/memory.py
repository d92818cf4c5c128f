"""Host memory as plain mappings: exact in size, aligned for direct I/O, and in huge pages where possible."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ucm.arrays import Bytes, round_up
from ucm.sizes import MIB

HUGE_PAGE_BYTES = 2 * MIB

_POPULATE_BYTES = 64 * MIB  # for one thread at a time

# Where each version of cgroups is mounted, and its file with the memory limit.
_CGROUP_LIMITS = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}


class Mapping:
    """Zeroed memory, unmapped when the last reference to it or to a view of `array` goes."""

    def __init__(self, size_bytes: int) -> None:
        mapped = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        whole = np.frombuffer(mapped, np.uint8)
        self.address: int = round_up(whole.ctypes.data, HUGE_PAGE_BYTES)
        self.size_bytes = size_bytes
        start = self.address - whole.ctypes.data
        self.array: Bytes = whole[start : start + size_bytes]
        # Huge pages let one direct read be one DMA segment, and spare scattered copies their TLB misses.
        with contextlib.suppress(OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE, start, size_bytes)

    def populate(self) -> None:
        """Takes the memory now, so that neither a shortage nor page faults fall on a request."""
        parts = np.array_split(self.array[:: mmap.PAGESIZE], 1 + self.size_bytes // _POPULATE_BYTES)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda part: part.fill(0), parts))


def available_bytes(root: Path = Path("/")) -> int:
    """How much more memory this process can take, by the machine's free memory and its cgroups' limits."""
    machine = _kib_field(root / "proc/meminfo", "MemAvailable")
    own = _kib_field(root / "proc/self/status", "RssAnon") or 0
    return min([machine or 1 << 62, *(max(0, limit - own) for limit in _cgroup_limits(root))])


def _kib_field(path: Path, name: str) -> int | None:
    fields = (line.split() for line in _text_or_nothing(path).splitlines())
    return next((int(field[1]) * 1024 for field in fields if field[:1] == [f"{name}:"]), None)


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in _text_or_nothing(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_LIMITS:
            mount, file_name = _CGROUP_LIMITS[controller]
            own = Path(group.lstrip("/"))
            limits = (_text_or_nothing(root / mount / level / file_name) for level in (own, *own.parents))
            yield from (int(limit) for limit in limits if limit.strip().isdecimal())


def _text_or_nothing(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
