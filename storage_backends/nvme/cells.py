"""Pages with their checksums, as a disk, a socket or a remote has them."""

from typing import NamedTuple

import numpy as np

from ucm import _native
from ucm.base.arrays import Bytes, Grid, Mask
from ucm.base.family import Family
from ucm.storage_backends.nvme.format import TRAILER_BYTES, cell_bytes


class Cells(NamedTuple):
    """Addresses, or offsets in a file. A check clears `intact` for each block with a cell that fails."""

    pages: Grid
    trailers: Grid
    tags: Grid
    page_bytes: int
    intact: Mask

    @classmethod
    def at(cls, addresses: Grid, tags: Grid, family: Family) -> "Cells":
        """With each trailer right behind its page."""
        trailers = Grid(addresses.by_layer + (cell_bytes(family) - TRAILER_BYTES), addresses.by_block)
        return cls(addresses, trailers, tags, family.page_bytes, np.ones(len(addresses.by_block), np.bool_))

    def layers(self, chosen: range) -> "Cells":
        pages, trailers, tags = (grid.layers(chosen) for grid in (self.pages, self.trailers, self.tags))
        return Cells(pages, trailers, tags, self.page_bytes, self.intact)


def sealed(buffer: Bytes, pages: Grid, tags: Grid, family: Family) -> Bytes:
    """The pages as cells, at the start of the buffer."""
    return buffer[: _native.seal_cells(buffer, pages, tags, family.page_bytes)]
