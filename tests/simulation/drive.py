"""Stands between the store and real files: it spoils I/O, and knows what a power loss would leave."""

import contextlib
import errno
import os
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support import seams
from ucm.storage_backends.nvme.folder import IDENTITY_NAME, INDEX_NAME, Folder
from ucm.storage_backends.nvme.region import Region, is_region_name

SILENT_FAULTS = ("torn write", "lost write", "misplaced write")
WRITE_FAULTS = (*SILENT_FAULTS, "write error")
IO_FAULTS = (*WRITE_FAULTS, "read error", "sync error")

_ATOM_BYTES = 512  # a write tears at these
_SECTOR_BYTES = 4096
_STALL_S = {"stalled reader": 0.03, "expired lease": 0.3}  # the daemon looks at its leases ten times a second


@dataclass
class _File:
    durable: bytearray = field(default_factory=bytearray)
    unsynced: list = field(default_factory=list)  # of (offset, data)


class Image(NamedTuple):
    """A folder as a crash left it."""

    regions: dict  # of _File, by name
    others: dict  # of bytes


class Drive:
    """A fault in `armed` strikes the next call of its kind."""

    def __init__(self, patch, seed, model):
        self.armed = set()
        self.struck = Counter()
        self.is_full = False
        self.image = None
        self._random = random.Random(seed)
        self._model = model
        self._lock = threading.RLock()
        self._crash = None  # its kind, and how many calls are left before it
        self._folder = None
        self._files = {}  # by inode
        self._listings = []  # each state of the directory since its last sync
        self._old_indexes = [b""]
        allocate = Region.allocate

        def allocate_unless_full(region, size_bytes):
            if self.is_full:
                self.struck["full disk"] += 1
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            allocate(region, size_bytes)

        seams.replace_io(patch, self._read_cells, self._write)
        seams.before_copies(patch, lambda to_pages: to_pages and self._stall())
        patch.setattr(Region, "allocate", allocate_unless_full)
        patch.setattr(Region, "sync", lambda region: self._sync(region))
        patch.setattr(Folder, "sync", lambda _: self._sync_folder())

    def mount(self, folder):
        """Lays the last crash's image out in a new folder."""
        folder.mkdir()
        image, self.image, self._crash, self._folder, self._files = self.image, None, None, folder, {}
        for name, file in image.regions.items() if image else []:
            (folder / name).write_bytes(_applied(file.durable, file.unsynced))
            self._files[(folder / name).stat().st_ino] = file
        for name, content in image.others.items() if image else []:
            (folder / name).write_bytes(content)
        self._listings = [self._listing()]

    def crash_after(self, kind, calls):
        """`kind` is "power loss" or "kill". The store runs on, but only `image` survives."""
        with self._lock:
            self._crash = self._crash or [kind, calls]

    def crash_now(self, kind):
        with self._lock:
            if self.image:
                return
            self.struck[kind] += 1
            self._listings.append(listing := self._listing())
            index = self._read(INDEX_NAME)
            if kind == "kill":
                regions = {name: _File(file.durable[:], file.unsynced[:]) for name, file in listing.items()}
            else:
                survivors = self._random.choice(self._listings).items()
                regions = {name: self._after_power_loss(file) for name, file in survivors}
                states = [*self._old_indexes, index]
                *self._old_indexes, index = states[: self._random.randint(1, len(states))]  # later ones are gone
            self._old_indexes = [b"", *self._old_indexes[1:][-1:], index]
            self.image = Image(regions, {INDEX_NAME: index, IDENTITY_NAME: self._read(IDENTITY_NAME)})

    def flip_bit(self):
        with self._lock, contextlib.suppress(IndexError, ValueError, FileNotFoundError):
            name, file = self._random.choice(sorted(self._listing().items()))
            with open(self._folder / name, "r+b", buffering=0) as opened:
                content = _applied(file.durable, file.unsynced)
                at = self._random.randrange(len(content))
                self._model.damaged(_generation(name))
                flipped = bytes([content[at] ^ 1 << self._random.randrange(8)])
                os.pwrite(opened.fileno(), flipped, at)
            file.unsynced.append((at, flipped))
            self.struck["flipped bit"] += 1

    def _stall(self):
        """While a stall is armed, the next read or copy of a load sleeps first."""
        if fault := next(filter(self._strikes, _STALL_S), None):
            time.sleep(_STALL_S[fault])

    def _read_cells(self, descriptor, buffers, offset):
        self._stall()
        if self._strikes("read error"):
            self._model.damaged(_generation(seams.path_of(descriptor)))
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return os.preadv(descriptor, buffers, offset)

    def _write(self, descriptor, buffers, offset):
        with self._lock, open(f"/proc/self/fd/{descriptor}", "r+b", buffering=0) as opened:
            self._tick()
            status, data, path = os.fstat(opened.fileno()), b"".join(buffers), seams.path_of(descriptor)
            writes, fault = [(offset, data)], next(filter(self._strikes, WRITE_FAULTS), None)
            if fault in SILENT_FAULTS:
                self._model.damaged(_generation(path))
            if fault == "misplaced write":
                room_bytes = max(0, status.st_size - len(data))
                writes = [(self._random.randrange(0, room_bytes + 1, _SECTOR_BYTES), data)]
            elif fault:
                writes = [] if fault == "lost write" else self._some_of(offset, data)
            for at, piece in writes:
                os.pwrite(opened.fileno(), piece, at)
            self._file(status.st_ino).unsynced += writes
            if fault == "write error":
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return len(data)

    def _sync(self, region):
        with self._lock:
            self._tick()
            file = self._file(region.path.stat().st_ino)
            if self._strikes("sync error"):
                self._model.damaged(region.generation)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            file.durable, file.unsynced = _applied(file.durable, file.unsynced), []

    def _sync_folder(self):
        with self._lock:
            self._tick()
            del self._listings[:-1]

    def _tick(self):
        if (listing := self._listing()).keys() != self._listings[-1].keys():
            self._listings.append(listing)
        if self._crash:
            self._crash[1] -= 1
            if self._crash[1] < 0:
                self.crash_now(self._crash[0])

    def _strikes(self, fault):
        try:
            self.armed.remove(fault)
        except KeyError:
            return False
        self.struck[fault] += 1
        return True

    def _after_power_loss(self, file):
        """Each write that was not synced is whole, lost or torn."""
        kept = []
        for write in file.unsynced:
            kept += self._random.choice([[write], [], self._some_of(*write)])
        return _File(_applied(file.durable, kept))

    def _some_of(self, offset, data):
        cut = self._random.randrange(0, len(data), _ATOM_BYTES)
        at, piece = self._random.choice([(offset, data[:cut]), (offset + cut, data[cut:])])
        return [(at, piece)] if piece else []

    def _listing(self):
        with os.scandir(self._folder) as entries:
            return {entry.name: self._file(entry.inode()) for entry in entries if is_region_name(entry.name)}

    def _file(self, inode):
        return self._files.get(inode) or self._files.setdefault(inode, _File())

    def _read(self, name):
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return b""


def _applied(content, writes):
    content = content[:]
    for offset, data in writes:
        content += bytes(max(0, offset - len(content)))
        content[offset : offset + len(data)] = data
    return content


def _generation(path):
    return int(Path(path).name.split("-")[1], 16)
