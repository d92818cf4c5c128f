"""One region file: preallocated, appended to, and reclaimed whole."""

import contextlib
import errno
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from ucm import _native
from ucm.base.arrays import Bytes

_NAME = re.compile(r"region-([0-9a-f]{16})-([0-9a-f]{8})\.ucm")


class Region:
    """The file's name holds two numbers, so that one rename voids everything that is out of date.

    A new `generation` voids the file's contents. A new `revision` voids only what the index says of them.
    """

    def __init__(self, folder: Path, generation: int, revision: int = 0, direct: bool = False) -> None:
        self.generation = generation
        self.direct = direct
        self.size_bytes = 0
        self.used_bytes = 0
        self._folder = folder
        self._revision = revision
        self._renaming = threading.Lock()
        self.path = self._path_at(revision)

    @property
    def index_prefix(self) -> bytes:
        return self.generation.to_bytes(8, "big") + self._revision.to_bytes(4, "big")

    def next_revision(self) -> None:
        path = self._path_at(self._revision + 1)
        with self._renaming:
            os.rename(self.path, path)
            self.path = path
            self._revision += 1

    @contextlib.contextmanager
    def opened(self, flags: int) -> Iterator[int]:
        """Files are opened for each use: thousands of regions then need no descriptors, and a deletion shows."""
        with self._renaming:
            descriptor = os.open(self.path, flags, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def allocate(self, size_bytes: int) -> None:
        """Creates or resizes the file. GPUDirect Storage and appends both want their blocks allocated."""
        with self.opened(os.O_WRONLY | os.O_CREAT) as descriptor:
            os.posix_fallocate(descriptor, 0, size_bytes)
            os.ftruncate(descriptor, size_bytes)
        self.size_bytes = size_bytes

    def trim(self) -> None:
        """Gives the unused end of the file back."""
        if self.used_bytes < self.size_bytes:
            with self.opened(os.O_WRONLY) as descriptor:
                os.ftruncate(descriptor, min(self.used_bytes, os.fstat(descriptor).st_size))
            self.size_bytes = self.used_bytes

    def read_into(self, buffer: Bytes, offset: int) -> int:
        """Fills the sector-aligned buffer as far as the file goes, and returns how far that is."""
        return self._transfer(os.O_RDONLY, buffer, offset)

    def write(self, buffer: Bytes, offset: int) -> None:
        if self._transfer(os.O_WRONLY, buffer, offset) < len(buffer):
            raise OSError(errno.EIO, "the drive took only part of a write")

    def sync(self) -> None:
        with self.opened(os.O_WRONLY) as descriptor:
            os.fdatasync(descriptor)

    def _transfer(self, flags: int, buffer: Bytes, offset: int) -> int:
        while True:
            path = self.path
            try:
                return _native.transfer_file(bytes(path), flags | os.O_DIRECT * self.direct, buffer, offset)
            except FileNotFoundError:
                with self._renaming:
                    if path == self.path:
                        raise

    def _path_at(self, revision: int) -> Path:
        return self._folder / f"region-{self.generation:016x}-{revision:08x}.ucm"


def generation_of(index_prefix: bytes) -> int:
    return int.from_bytes(index_prefix[:8], "big")


def is_region_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def region_at(path: Path, direct: bool) -> Region | None:
    match = _NAME.fullmatch(path.name)
    return match and Region(path.parent, int(match[1], 16), int(match[2], 16), direct)


def regions_in(folder: Path, direct: bool = False) -> list[Region]:
    """The folder's regions, oldest first."""
    regions = []
    for name in sorted(os.listdir(folder)):
        if region := region_at(folder / name, direct):
            with contextlib.suppress(FileNotFoundError):  # a running store may just have reclaimed it
                region.size_bytes = region.path.stat().st_size
                regions.append(region)
    return regions
