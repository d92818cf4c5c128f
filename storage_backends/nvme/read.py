"""Plans reads of blocks that lie near each other, and says how to verify what they bring."""

import errno
import logging
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ucm import _native
from ucm.base.arrays import Grid, Int64s, Mask, Tags, round_up, spans
from ucm.base.sizes import KIB, MIB
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import SECTOR_BYTES, Segment, cell_bytes, cell_tags
from ucm.storage_backends.nvme.region import Region

_log = logging.getLogger(__name__)

BUFFER_BYTES = 2 * MIB + 64 * KIB  # two layers of a full segment, with their trailers
MAX_SPAN_BYTES = BUFFER_BYTES - 2 * SECTOR_BYTES  # leaves room to align both ends
MAX_GAP_BYTES = 64 * KIB  # reading over a gap this small is cheaper than a second request

_FIRST_READ_BYTES = MIB  # smaller requests do not fill a drive
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Check(NamedTuple):
    """What cells must carry. Running it clears `intact` for each block with a cell that fails."""

    tags: Grid
    cell_bytes: int
    intact: Mask


class ReadBuffer(Protocol):
    """Memory that one thread reads into, on the host or on a GPU. Each read overwrites the last."""

    def read(self, region: Region, offset: int, length: int) -> range:
        """Reads whole sectors as far as the file goes, and returns the addresses that were filled."""

    def check(self, cells: Grid, check: Check) -> None: ...


class HostReadBuffer:
    def __init__(self) -> None:
        self.mapping = Mapping(BUFFER_BYTES)

    def fit(self, size_bytes: int) -> None:
        if size_bytes > self.mapping.size_bytes:
            self.mapping = Mapping(round_up(size_bytes, BUFFER_BYTES))

    def read(self, region: Region, offset: int, length: int) -> range:
        self.fit(length)
        read_bytes = region.read_into(self.mapping.array[:length], offset)
        return range(self.mapping.address, self.mapping.address + read_bytes)

    def check(self, cells: Grid, check: Check) -> None:
        _native.check_cells(cells, check)


class Cells(NamedTuple):
    """What a read left in a buffer, not verified yet. Each cell starts with its page."""

    addresses: Grid
    check: Check
    buffer: ReadBuffer

    def verify(self) -> Mask:
        if self.check.intact.any():
            self.buffer.check(self.addresses, self.check)
        return self.check.intact


class Run:
    """Blocks of one segment that lie close enough together for one read to cover a layer of them."""

    def __init__(self, region: Region, segment: Segment, slots: Int64s, tags: Tags, positions: Int64s) -> None:
        """`slots` ascend. `positions` has each block's place in the caller's list."""
        self.region = region
        self.segment = segment
        self.slots = slots
        self.tags = tags
        self.positions = positions
        self._cell_bytes = cell_bytes(segment.family)
        self._layer_bytes = segment.layer_bytes
        self._first_cell = segment.cells_offset + int(slots[0]) * self._cell_bytes
        self._span_bytes = int(slots[-1] - slots[0] + 1) * self._cell_bytes
        layers = np.arange(segment.family.layers)
        self._offsets = Grid(layers * self._layer_bytes, (slots - slots[0]) * self._cell_bytes)
        self._cell_tags = cell_tags(tags, layers)

    def reads(self, layers: range) -> Iterator[range]:
        """The layers of each read. One read takes several where little lies between them."""
        if self._layer_bytes - self._span_bytes > MAX_GAP_BYTES:
            return spans(layers, 1, 1)
        return spans(layers, _FIRST_READ_BYTES // self._layer_bytes, MAX_SPAN_BYTES // self._layer_bytes)

    def read(self, layers: range, buffer: ReadBuffer) -> Cells:
        start = (self._first_cell + layers.start * self._layer_bytes) // SECTOR_BYTES * SECTOR_BYTES
        length = self._first_cell + layers[-1] * self._layer_bytes + self._span_bytes - start
        try:
            filled = buffer.read(self.region, start, round_up(length, SECTOR_BYTES))
        except OSError as error:
            if error.errno in _NOT_THE_FILES_FAULT:
                raise
            _log.debug("cannot read %s: %s", self.region.path, error)
            filled = range(0)
        by_layer = self._offsets.by_layer[layers.start : layers.stop] + (filled.start + self._first_cell - start)
        cells = Grid(by_layer, self._offsets.by_block)
        # Beyond a cut, the buffer still holds what an earlier read left.
        intact = cells.by_block <= filled.stop - int(by_layer[-1]) - self._cell_bytes
        return Cells(cells, Check(self._cell_tags.layers(layers), self._cell_bytes, intact), buffer)
