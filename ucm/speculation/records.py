"""The bytes of an index file. docs/drafting.md describes them, and later versions must go on reading them."""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from ucm.speculation.sources import NOTE, USE, VERDICT, VERDICT_SLOTS, Lessons, Source, passage_count

Record = Source | Lessons

_MAGIC = b"UCMDRAFT"
_VERSION = 1
_HEADER = struct.Struct("<8sI32s8s8s")
_FRAME = struct.Struct("<IIII")  # kind, two counts, and the body's checksum
_CHECKSUM = struct.Struct("<I")
_RESPONSE, _DOCUMENT, _LESSONS = 1, 2, 3
_MOST_LOG_ODDS = 16
_LAST_CLOCK = 2**32 - 2**16

HEADER_BYTES = _HEADER.size + _CHECKSUM.size


class DamageError(Exception):
    """Its text ends the sentence "the file ..."."""


class Header(NamedTuple):
    identity: bytes  # of the tokenizer and tenant
    edition: bytes  # random, and new whenever the file is written anew
    era: bytes  # the same, but new only when something was forgotten

    def packed(self) -> bytes:
        return _sealed(_HEADER.pack(_MAGIC, _VERSION, *self), 0)


def read_header(data: bytes, identity: bytes) -> Header:
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        raise DamageError("is not a draft index")
    _, version, *fields = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise DamageError(f"has format {version}, and this UCM reads {_VERSION}")
    if (header := Header(*fields)).packed() != data[:HEADER_BYTES]:
        raise DamageError("has a damaged header")
    if header.identity != identity:
        raise DamageError("belongs to another tenant or tokenizer")
    return header


def pack(record: Record, header: Header, offset: int) -> bytes:
    if isinstance(record, Lessons):
        shape, body = (_LESSONS, len(record.uses), len(record.verdicts)), b"".join(part.tobytes() for part in record)
    else:
        name = (record.name or "").encode(errors="surrogatepass")
        shape = _RESPONSE if record.name is None else _DOCUMENT, len(record.tokens), len(name)
        body = record.tokens.tobytes() + record.notes.tobytes() + name
    return _sealed(_FRAME.pack(*shape, zlib.crc32(body)), _seed(header, offset)) + body


def unpack(data: bytes, header: Header, offset: int, passages: int) -> tuple[list[Record], int]:
    """The whole records in `data`, which lay at `offset` behind so many passages, and how many bytes they take."""
    records: list[Record] = []
    view, done = memoryview(data), 0
    while (start := done + _FRAME.size + _CHECKSUM.size) <= len(data):
        if _sealed(data[done : done + _FRAME.size], _seed(header, offset + done)) != data[done:start]:
            raise DamageError(f"is damaged at byte {offset + done}")
        kind, first, second, checksum = _FRAME.unpack_from(data, done)
        source_bytes = 4 * first + NOTE.itemsize * passage_count(first) + second
        end = start + (USE.itemsize * first + VERDICT.itemsize * second if kind == _LESSONS else source_bytes)
        if end > len(data):
            break
        body = view[start:end]
        record = _lessons(body, first, passages) if kind == _LESSONS else _source(body, kind, first)
        if record is None or zlib.crc32(body) != checksum:
            raise DamageError(f"is damaged in the record at byte {offset + done}")
        records.append(record)
        passages += len(record.notes) if isinstance(record, Source) else 0
        done = end
    return records, done


def _source(body: memoryview, kind: int, count: int) -> Source | None:
    tokens = np.frombuffer(body, np.uint32, count)
    notes = np.frombuffer(body, NOTE, passage_count(count), tokens.nbytes)
    try:
        name = bytes(body[tokens.nbytes + notes.nbytes :]).decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return None
    is_sound = count and kind == (_DOCUMENT if name else _RESPONSE) and notes["used_at"].max() < _LAST_CLOCK
    return Source(name or None, tokens, notes) if is_sound else None


def _lessons(body: memoryview, use_count: int, passages: int) -> Lessons | None:
    uses = np.frombuffer(body, USE, use_count)
    verdicts = np.frombuffer(body[uses.nbytes :], VERDICT)
    are_uses_sound = (uses["passage"] < passages) & (uses["used_at"] < _LAST_CLOCK)
    are_verdicts_sound = (verdicts["slot"] < VERDICT_SLOTS) & (abs(verdicts["log_odds"]) <= _MOST_LOG_ODDS)
    return Lessons(uses, verdicts) if are_uses_sound.all() and are_verdicts_sound.all() else None


def _seed(header: Header, offset: int) -> int:
    """A record is valid only in its own file and place."""
    return zlib.crc32(header.identity + header.edition + offset.to_bytes(8, "little"))


def _sealed(data: bytes, seed: int) -> bytes:
    return data + _CHECKSUM.pack(zlib.crc32(data, seed))
