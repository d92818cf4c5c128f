"""Groups blocks that lie near each other, so that one read brings a layer of them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Int64s, Mask, Tags
from ucm.base.sizes import KIB, MIB, SECTOR_BYTES
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.format import Segment, cell_bytes, cell_tags
from ucm.storage_backends.nvme.region import Region

BUFFER_BYTES = 2 * MIB + 64 * KIB  # a layer of a full segment of 16 layers, with its trailers
MAX_SPAN_BYTES = BUFFER_BYTES - 2 * SECTOR_BYTES  # leaves room to align both ends
MAX_GAP_BYTES = 64 * KIB  # reading over a gap this small is cheaper than a second request

_READ_BYTES = MIB + 64 * KIB  # smaller requests do not fill a drive, and larger ones leave more to check at the end


class Run(NamedTuple):
    """Blocks of one segment."""

    region: Region
    segment: Segment
    slots: Int64s  # ascending
    tags: Tags
    positions: Int64s  # of each block, in the caller's list
    intact: Mask  # reads clear it for the blocks that are damaged

    @classmethod
    def of(cls, region: Region, segment: Segment, slots: Int64s, tags: Tags, positions: Int64s) -> "Run":
        return cls(region, segment, slots, tags, positions, np.ones(len(slots), np.bool_))

    def cells(self) -> Cells:
        """By their offsets in the file."""
        family = self.segment.family
        tags = cell_tags(self.tags, np.arange(family.layers))
        return Cells(*self.segment.offsets_of(self.slots), tags, family.page_bytes, self.intact)

    def layers_per_read(self) -> int:
        """One read takes several layers where little lies between them."""
        layer_bytes = self.segment.layer_bytes
        span_bytes = int(self.slots[-1] - self.slots[0] + 1) * cell_bytes(self.segment.family)
        if layer_bytes - span_bytes > MAX_GAP_BYTES:
            return 1
        return max(1, _READ_BYTES // layer_bytes)

    def split(self, kinds: Mask) -> Iterator["Run"]:
        """Into runs whose blocks are all of one kind. They share this one's `intact`."""
        for part in parts_between(kinds[1:] != kinds[:-1]):
            yield Run(
                self.region, self.segment, self.slots[part], self.tags[part], self.positions[part], self.intact[part]
            )


def parts_between(breaks: Mask) -> list[slice]:
    """The parts of a list that has a break behind item i where `breaks[i]` is true."""
    bounds = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]
