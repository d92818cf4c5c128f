"""Bounds the room in the arena that clients have, since none can be taken back from one that stalls."""

from ucm.base.family import Family
from ucm.store.books.memory_tier import MemoryTier

# Of the arena: how much may be with clients, all together, after a load or a layered save has got its room.
_LOAD_SHARE = 7 / 8
_AHEAD_SHARE = 1 / 2
_BATCH_SHARE = 1 / 4  # of what no client has


class Rooms:
    """Each room leaves a part of the arena to the next."""

    def __init__(self, tier: MemoryTier) -> None:
        self._tier = tier
        self._bytes_by_holder: dict[object, int] = {}

    def blocks_for_load(self, family: Family) -> int:
        return self._blocks_up_to(_LOAD_SHARE, family)

    def blocks_ahead(self, family: Family) -> int:
        """The save copies the rest after its commit."""
        return self._blocks_up_to(_AHEAD_SHARE, family)

    def blocks_for_batch(self, family: Family) -> int:
        return max(1, self.blocks_ahead(family), int(self._blocks_up_to(1, family) * _BATCH_SHARE))

    def lend(self, holder: object, family: Family, blocks: int) -> None:
        self._bytes_by_holder[holder] = blocks * family.block_bytes

    def take_back(self, holder: object) -> None:
        self._bytes_by_holder.pop(holder, None)

    def _blocks_up_to(self, share: float, family: Family) -> int:
        left_bytes = int(self._tier.size_bytes * share) - sum(self._bytes_by_holder.copy().values())
        return max(0, left_bytes // family.block_bytes)
