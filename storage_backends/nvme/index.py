"""A copy of every segment header in LMDB, so that opening a store need not read its regions."""

import contextlib
import importlib.util
import logging
import socket
import subprocess
import sys
from pathlib import Path

from ucm.base import forking
from ucm.storage_backends.nvme import index_process
from ucm.storage_backends.nvme.format import CRC_BYTES, is_sealed, with_crc
from ucm.storage_backends.nvme.index_process import FULL, PREFIX_BYTES, receive, send

_log = logging.getLogger(__name__)

_REPLY_TIMEOUT_S = 20
_MAX_FAILURES = 3
_GENERATION_BYTES = 8  # a prefix starts with them


class SegmentIndex:
    """Any record may be missing. So after any failure the file is thrown away, and an empty one started."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._helper: _Helper | None = None
        self._changes: dict[bytes, bytes] = {}
        self._generations: set[bytes] = set()  # that the file may have records of
        self.failures = 0

    @property
    def file_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def records(self, prefix: bytes) -> dict[int, bytes]:
        """One region's headers, by offset. Each has its checksum behind it."""
        parts = self._ask(b"read", prefix)
        offsets = (int.from_bytes(key[PREFIX_BYTES:], "big") for key in parts[::2])
        pairs = zip(offsets, parts[1::2], strict=True)
        # Zeros are a valid entry, so a header's own checksums would miss a zeroed page of the file.
        return {offset: value for offset, value in pairs if is_sealed(value, 0, len(value) - CRC_BYTES)}

    def put(self, prefix: bytes, offset: int, header: bytes) -> None:
        """An empty header deletes the record."""
        self._changes[prefix + offset.to_bytes(8, "big")] = header and with_crc(header)

    def forget(self, prefix: bytes) -> None:
        self._changes = {key: value for key, value in self._changes.items() if not key.startswith(prefix)}
        self._changes[prefix] = b""

    def forget_at_once(self, generation: bytes, limit_bytes: int) -> None:
        """A region's records of all revisions. Other changes go on waiting for `commit`."""
        self._changes = {key: value for key, value in self._changes.items() if not key.startswith(generation)}
        if generation in self._generations:
            self._generations.remove(generation)
            if self._ask(b"write", b"%d" % limit_bytes, generation, b"") == FULL:
                self.discard()

    def prefixes(self) -> set[bytes]:
        """Of all regions that have a record."""
        prefixes = set(self._ask(b"prefixes"))
        self._generations.update(prefix[:_GENERATION_BYTES] for prefix in prefixes)
        return prefixes

    def listed_bytes(self) -> int:
        """Of all headers, or up to a few times as much."""
        return min(self.file_bytes, sum(map(int, self._ask(b"size"))))

    def commit(self, limit_bytes: int) -> None:
        changes, self._changes = self._changes, {}
        self._generations.update(key[:_GENERATION_BYTES] for key, value in changes.items() if value)
        parts = [part for pair in changes.items() for part in pair]
        if parts and self._ask(b"write", b"%d" % limit_bytes, *parts) == FULL:
            self.discard()  # LMDB files never shrink; this is no failure

    def discard(self) -> None:
        self.close()
        self._changes, self._generations = {}, set()
        with contextlib.suppress(OSError):
            self._path.unlink()

    def close(self) -> None:
        if self._helper:
            self._helper.stop()
            self._helper = None

    def _ask(self, *request: bytes) -> list[bytes]:
        if self.failures < _MAX_FAILURES:
            try:
                self._helper = self._helper or _Helper(self._path)
                send(self._helper.stream, request)
                return receive(self._helper.stream)
            except (OSError, EOFError) as error:
                self.failures += 1
                _log.warning("%s is damaged or cannot be written (%s); no block is lost", self._path, error)
                self.discard()
        return []


class _Helper:
    def __init__(self, path: Path) -> None:
        lmdb = importlib.util.find_spec("lmdb")
        if lmdb is None or lmdb.origin is None:
            raise OSError("the lmdb package is not installed")
        # -I -S starts in 20 ms, and runs none of the environment's start-up hooks.
        command = [sys.executable, "-I", "-S", index_process.__file__, str(path), str(Path(lmdb.origin).parents[1])]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # In a session of its own, Ctrl-C leaves it to the store that is closing. It ends with the socket.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            ours.settimeout(_REPLY_TIMEOUT_S)
            self.stream = ours.makefile("rwb", index_process.BUFFER_BYTES)
            self._descriptor = ours.fileno()
            forking.keep_from_children(self._descriptor)

    def stop(self) -> None:
        forking.forget(self._descriptor)
        self._process.kill()  # it is idle or broken: every write was acknowledged
        with contextlib.suppress(OSError):
            self.stream.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REPLY_TIMEOUT_S)
