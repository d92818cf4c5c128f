"""Host memory as plain mappings: exact in size, aligned for direct I/O, and in huge pages where possible."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import resource
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ucm.base.arrays import Bytes, Int64s, round_up
from ucm.base.sizes import MIB

HUGE_PAGE_BYTES = 2 * MIB

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_COLLAPSE = 25
_POPULATE_BYTES = 64 * MIB  # for one thread at a time

# Where each version of cgroups is mounted, and its file with the memory limit.
_CGROUP_LIMITS = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}


class Mapping:
    """Zeroed memory, unmapped when the last reference to it or to a view of `array` goes."""

    def __init__(self, size_bytes: int, flags: int = 0) -> None:
        mapped = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | flags)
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
        _touch_pages(self.array)

    def move(self, sources: Int64s, targets: Int64s, sizes: Int64s) -> None:
        """Between offsets, one move after another. Each may overlap itself."""
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(self.address + target, self.address + source, size)


class SharedMapping(Mapping):
    """Memory that other processes map through `descriptor`. It has no name, so it ends with the last of them.

    Its maker maps as much as the machine has, of which only `size_bytes` is ever touched. So it can grow in place.
    """

    def __init__(self, size_bytes: int, descriptor: int | None = None, resizes: int = 0) -> None:
        """Takes over the descriptor of another process's mapping, or makes new memory."""
        is_new = descriptor is None
        self.max_bytes = round_up(max(size_bytes, _reservable_bytes() if is_new else 0), HUGE_PAGE_BYTES)
        self.descriptor = (
            os.memfd_create("ucm-arena", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC) if descriptor is None else descriptor
        )
        weakref.finalize(self, os.close, self.descriptor)
        if is_new:
            os.ftruncate(self.descriptor, self.max_bytes)
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        # Huge pages need an aligned address, which only MAP_FIXED can ask for: over a private mapping that owns it.
        super().__init__(self.max_bytes, _MAP_NORESERVE)
        self._whole = self.array
        self._set_size(size_bytes, resizes)
        place = ctypes.c_void_p(self.address), ctypes.c_size_t(self.max_bytes)
        flags = mmap.MAP_SHARED | _MAP_FIXED | (0 if is_new else mmap.MAP_POPULATE)
        if (
            _libc().mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, self.descriptor, ctypes.c_long(0))
            != self.address
        ):
            raise OSError(ctypes.get_errno(), "cannot map the shared arena")

    def populate(self) -> None:
        self._take(0, self.size_bytes)

    def resize(self, size_bytes: int) -> None:
        """For its maker. Nobody may be using what is cut off, and others must map it anew before they go on."""
        old_end, new_end = (round_up(size, HUGE_PAGE_BYTES) for size in (self.size_bytes, size_bytes))
        if new_end > old_end:
            self._take(old_end, new_end)
        self._set_size(size_bytes, self.version[1] + 1)
        if new_end < old_end:
            self._advise(new_end, old_end, mmap.MADV_REMOVE)

    def _set_size(self, size_bytes: int, resizes: int) -> None:
        self.size_bytes, self.array = size_bytes, self._whole[:size_bytes]
        self.version = size_bytes, resizes  # one value, so that a thread reads the two together

    def _take(self, start: int, end: int) -> None:
        # Shared memory gets huge pages only by this call, from Linux 6.1 on, and only where a page is in use.
        self._whole[start:end:HUGE_PAGE_BYTES] = 0
        self._advise(start, round_up(end, HUGE_PAGE_BYTES), _MADV_COLLAPSE)
        _touch_pages(self._whole[start:end])

    def _advise(self, start: int, end: int, advice: int) -> None:
        _libc().madvise(ctypes.c_void_p(self.address + start), ctypes.c_size_t(end - start), advice)


def _touch_pages(memory: Bytes) -> None:
    parts = np.array_split(memory[:: mmap.PAGESIZE], 1 + len(memory) // _POPULATE_BYTES)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda part: part.fill(0), parts))


def _reservable_bytes() -> int:
    """All the machine's memory, or nothing where mere addresses are rationed."""
    is_strict = _text_or_nothing(Path("/proc/sys/vm/overcommit_memory")).strip() == "2"
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE))
    is_limited = any(limit != resource.RLIM_INFINITY for limit in limits)
    return 0 if is_strict or is_limited else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


def available_bytes(root: Path = Path("/")) -> int:
    """How much more memory this process can take, by the machine's free memory and its cgroups' limits."""
    machine = _kib_field(root / "proc/meminfo", "MemAvailable")
    own = sum(_kib_field(root / "proc/self/status", name) or 0 for name in ("RssAnon", "RssShmem"))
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
