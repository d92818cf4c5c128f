"""Plans reads of blocks that lie near each other, and verifies what they bring."""

import errno
import logging
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ucm import _native
from ucm.arrays import Int64s, Mask, Tags, round_up
from ucm.sizes import KIB, MIB
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import SECTOR_BYTES, Segment, cell_bytes, cell_tags
from ucm.storage_backends.nvme.region import Region

_log = logging.getLogger(__name__)

BUFFER_BYTES = 2 * MIB
MAX_SPAN_BYTES = BUFFER_BYTES - 2 * SECTOR_BYTES  # leaves room to align both ends
MAX_GAP_BYTES = 64 * KIB  # reading over a gap this small is cheaper than a second request

_GOOD_READ_BYTES = MIB  # smaller requests do not fill a drive
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class ReadBuffer(Protocol):
    """Memory that one thread reads into, on the host or on a GPU. Each read overwrites the last."""

    def read(self, region: Region, offset: int, length: int) -> range:
        """Reads whole sectors as far as the file goes, and returns the addresses that were filled."""

    def check(self, cells: Int64s, tags: Tags, cell_bytes: int) -> Mask: ...


class HostReadBuffer:
    def __init__(self) -> None:
        self.mapping = Mapping(BUFFER_BYTES)

    def read(self, region: Region, offset: int, length: int) -> range:
        if length > self.mapping.size_bytes:
            self.mapping = Mapping(round_up(length, BUFFER_BYTES))
        read_bytes = region.read_into(self.mapping.array[:length], offset)
        return range(self.mapping.address, self.mapping.address + read_bytes)

    def check(self, cells: Int64s, tags: Tags, cell_bytes: int) -> Mask:
        intact = np.empty(len(cells), np.bool_)
        _native.check_cells(cells, tags, cell_bytes, intact)
        return intact


@dataclass(frozen=True)
class Run:
    """Blocks of one segment that lie close enough together for one read to cover a layer of them."""

    region: Region
    segment: Segment
    slots: Int64s  # ascending
    tags: Tags
    positions: Int64s  # of each block, in the caller's list

    def layers_per_read(self) -> int:
        layer_bytes = self.segment.layer_bytes
        wanted_bytes = int(self.slots[-1] - self.slots[0] + 1) * cell_bytes(self.segment.family)
        return 1 if layer_bytes - wanted_bytes > MAX_GAP_BYTES else max(1, _GOOD_READ_BYTES // layer_bytes)

    def read(self, layers: range, buffer: ReadBuffer) -> tuple[Int64s, Mask]:
        """The addresses of the pages in the buffer, [layers, blocks], and which blocks are intact."""
        size = cell_bytes(self.segment.family)
        numbers = np.arange(layers.start, layers.stop)[:, None]
        offsets = self.slots * size + (self.segment.cells_offset + numbers * self.segment.layer_bytes)
        start = int(offsets[0, 0]) // SECTOR_BYTES * SECTOR_BYTES
        end = int(offsets[-1, -1]) + size
        try:
            filled = buffer.read(self.region, start, round_up(end, SECTOR_BYTES) - start)
        except OSError as error:
            if error.errno in _NOT_THE_FILES_FAULT:
                raise
            _log.debug("cannot read %s: %s", self.region.path, error)
            return offsets, np.zeros(len(self.slots), np.bool_)
        cells = offsets + (filled.start - start)
        intact = buffer.check(cells.ravel(), cell_tags(self.tags, numbers).ravel(), size).reshape(cells.shape)
        if len(filled) < end - start:  # beyond a cut, the buffer still holds what an earlier read left
            intact &= cells + size <= filled.stop
        return cells, intact.all(axis=0)
