"""One region file: preallocated, appended to, and reclaimed whole."""

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ucm import _native
from ucm.base.arrays import Bytes, Int64s
from ucm.base.cipher import Cipher
from ucm.storage_backends.nvme.wipe import wipe

_NAME = re.compile(r"region-([0-9a-f]{16})-([0-9a-f]{8})(?:-([0-9a-f]{16})-([0-9a-f]{32}))?\.ucm")


class Sealing(NamedTuple):
    """How a region is encrypted. It is in the file's name, where no damage can make a wrong key look right."""

    key_id: str
    seed: str  # random, so that no two regions have one key, even in copies of a folder

    @classmethod
    def new(cls, cipher: Cipher) -> "Sealing":
        return cls(cipher.key_id, secrets.token_hex(16))


class Region:
    """The file's name holds two numbers, so that one rename voids everything that is out of date.

    A new `generation` voids the file's contents. A new `revision` voids only what the index says of them.
    """

    def __init__(
        self,
        folder: Path,
        generation: int,
        revision: int = 0,
        direct: bool = False,
        mode: int = os.O_RDWR,
        sealing: Sealing | None = None,
    ) -> None:
        self.generation = generation
        self.direct = direct
        self.sealing = sealing
        self.cell_key: bytes | None = None  # once it is unlocked
        self.size_bytes = 0
        self.used_bytes = 0
        self.is_reused = False  # then its unused end still has the bytes of an earlier generation
        self.unwanted: list[Int64s] = []  # starts and stops of what `wipe` takes out
        self.folder = folder
        self._revision = revision
        self._renaming = threading.Lock()
        self.path = self._path_at(revision)
        # Opened by its first read or write, and then kept open, up to a quarter of the process's descriptors.
        self.file = _native.new_file(bytes(self.path), mode | (os.O_DIRECT if direct else 0))

    @property
    def generation_prefix(self) -> bytes:
        """Of its index records in all revisions."""
        return self.generation.to_bytes(8, "big")

    @property
    def index_prefix(self) -> bytes:
        return self.generation_prefix + self._revision.to_bytes(4, "big")

    @property
    def key_id(self) -> str | None:
        return self.sealing.key_id if self.sealing else None

    def unlock(self, cipher: Cipher | None) -> None:
        """With the cipher that it was written under, or one that replaces that."""
        if cipher and self.sealing:
            own = cipher.by_key_id[self.sealing.key_id]
            self.cell_key = own.derive(b"ucm region" + self.generation_prefix + bytes.fromhex(self.sealing.seed))

    def next_revision(self) -> None:
        path = self._path_at(self._revision + 1)
        with self._renaming:
            _native.rename_file(self.file, bytes(path))
            self.path = path
            self._revision += 1

    @contextlib.contextmanager
    def opened(self, flags: int) -> Iterator[int]:
        """A descriptor of the caller's own, for all but the cells and headers."""
        with self._renaming:
            descriptor = os.open(self.path, flags, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def allocate(self, size_bytes: int) -> None:
        """Creates or resizes the file. GPUDirect Storage and appends both want their blocks allocated."""
        with self.opened(os.O_RDWR | os.O_CREAT) as descriptor:  # glibc reads where it must imitate fallocate
            os.posix_fallocate(descriptor, 0, size_bytes)
            os.ftruncate(descriptor, size_bytes)
        self.size_bytes = size_bytes

    def trim(self) -> None:
        """Gives the unused end of the file back."""
        if self.used_bytes < self.size_bytes:
            with self.opened(os.O_WRONLY) as descriptor:
                os.ftruncate(descriptor, min(self.used_bytes, os.fstat(descriptor).st_size))
            self.size_bytes = self.used_bytes
        self.is_reused = False

    def write(self, sectors: Bytes, offset: int) -> None:
        _native.write_file(self.file, sectors, offset)

    def wipe(self) -> None:
        spans = list(self.unwanted)
        if self.is_reused:
            spans.append(np.array([[self.used_bytes, self.size_bytes]]))
        with self.opened(os.O_RDWR) as descriptor:
            wipe(descriptor, np.concatenate(spans))
            if self.is_reused and self.used_bytes < self.size_bytes:
                with contextlib.suppress(OSError):  # an append then finds out whether there is room
                    os.posix_fallocate(descriptor, self.used_bytes, self.size_bytes - self.used_bytes)
        self.unwanted, self.is_reused = [], False

    def sync(self) -> None:
        with self.opened(os.O_WRONLY) as descriptor:
            os.fdatasync(descriptor)

    def close(self) -> None:
        """A deleted file's space is free only once its descriptor is closed."""
        _native.close_file(self.file)

    def _path_at(self, revision: int) -> Path:
        parts = "region", f"{self.generation:016x}", f"{revision:08x}", *(self.sealing or ())
        return self.folder / f"{'-'.join(parts)}.ucm"


def generation_of(index_prefix: bytes) -> int:
    return int.from_bytes(index_prefix[:8], "big")


def is_region_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def region_at(path: Path, direct: bool, mode: int = os.O_RDWR) -> Region | None:
    if not (match := _NAME.fullmatch(path.name)):
        return None
    sealing = Sealing(match[3], match[4]) if match[3] else None
    return Region(path.parent, int(match[1], 16), int(match[2], 16), direct, mode, sealing)


def regions_in(folder: Path, direct: bool = False) -> list[Region]:
    """The folder's regions, oldest first."""
    regions = []
    for name in sorted(os.listdir(folder)):
        if region := region_at(folder / name, direct):
            with contextlib.suppress(FileNotFoundError):  # a running store may just have reclaimed it
                region.size_bytes = region.path.stat().st_size
                regions.append(region)
    return regions
