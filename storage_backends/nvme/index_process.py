"""The process that owns a folder's LMDB file. It runs as a script, and imports nothing of UCM's.

LMDB trusts its file: a cut one raises SIGBUS, and a flipped bit can abort or loop. Here that costs a helper
process and not the engine. A message is a list of byte strings; a request's first one names the operation.
"""

import fcntl
import os
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

MAX_PART_BYTES = 1 << 20  # above any header
BUFFER_BYTES = 1 << 18
PREFIX_BYTES = 12  # a key is a region's prefix, then a segment's offset
FULL = [b"full"]  # the reply to a write that would pass its limit, and so changed nothing

_READ_AHEAD_BYTES = 1 << 20
_LENGTH = struct.Struct("<I")


def send(stream: Any, parts: Sequence[bytes]) -> None:
    stream.write(_LENGTH.pack(len(parts)))
    for part in parts:
        stream.write(_LENGTH.pack(len(part)))
        stream.write(part)
    stream.flush()


def receive(stream: Any) -> list[bytes]:
    def take(length: int) -> bytes:
        if length > MAX_PART_BYTES or len(data := stream.read(length)) < length:
            raise EOFError("the other process went away")
        return bytes(data)

    return [take(*_LENGTH.unpack(take(_LENGTH.size))) for _ in range(*_LENGTH.unpack(take(_LENGTH.size)))]


def _keys_from(cursor: Any, start: bytes) -> Iterator[bytes]:
    found, last = cursor.set_range(start), b""
    while found:
        if cursor.key() <= last:
            raise ValueError("the keys are out of order")
        yield (last := cursor.key())
        found = cursor.next()


def _read(environment: Any, prefix: bytes) -> list[bytes]:
    """Keys and values in turn."""
    parts = []
    with environment.begin() as transaction:
        cursor = transaction.cursor()
        for key in _keys_from(cursor, prefix):
            if not key.startswith(prefix):
                break
            parts += [key, cursor.value()]
    return parts


def _prefixes(environment: Any) -> list[bytes]:
    with environment.begin() as transaction:
        return list({key[:PREFIX_BYTES] for key in _keys_from(transaction.cursor(), b"")})


def _size(environment: Any) -> list[bytes]:
    counts = environment.stat()
    return [b"%d" % ((counts["leaf_pages"] + counts["overflow_pages"]) * counts["psize"])]


def _write(environment: Any, limit_bytes: bytes, *changes: bytes) -> list[bytes]:
    """Applies (key, value) pairs. An empty value deletes all keys that start so."""
    environment.set_mapsize(int(limit_bytes))
    with environment.begin(write=True) as transaction:
        cursor = transaction.cursor()
        for key, value in zip(changes[::2], changes[1::2], strict=True):
            if value:
                cursor.put(key, value)
            while not value and cursor.set_range(key) and cursor.key().startswith(key):
                cursor.delete()
    return []


def _read_ahead(descriptor: int) -> None:
    """Opening a store reads all of it, and faults would fetch it in small pieces."""
    for offset in range(0, os.fstat(descriptor).st_size, _READ_AHEAD_BYTES):
        os.posix_fadvise(descriptor, offset, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)


def _serve(path: str, lmdb_folder: str) -> None:
    sys.path[:] = [*sys.path, lmdb_folder]
    import lmdb

    # The helper of a killed store may still be finishing its last request.
    fcntl.flock(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    threading.Thread(target=_read_ahead, args=[descriptor], daemon=True).start()
    # No syncing: a record that is lost or torn is read from its region again.
    environment = lmdb.open(path, subdir=False, lock=False, sync=False, map_size=1 << 40)
    operations: dict[bytes, Any] = {b"read": _read, b"prefixes": _prefixes, b"size": _size, b"write": _write}
    with open(0, "rb") as requests, open(1, "wb", BUFFER_BYTES) as replies:
        while True:
            operation, *arguments = receive(requests)
            try:
                send(replies, operations[operation](environment, *arguments))
            except lmdb.MapFullError:
                send(replies, FULL)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
