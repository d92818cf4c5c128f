"""One tenant's index on disk: a log that several processes may read, append to and replace."""

import contextlib
import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ucm.base import forking
from ucm.base.errors import FolderError
from ucm.base.sizes import format_size
from ucm.speculation import records
from ucm.speculation.records import HEADER_BYTES, DamageError, Header, Record
from ucm.speculation.sources import Source

_log = logging.getLogger(__name__)

_LOCK_POLL_S = 0.002


class IndexFile:
    """Reading and writing need `locked`, and writing needs a `read_news` under the same lock."""

    def __init__(self, folder: Path, identity: bytes, owner: int) -> None:
        self.path = folder / f"{identity.hex()[:32]}.draft"
        self._owner_mark = self.path.with_suffix(f".{owner:016x}.owner") if owner else None
        self._identity = identity
        self._signature: tuple[int, ...] | None = None
        self._header: Header | None = None
        self.size_bytes = self._passages = 0  # of the whole records that this process knows

    @classmethod
    def all_of(cls, folder: Path, owner: int) -> list["IndexFile"]:
        """Only to be deleted, since a name has half of an identity."""
        marks = folder.glob(f"{'[0-9a-f]' * 32}.{owner:016x}.owner")
        return [cls(folder, bytes.fromhex(mark.name[:32]), owner) for mark in marks]

    @property
    def era(self) -> bytes | None:
        return self._header.era if self._header else None

    def has_news(self) -> bool:
        return self._present_signature() != self._signature

    @contextlib.contextmanager
    def locked(self, wait_s: float) -> Iterator[None]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder, deadline = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY), time.monotonic() + wait_s
        forking.keep_from_children(folder)
        try:
            while not _try_lock(folder):
                if time.monotonic() > deadline:
                    raise FolderError(f"another process keeps {self.path.parent} locked")
                time.sleep(_LOCK_POLL_S)
            yield
        finally:
            forking.forget(folder)
            os.close(folder)

    def read_news(self, max_bytes: int) -> tuple[list[Record], bool]:
        """The records that are new to this process, and whether they replace all that it had."""
        known = self._header
        try:
            news = self._read(max_bytes)
        except FileNotFoundError:
            news = []
            self._restart(None)
        except DamageError as damage:
            _log.warning("the draft index %s %s; it is set aside as %s", self.path, damage, self._aside.name)
            os.replace(self.path, self._aside)
            news = []
            self._restart(None)
        self._signature = self._present_signature()
        if self._header:
            with contextlib.suppress(OSError):  # a folder that is only read
                self._mark_owner()
        return news, self._header != known

    def append(self, news: list[Record]) -> None:
        """Not synced: losing the last responses costs nothing but speed."""
        if not self._header:
            self.replace(news, forgets=False)
            return
        with self.path.open("r+b") as file:
            file.truncate(self.size_bytes)  # a writer may have died half way
            file.seek(self.size_bytes)
            for record in news:
                file.write(records.pack(record, self._header, file.tell()))
            size_bytes = file.tell()
        self._note_written(news, size_bytes)

    def replace(self, contents: list[Record], forgets: bool) -> None:
        era = self._header.era if self._header and not forgets else os.urandom(8)
        header, staged = Header(self._identity, os.urandom(8), era), self.path.with_suffix(".new")
        try:
            self._mark_owner()
            staged.unlink(missing_ok=True)
            with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(header.packed())
                for record in contents:
                    file.write(records.pack(record, header, file.tell()))
                file.flush()
                os.fsync(file.fileno())
                size_bytes = file.tell()
            os.replace(staged, self.path)
        finally:
            staged.unlink(missing_ok=True)
        if forgets:
            self._aside.unlink(missing_ok=True)
        _sync(self.path.parent)
        self._restart(header)
        self._note_written(contents, size_bytes)

    def delete(self) -> bool:
        """Whether there was a file. Processes that have read it find that out as news."""
        was_there = self.path.exists()
        for path in (self.path, self.path.with_suffix(".new"), self._aside, self._owner_mark):
            if path:
                path.unlink(missing_ok=True)
        _sync(self.path.parent)
        return was_there

    def _mark_owner(self) -> None:
        if self._owner_mark and not self._owner_mark.exists():
            self._owner_mark.touch(0o600)

    @property
    def _aside(self) -> Path:
        return self.path.with_suffix(".damaged")

    def _read(self, max_bytes: int) -> list[Record]:
        if not stat.S_ISREG((status := self.path.stat()).st_mode):
            raise DamageError("is not a file")
        with self.path.open("rb") as file:
            header = records.read_header(file.read(HEADER_BYTES), self._identity)
            if status.st_size > max_bytes:
                raise FolderError(f"{self.path} is larger than max_bytes, which is {format_size(max_bytes)}")
            if header == self._header and status.st_size < self.size_bytes:
                raise DamageError("has lost its end")
            offset, passages = (self.size_bytes, self._passages) if header == self._header else (HEADER_BYTES, 0)
            file.seek(offset)
            data = file.read()
        news, whole_bytes = records.unpack(data, header, offset, passages)
        if whole_bytes < len(data):
            _log.warning("the draft index %s ends within a record, which is dropped", self.path)
        self._header, self._passages = header, passages
        self._note_written(news, offset + whole_bytes)
        return news

    def _restart(self, header: Header | None) -> None:
        self._header, self.size_bytes, self._passages = header, 0, 0

    def _note_written(self, news: Iterable[Record], size_bytes: int) -> None:
        self._passages += sum(len(record.notes) for record in news if isinstance(record, Source))
        self.size_bytes, self._signature = size_bytes, self._present_signature()

    def _present_signature(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
