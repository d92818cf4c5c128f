"""The log of what clients have noted on blocks. docs/disk-format.md draws its records."""

import os
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ucm import _native
from ucm.base.arrays import Bytes, Int64s, Keys, Mask
from ucm.base.cipher import OVERHEAD_BYTES, Cipher
from ucm.base.keys import KEY_BYTES
from ucm.base.sizes import MIB
from ucm.storage_backends.nvme.format import CRC_BYTES

NOTES_NAME = "ucm-notes.log"
NEW_NOTES_NAME = "ucm-notes.new"

_MAX_BYTES = 48 * MIB  # a client gets a family's notes in one answer
_SHARE_OF_BUDGET = 64
_HEAD = struct.Struct("<32sII")
_SEALED_HEAD = struct.Struct("<8sI")  # the key's id, and the bytes of the record inside
_CONTEXT = b"notes"
_LENGTH = np.dtype("<u4")


class NoteBatch(NamedTuple):
    """Notes on blocks of one family."""

    namespace: bytes
    keys: Keys
    lengths: Int64s
    texts: Bytes  # one after another

    @classmethod
    def joined(cls, namespace: bytes, batches: Iterable["NoteBatch"]) -> "NoteBatch":
        empty = cls(namespace, np.zeros((0, 4), np.uint64), np.zeros(0, np.int64), np.zeros(0, np.uint8))
        _, keys, lengths, texts = zip(empty, *batches, strict=True)
        return cls(namespace, np.concatenate(keys), np.concatenate(lengths), np.concatenate(texts))

    def where(self, is_kept: Mask) -> "NoteBatch":
        texts = self.texts[np.repeat(is_kept, self.lengths)]
        return NoteBatch(self.namespace, self.keys[is_kept], self.lengths[is_kept], texts)

    @property
    def size_bytes(self) -> int:
        return CRC_BYTES + _HEAD.size + len(self.keys) * (KEY_BYTES + _LENGTH.itemsize) + len(self.texts)


