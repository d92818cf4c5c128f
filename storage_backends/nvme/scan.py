"""Finds a region's segments: in the index where it has them, and in the file where it does not."""

import errno
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ucm.base.sizes import SECTOR_BYTES
from ucm.storage_backends.nvme.format import MAGIC, MAX_HEADER_BYTES, Header, cell_bytes, decode_header
from ucm.storage_backends.nvme.region import Region

_USUAL_HEADER_BYTES = 5 * SECTOR_BYTES  # enough for 256 blocks


def scan(region: Region, store_id: bytes, indexed: Mapping[int, bytes]) -> Iterator[tuple[Header, bool]]:
    """Yields each header, and whether the index had it. `indexed` maps offsets to the index's records."""
    offset = 0
    while offset < region.size_bytes:
        header = decode_header(indexed.get(offset, b""), store_id, region.generation, offset)
        was_indexed = header is not None and not header.damaged_blocks
        if not was_indexed:
            for length in (_USUAL_HEADER_BYTES, MAX_HEADER_BYTES):
                data = read_buffered(region, offset, length)
                if found := decode_header(data, store_id, region.generation, offset):
                    break
            header = found or header
        if header is None:
            offset = _next_candidate(data, offset, indexed)
        else:
            yield _without_cut_blocks(header, region.size_bytes), was_indexed
            offset = header.segment.end


def read_buffered(region: Region, offset: int, length: int) -> bytes:
    """What can be read there. Only damage reads as nothing: a lack of rights or descriptors raises."""
    try:
        with region.opened(os.O_RDONLY) as descriptor:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            data = os.pread(descriptor, length, offset)
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)
            return data
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOENT):
            return b""
        raise


def _next_candidate(data: bytes, offset: int, indexed: Mapping[int, bytes]) -> int:
    """The next sector that may start a segment. One damaged header must not hide those behind it."""
    end = max(len(data) - len(data) % SECTOR_BYTES, SECTOR_BYTES)
    sectors = range(SECTOR_BYTES, end, SECTOR_BYTES)
    return offset + next((at for at in sectors if data.startswith(MAGIC, at) or offset + at in indexed), end)


def _without_cut_blocks(header: Header, file_bytes: int) -> Header:
    segment = header.segment
    if segment.end <= file_bytes:
        return header
    pages, _ = segment.offsets_of(np.arange(segment.count))
    ends = pages.by_layer[-1] + pages.by_block + segment.family.page_bytes
    if not segment.has_trailers_apart:
        ends += cell_bytes(segment.family) - segment.family.page_bytes
    cut = header.live & (ends > file_bytes)
    return replace(header, live=header.live & ~cut, damaged_blocks=header.damaged_blocks + int(cut.sum()))
