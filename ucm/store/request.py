"""The arguments of a load or save, checked and split by layer group."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from ucm.arrays import Int64s, Keys
from ucm.sizes import MIB
from ucm.storage_backends.family import Family
from ucm.store.memory_tier import Slots
from ucm.transfer.device import Stream
from ucm.transfer.pages import GroupPages

# Handing a step to a thread costs about 50 us, and copying this much about ten times that.
_STEP_BYTES = 4 * MIB


@dataclass(frozen=True)
class Part:
    """One group's share of a transfer. A window group's may start after the first block of the call."""

    family: Family
    layers: tuple[int, ...]  # the spec's numbers of the group's layers
    window_blocks: int
    pages: GroupPages | None  # None for a prefetch
    first: int
    keys: Keys
    page_ids: Int64s

    def own_layers(self, layers: range) -> range:
        """The same layers, counted within the group."""
        return range(
            bisect.bisect_left(self.layers, layers.start), bisect.bisect_left(self.layers, layers.stop)
        )

    def copy(self, stream: Stream, layers: range, positions: Int64s, packed: Int64s, to_pages: bool) -> None:
        """Between the pages of the blocks at `positions` and the addresses in `packed`, [layers, blocks]."""
        if self.pages and len(positions):
            for table in self.pages.tables(layers, self.page_ids[positions], packed, to_pages):
                stream.copy(table)


def tiles(slots: Slots, layers: range) -> Iterator[tuple[range, Slots]]:
    """Cuts a copy into steps: several small layers together, or part of a large one."""
    step_pages = max(1, _STEP_BYTES // slots.family.page_bytes)
    parts = [slots[start : start + step_pages] for start in range(0, len(slots), step_pages)]
    for some_layers in spans(layers, step_pages // max(1, len(slots))):
        for part in parts:
            yield some_layers, part


def spans(layers: range, length: int) -> Iterator[range]:
    length = max(1, length)
    return (layers[start : start + length] for start in range(0, len(layers), length))
