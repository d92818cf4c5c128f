"""Writes a segment's cells, in pieces that threads can seal and write side by side."""

import itertools
import threading

import numpy as np

from ucm import _native
from ucm.base.arrays import Bytes, Grid, Int64s, Tags, round_up
from ucm.base.family import Family
from ucm.base.sizes import MIB
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import SECTOR_BYTES, Segment, cell_bytes, cell_tags
from ucm.storage_backends.nvme.region import Region

_PIECE_BYTES = 4 * MIB  # each costs 0.2 ms in Python and the kernel

_per_thread = threading.local()


def pieces(segment: Segment) -> list[range]:
    """Ranges of bytes, counted from the segment's first cell, that meet at round offsets in the file."""
    step, total_bytes = round_up(cell_bytes(segment.family), _PIECE_BYTES), segment.end - segment.cells_offset
    borders = range(step - segment.cells_offset % step, total_bytes, step)
    return [range(*pair) for pair in itertools.pairwise([0, *borders, total_bytes])]


def write_piece(region: Region, segment: Segment, piece: range, blocks: Int64s, tags: Tags) -> None:
    """`blocks` has the address of each block in host memory, where its layers lie one after another."""
    family, size = segment.family, cell_bytes(segment.family)
    # A cell that lies across the border of two pieces is sealed by both.
    first, stop = piece.start // size, min(-(-piece.stop // size), family.layers * segment.count)
    layers, slots = np.divmod(np.arange(first, stop), segment.count)
    before_bytes = piece.start - first * size
    piece_at = round_up(before_bytes, SECTOR_BYTES)
    cells_at = piece_at - before_bytes
    buffer = _buffer(piece_at + len(piece) + size).array
    sources = blocks[slots] + layers * family.page_bytes
    _native.seal_cells(buffer[cells_at:], sources, np.add(*cell_tags(tags[slots], layers)), family.page_bytes, size)
    buffer[cells_at + len(sources) * size : piece_at + len(piece)] = 0
    region.write(buffer[piece_at : piece_at + len(piece)], segment.cells_offset + piece.start)


def sealed(buffer: Bytes, pages: Grid, tags: Grid, family: Family) -> Bytes:
    """The pages as cells, at the start of the buffer."""
    size = cell_bytes(family)
    return buffer[: size * _native.seal_cells(buffer, pages.flat(), tags.flat(), family.page_bytes, size)]


def _buffer(size_bytes: int) -> Mapping:
    buffer: Mapping | None = getattr(_per_thread, "buffer", None)
    if buffer is None or buffer.size_bytes < size_bytes:
        buffer = _per_thread.buffer = Mapping(round_up(size_bytes, _PIECE_BYTES // 16))
    return buffer
