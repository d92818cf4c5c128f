"""Host memory as plain mappings: exact in size, aligned for direct I/O, and in huge pages where possible."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ucm.arrays import Bytes, round_up
from ucm.sizes import MIB

HUGE_PAGE_BYTES = 2 * MIB

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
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


class SharedMapping(Mapping):
    """Memory that other processes map through `descriptor`. It has no name, so it ends with the last of them."""

    def __init__(self, size_bytes: int, descriptor: int | None = None) -> None:
        """Takes over the descriptor of another process's mapping, or makes new memory."""
        is_new, mapped_bytes = descriptor is None, round_up(size_bytes, HUGE_PAGE_BYTES)
        self.descriptor = (
            os.memfd_create("ucm-arena", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC) if descriptor is None else descriptor
        )
        weakref.finalize(self, os.close, self.descriptor)
        if is_new:
            os.ftruncate(self.descriptor, mapped_bytes)
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        # Huge pages need an aligned address, which only MAP_FIXED can ask for: over a private mapping that owns it.
        super().__init__(mapped_bytes)
        self.size_bytes, self.array = size_bytes, self.array[:size_bytes]
        place = ctypes.c_void_p(self.address), ctypes.c_size_t(mapped_bytes)
        flags = mmap.MAP_SHARED | _MAP_FIXED | (0 if is_new else mmap.MAP_POPULATE)
        if (
            _libc().mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, self.descriptor, ctypes.c_long(0))
            != self.address
        ):
            raise OSError(ctypes.get_errno(), "cannot map the shared arena")

    def populate(self) -> None:
        # Shared memory gets huge pages only by this call, from Linux 6.1 on, and only where a page is in use.
        self.array[::HUGE_PAGE_BYTES] = 0
        length = ctypes.c_size_t(round_up(self.size_bytes, HUGE_PAGE_BYTES))
        _libc().madvise(ctypes.c_void_p(self.address), length, _MADV_COLLAPSE)
        super().populate()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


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
