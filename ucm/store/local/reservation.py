"""A save's room in this process's own tiers."""

from ucm.store.disk.write_behind import segment_blocks
from ucm.store.local.placement import Placement
from ucm.store.local.tiers import Tiers
from ucm.store.source import Room
from ucm.transfer.gate import Gate
from ucm.transfer.plan import Part


class TierReservation:
    """All layer groups appear together."""

    def __init__(self, tiers: Tiers, parts: list[Part], reachable: int, gate: Gate) -> None:
        self._tiers = tiers
        self._gate = gate
        self._timeout_s = tiers.settings.save_timeout_s
        self._placements = [Placement(tiers, part, reachable) for part in parts]
        block_bytes = sum(part.family.block_bytes for part in parts)
        fitting_blocks = max(1, self._placements[0].tier.size_bytes // block_bytes)
        self.ahead_blocks = -(-fitting_blocks // 2)  # a slow forward pass must leave room for other saves
        # A segment's worth at a time, so that the disk writes one while the next is copied.
        self._batch_blocks = min(fitting_blocks, *(segment_blocks(part.family) for part in parts))

    def take(self, waiting_since: float | None) -> list[Room] | None:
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
