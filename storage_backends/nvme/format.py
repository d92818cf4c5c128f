"""The bytes of a segment. docs/disk-format.md draws them."""

import functools
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ucm import _native
from ucm.base.arrays import Grid, Int64s, Keys, Mask, Tags, round_up
from ucm.base.family import Family
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.sizes import SECTOR_BYTES

FORMAT_VERSION = 3
TRAILER_BYTES = 16
MAGIC = b"UCMSEG\r\n"
MAX_SEGMENT_BLOCKS = 4096

_CRC = struct.Struct("<I")
_STAMP = struct.Struct("<8sI16s")  # magic, version, store id; with its CRC, the same in every version
_LAYOUT = struct.Struct("<QQ32sIIII")  # generation, offset, namespace, layers, page bytes, blocks, label bytes
_LAYOUT_AT = _STAMP.size + _CRC.size
_LABEL_AT = _LAYOUT_AT + _LAYOUT.size
_ENTRY = np.dtype([("key", "<u8", 4), ("parent", "<u8", 4), ("owner", "<u8"), ("crc", "<u4")])
_OWNERLESS_ENTRY = np.dtype([("key", "<u8", 4), ("parent", "<u8", 4), ("crc", "<u4")])

CRC_BYTES = _CRC.size
ENTRY_BYTES = _ENTRY.itemsize
MAX_HEADER_BYTES = round_up(2 * SECTOR_BYTES + MAX_SEGMENT_BLOCKS * ENTRY_BYTES, SECTOR_BYTES)

_KEY_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)
_LAYER_MULTIPLIER = np.uint64(0xA0761D6478BD642F)

_family = functools.lru_cache(256)(Family)  # so that a label is parsed once, and not for each segment


@dataclass(frozen=True)
class Identity:
    version: int
    store_id: bytes
    key_id: str | None = None  # only the identity file has it


@dataclass(frozen=True)
class Segment:
    """Where blocks that were written together lie: a header, then each layer's cells side by side."""

    family: Family
    offset: int
    count: int
    version: int = FORMAT_VERSION

    @property
    def has_trailers_apart(self) -> bool:
        """Then a layer's trailers come first, and its pages lie on whole sectors."""
        return self.version >= 2 and self.family.has_sector_pages

    @property
    def has_owners(self) -> bool:
        return self.version >= 3

    @property
    def entry_type(self) -> np.dtype:
        return _ENTRY if self.has_owners else _OWNERLESS_ENTRY

    @property
    def header_bytes(self) -> int:
        """Without padding."""
        return _LABEL_AT + len(self.family.label) + _CRC.size + self.count * self.entry_type.itemsize

    @property
    def cells_offset(self) -> int:
        return self.offset + round_up(self.header_bytes, SECTOR_BYTES)

    @property
    def layer_bytes(self) -> int:
        if self.has_trailers_apart:
            return round_up(self.count * TRAILER_BYTES, SECTOR_BYTES) + self.count * self.family.page_bytes
        return self.count * cell_bytes(self.family)

    @property
    def end(self) -> int:
        return self.cells_offset + round_up(self.family.layers * self.layer_bytes, SECTOR_BYTES)

    def offsets_of(self, slots: Int64s) -> tuple[Grid, Grid]:
        """Where these slots' pages lie in the file, and where their trailers do."""
        layer_bytes, page_bytes, size = self.layer_bytes, self.family.page_bytes, cell_bytes(self.family)
        layers = np.arange(self.family.layers) * layer_bytes + self.cells_offset
        if self.has_trailers_apart:
            table_bytes = layer_bytes - self.count * page_bytes
            return Grid(layers, slots * page_bytes + table_bytes), Grid(layers, slots * TRAILER_BYTES)
        return Grid(layers, slots * size), Grid(layers, slots * size + (size - TRAILER_BYTES))

    def spans_of(self, slots: Int64s) -> Int64s:
        """The starts and stops in the file that cover these distinct slots' pages, and no other slot's cells."""
        if len(slots) == self.count:
            return np.array([[self.cells_offset, self.end]])
        slots = np.sort(slots)
        is_apart = np.diff(slots) > 1
        firsts, ends = slots[np.r_[True, is_apart]], slots[np.r_[is_apart, True]] + 1
        (starts, _), (stops, _) = self.offsets_of(firsts), self.offsets_of(ends)
        spans: Int64s = starts.by_layer[:, None, None] + np.column_stack([starts.by_block, stops.by_block])
        return spans.reshape(-1, 2)


@dataclass(frozen=True)
class Header:
    segment: Segment
    keys: Keys
    parents: Keys  # all zero for the first block of a chain
    owners: NDArray[np.uint64]
    live: Mask  # false for a block that was erased, or whose entry is damaged
    damaged_blocks: int = 0


def cell_bytes(family: Family) -> int:
    return round_up(family.page_bytes, TRAILER_BYTES) + TRAILER_BYTES