class NoteLog:
    """With no folder it is in memory. The file exists only while it has records. Calls need `lock`."""

    def __init__(self, folder: Path | None, budget_bytes: int, cipher: Cipher | None = None) -> None:
        self.lock = threading.RLock()
        self.size_bytes = 0
        self.limit_bytes = _limit_of(budget_bytes)
        self._folder = folder
        self._cipher = cipher
        self._memory = bytearray()
        self._sound_bytes: int | None = None if folder else 0  # the records before the first damaged one

    @property
    def most_bytes(self) -> int:
        """With the second file that `replace` needs."""
        return 2 * self.size_bytes

    def has_room_for(self, batch: NoteBatch) -> bool:
        sealing_bytes = _SEALED_HEAD.size + OVERHEAD_BYTES if self._cipher else 0
        return self.size_bytes + batch.size_bytes + sealing_bytes <= self.limit_bytes

    def recover(self) -> None:
        assert self._folder
        (self._folder / NEW_NOTES_NAME).unlink(missing_ok=True)
        path = self._folder / NOTES_NAME
        self.size_bytes = path.stat().st_size if path.exists() else 0
        if self.size_bytes > self.limit_bytes:
            self.replace([])
        if self._cipher and self.size_bytes and _first_key_id(path) != self._cipher.key_id:
            self.replace(by_family(self.read()))

    def set_budget(self, budget_bytes: int) -> None:
        with self.lock:
            self.limit_bytes = _limit_of(budget_bytes)
            if self.size_bytes > self.limit_bytes:
                self.replace([])

    def read(self) -> list[NoteBatch]:
        data = bytes(self._memory)
        if self._folder and (path := self._folder / NOTES_NAME).exists():
            data = path.read_bytes()
        batches, start = [], 0
        while True:
            record, sealing_bytes = self._opened(memoryview(data)[start:])
            if not (batch := _decoded(record)):
                break
            batches.append(batch)
            start += batch.size_bytes + sealing_bytes
        self._sound_bytes = start
        return batches

    def append(self, batch: NoteBatch) -> None:
        """It is never synced: a lost note costs no block."""
        if self._sound_bytes is None:
            self.read()
        start, record = self._sound_bytes or 0, self._sealed(_encoded(batch))
        if self._folder:
            with open(os.open(self._folder / NOTES_NAME, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.truncate(file.seek(start))
                self.size_bytes = start + len(record)  # a failed write may leave a part, which an erasure must find
                file.write(record)
        else:
            self._memory += record
        self.size_bytes = self._sound_bytes = start + len(record)

    def replace(self, batches: list[NoteBatch]) -> None:
        """The caller syncs the folder, if the old records must not come back."""
        data = b"".join(self._sealed(_encoded(batch)) for batch in batches)
        if not self._folder:
            self._memory = bytearray(data)
        elif not data:
            (self._folder / NOTES_NAME).unlink(missing_ok=True)
        else:
            new_path = self._folder / NEW_NOTES_NAME
            try:
                with open(os.open(new_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fdatasync(file.fileno())
                new_path.replace(self._folder / NOTES_NAME)
            finally:
                new_path.unlink(missing_ok=True)
        self.size_bytes = self._sound_bytes = len(data)

    def _sealed(self, record: bytes) -> bytes:
        if not self._cipher:
            return record
        self._cipher.seal_into(record, _CONTEXT, sealed := bytearray(len(record) + OVERHEAD_BYTES))
        return _SEALED_HEAD.pack(bytes.fromhex(self._cipher.key_id), len(record)) + sealed

    def _opened(self, data: memoryview) -> tuple[memoryview, int]:
        """The first record in the clear, or nothing if it is damaged, and the bytes that its sealing took."""
        if not self._cipher or len(data) < _SEALED_HEAD.size:
            return data, 0
        key_id, record_bytes = _SEALED_HEAD.unpack_from(data)
        if not (cipher := self._cipher.by_key_id.get(key_id.hex())):
            return data, 0  # from before the folder had a key
        sealed = data[_SEALED_HEAD.size :][: record_bytes + OVERHEAD_BYTES]
        record = memoryview(bytearray(min(record_bytes, len(sealed))))
        is_sound = cipher.open_into(sealed, _CONTEXT, record)
        return record if is_sound else record[:0], _SEALED_HEAD.size + OVERHEAD_BYTES


def by_family(batches: Iterable[NoteBatch]) -> list[NoteBatch]:
    grouped = defaultdict(list)
    for batch in batches:
        grouped[batch.namespace].append(batch)
    return [NoteBatch.joined(namespace, own) for namespace, own in grouped.items()]


def _first_key_id(path: Path) -> str:
    """All of a log's records are under one key, or all are in the clear."""
    with path.open("rb") as file:
        return file.read(8).hex()


def _limit_of(budget_bytes: int) -> int:
    return min(_MAX_BYTES, budget_bytes // _SHARE_OF_BUDGET)


def _encoded(batch: NoteBatch) -> bytes:
    head = _HEAD.pack(batch.namespace, len(batch.keys), len(batch.texts))
    body = b"".join([head, batch.keys.tobytes(), batch.lengths.astype(_LENGTH).tobytes(), batch.texts.data])
    return body + _native.crc32c(body).to_bytes(CRC_BYTES, "little")


def _decoded(data: memoryview) -> NoteBatch | None:
    if len(data) < _HEAD.size:
        return None
    namespace, count, text_bytes = _HEAD.unpack_from(data)
    lengths_at = _HEAD.size + count * KEY_BYTES
    texts_at = lengths_at + count * _LENGTH.itemsize
    end = texts_at + text_bytes
    if data[end : end + CRC_BYTES] != _native.crc32c(data[:end]).to_bytes(CRC_BYTES, "little"):
        return None
    keys = np.frombuffer(data[_HEAD.size : lengths_at], np.uint64).reshape(-1, 4)
    lengths = np.frombuffer(data[lengths_at:texts_at], _LENGTH).astype(np.int64)
    texts = np.frombuffer(data[texts_at:end], np.uint8)
    return NoteBatch(namespace, keys, lengths, texts) if lengths.sum() == text_bytes else None
