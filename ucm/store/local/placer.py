"""Finds room for a save, a batch of blocks at a time."""

from typing import NamedTuple, Protocol

from ucm.base.arrays import Packed
from ucm.store.disk.write_behind import segment_blocks
from ucm.store.local.placement import Placement
from ucm.store.local.tiers import Tiers
from ucm.store.request import Part
from ucm.transfer.gate import Gate


class Room(NamedTuple):
    part: Part
    blocks: Packed


class Placer(Protocol):
    """Each `reserve` is followed by copies into its rooms, and then by `publish` or `release`."""

    def reserve(self, waiting_since: float | None) -> list[Room] | None:
        """Room for the next missing blocks: none if all are stored, and None if they find no room in time.

        With no time given, it takes what there is without waiting, for as many blocks as it can.
        """

    def publish(self) -> None: ...

    def release(self) -> None: ...


class TierPlacer:
    """Places blocks in this process's own tiers. All layer groups appear together."""

    def __init__(self, tiers: Tiers, parts: list[Part], reachable: int, gate: Gate, timeout_s: float) -> None:
        self._tiers = tiers
        self._gate = gate
        self._timeout_s = timeout_s
        self._placements = [Placement(tiers, part, reachable) for part in parts]
        block_bytes = sum(part.family.block_bytes for part in parts)
        fitting_blocks = max(1, self._placements[0].tier.size_bytes // block_bytes)
        self.ahead_blocks = -(-fitting_blocks // 2)  # a slow forward pass must leave room for other saves
        # A segment's worth at a time, so that the disk writes one while the next is copied.
        self._batch_blocks = min(fitting_blocks, *(segment_blocks(part.family) for part in parts))

    def reserve(self, waiting_since: float | None) -> list[Room] | None:
        ahead, progress_at = waiting_since is None, waiting_since or 0.0
        self._tiers.demand.settle()
        with self._tiers.lock:
            while pending := [placement for placement in self._placements if placement.is_pending()]:
                stop = min(each.next_position() for each in pending) + (
                    self.ahead_blocks if ahead else self._batch_blocks
                )
                if sum(placement.reserve(stop) for placement in pending) or ahead:
                    return [Room(each.part, slots.packed()) for each in pending for slots in each.reserved]
                if not self._gate.is_open or not pending[0].wait_for_room(progress_at, self._timeout_s):
                    return None
        for placement in [] if ahead else self._placements:
            placement.wait_until_unstaged(progress_at, self._timeout_s, self._gate)
        return []

    def publish(self) -> None:
        with self._tiers.lock:
            for placement in self._placements:
                placement.publish()

    def release(self) -> None:
        for placement in self._placements:
            placement.release()