def stored_block_bytes(family: Family) -> int:
    return family.layers * cell_bytes(family) + ENTRY_BYTES


def blocks_within(family: Family, room_bytes: int) -> int:
    """How many blocks the largest segment within `room_bytes` holds."""
    count = min(MAX_SEGMENT_BLOCKS, max(0, room_bytes) // stored_block_bytes(family))
    while count and Segment(family, 0, count).end > room_bytes:
        count -= 1
    return count


def block_tags(keys: Keys, generation: int) -> Tags:
    """Ties a cell to its key and to this use of the file, so that a lost or misplaced write is caught."""
    tags: Tags = keys @ _KEY_MULTIPLIERS
    return tags ^ np.uint64(generation)


def cell_tags(tags: Tags, layers: Int64s) -> Grid:
    """All sums and products wrap at 64 bits."""
    return Grid((layers.view(np.uint64) * _LAYER_MULTIPLIER).view(np.int64), tags.view(np.int64))


def encode_header(header: Header, store_id: bytes, generation: int) -> bytes:
    segment, family = header.segment, header.segment.family
    sizes = family.layers, family.page_bytes, segment.count, len(family.label)
    layout = _LAYOUT.pack(generation, segment.offset, family.namespace, *sizes)
    fixed = with_crc(_STAMP.pack(MAGIC, segment.version, store_id)) + with_crc(layout + family.label)
    entries = np.zeros(segment.count, segment.entry_type)
    entries["key"], entries["parent"] = header.keys, header.parents
    if segment.has_owners:
        entries["owner"] = header.owners
    entries["crc"] = _entry_crcs(entries, fixed)
    entries[~header.live] = 0
    return fixed + entries.tobytes()


def decode_identity(data: bytes) -> Identity | None:
    if not data.startswith(MAGIC) or not is_sealed(data, 0, _STAMP.size):
        return None
    _, version, store_id = _STAMP.unpack_from(data)
    return Identity(version, store_id)


def decode_header(data: bytes, store_id: bytes, generation: int, offset: int) -> Header | None:
    """The header that `data` starts with, or None unless it is one that belongs at this place."""
    stamp = decode_identity(data)
    if not stamp or stamp.store_id != store_id or not 1 <= stamp.version <= FORMAT_VERSION or len(data) < _LABEL_AT:
        return None
    *place, namespace, layers, page_bytes, count, label_bytes = _LAYOUT.unpack_from(data, _LAYOUT_AT)
    label_end = _LABEL_AT + label_bytes
    if place != [generation, offset] or not is_sealed(data, _LAYOUT_AT, label_end):
        return None
    family = _family(namespace, layers, page_bytes, data[_LABEL_AT:label_end])
    segment = Segment(family, offset, count, stamp.version)
    if not (family.is_sound and 0 < count <= MAX_SEGMENT_BLOCKS) or len(data) < segment.header_bytes:
        return None
    fixed = data[: label_end + _CRC.size]
    entries = np.frombuffer(data, segment.entry_type, count, len(fixed))
    live, damaged_blocks = entries["crc"] == _entry_crcs(entries, fixed), 0
    if np.count_nonzero(live) < count or np.count_nonzero(entries["crc"]) < count:
        entry_bytes = entries.view(np.uint8).reshape(count, -1)
        erased = np.count_nonzero(entry_bytes, axis=1) == 0
        live &= ~erased
        # A kill can stop a buffered write between two sectors. The entry that lies across them is then half zeros.
        for border in range(round_up(len(fixed), SECTOR_BYTES), segment.header_bytes, SECTOR_BYTES):
            slot, cut = divmod(border - len(fixed), entries.itemsize)
            if cut and not (entry_bytes[slot, :cut].any() and entry_bytes[slot, cut:].any()):
                erased[slot] = not live[slot]
        damaged_blocks = count - int((live | erased).sum())
    owners = entries["owner"] if segment.has_owners else np.full(count, UNKNOWN_OWNER, np.uint64)
    return Header(segment, entries["key"], entries["parent"], owners, live, damaged_blocks)


def _entry_crcs(entries: np.ndarray, fixed: bytes) -> np.ndarray:
    # With the header's own CRC mixed in, an entry left over from an earlier use of the sector fails.
    crcs = np.empty(len(entries), np.uint32)
    covered = entries.view(np.uint8).reshape(-1, entries.itemsize)[:, : -_CRC.size].copy()
    _native.crc32c_rows(covered, entries.itemsize - _CRC.size, crcs)
    return crcs ^ np.frombuffer(fixed[-_CRC.size :], np.uint32)


def with_crc(data: bytes) -> bytes:
    return data + _CRC.pack(_native.crc32c(data))


def is_sealed(data: bytes, start: int, end: int) -> bool:
    return data[end : end + _CRC.size] == _CRC.pack(_native.crc32c(memoryview(data)[start:end]))
