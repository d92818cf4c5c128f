"""A save's room in this process's own tiers."""

import sys
import time

import numpy as np

from ucm.base.arrays import Rows
from ucm.store.disk.write_behind import segment_blocks
from ucm.store.local.outbox import HasArrived
from ucm.store.local.placement import Placement
from ucm.store.local.tiers import Tiers
from ucm.store.source import Room
from ucm.transfer.gate import Gate
from ucm.transfer.plan import Part

_LOOK_EVERY_S = 0.05  # a save that starts to wait notifies nobody


class TierReservation:
    """All layer groups appear together.

    A save waits for the remotes only where they are the one place for its blocks: with no disk, and a host tier that
    is absent or shorter than the chain. It then flows through the arena, and its latest blocks leave once uploaded.
    """

    def __init__(self, tiers: Tiers, parts: list[Part], reachable: int, gate: Gate) -> None:
        self._tiers = tiers
        self._gate = gate
        self._timeout_s = tiers.settings.save_timeout_s
        self._placements = [Placement(tiers, part, reachable) for part in parts]
        self._tier = self._placements[0].tier
        block_bytes = sum(part.family.block_bytes for part in parts)
        fitting_blocks = max(1, self._tier.size_bytes // block_bytes)
        self._ahead_blocks = -(-fitting_blocks // 2)  # a slow forward pass must leave room for other saves
        # A segment's worth at a time, so that the disk writes one while the next is copied.
        self._batch_blocks = min(fitting_blocks, *(segment_blocks(part.family) for part in parts))
        self._uploads: list[HasArrived] = []
        self._uploaded_rows: dict[Placement, Rows] = {}
        self._flows = self._needs_remotes(parts)
        if self._flows:
            with tiers.lock:
                self._tier.busy_slots += 1  # its pins are room that it will give back

    def take(self, waiting_since: float | None, most_blocks: int = sys.maxsize) -> list[Room] | None:
        self._tiers.demand.settle()
        with self._tiers.lock:
            if waiting_since is None:
                self._reserve(min(most_blocks, self._ahead_blocks))
                return self._rooms()
            has_made_way = False
            while any(placement.is_pending() for placement in self._placements):
                if self._reserve(min(most_blocks, self._batch_blocks)):
                    return self._rooms()
                if self._uploads and not has_made_way:
                    has_made_way = self._await_uploads(waiting_since)
                    if not has_made_way:
                        return None
                    self._make_way()
                elif not self._wait_for_room(waiting_since):
                    return None
            if self._uploads and not self._tiers.settings.host_size:
                self._await_uploads(waiting_since)
        for placement in self._placements:
            placement.wait_until_unstaged(waiting_since, self._timeout_s, self._gate)
        return []

    def publish(self) -> None:
        tiers = self._tiers
        with tiers.lock:
            for placement in self._placements:
                rows = placement.publish()
                if tiers.outbox and len(rows):
                    has_arrived = tiers.outbox.add(placement.part.family, tiers.index.keys[rows])
                    if self._flows:
                        self._uploads.append(has_arrived)
                        self._uploaded_rows[placement] = np.append(self._uploaded_rows.get(placement, rows[:0]), rows)

    def release(self) -> None:
        with self._tiers.lock:
            if self._flows:
                self._flows = False
                self._tier.busy_slots -= 1
            for placement in self._placements:
                placement.release()

    def _needs_remotes(self, parts: list[Part]) -> bool:
        outbox, settings = self._tiers.outbox, self._tiers.settings
        if not outbox or self._tiers.disk:
            return False
        if not (settings.host_size or settings.gpu_size):
            return True
        chain_bytes = sum(len(part.keys) * part.family.block_bytes for part in parts)
        return chain_bytes > settings.host_size and not outbox.is_behind

    def _reserve(self, blocks: int) -> bool:
        pending = [placement for placement in self._placements if placement.is_pending()]
        stop = min((placement.next_position() for placement in pending), default=0) + blocks
        return sum(placement.reserve(stop) for placement in pending) > 0

    def _rooms(self) -> list[Room]:
        return [Room(each.part, slots.packed()) for each in self._placements for slots in each.reserved]

    def _wait_for_room(self, progress_at: float) -> bool:
        tier = self._tier
        pending = next((placement for placement in self._placements if placement.is_pending()), None)
        if pending is None:
            return True
        if not self._gate.is_open:
            return False
        tier.waiting_saves += 1
        try:
            return pending.wait_for_room(progress_at, self._timeout_s, self._flows)
        finally:
            tier.waiting_saves -= 1

    def _await_uploads(self, progress_at: float) -> bool:
        """Whether all have arrived. Saves that a local tier can take do not wait behind it."""
        outbox, settings = self._tiers.outbox, self._tiers.settings
        assert outbox is not None
        has_local_tier = settings.host_size or settings.gpu_size
        while None in (outcomes := [has_arrived() for has_arrived in self._uploads]):
            left_s = max(progress_at, outbox.progress_at) + self._timeout_s - time.monotonic()
            if left_s <= 0 or not self._gate.is_open or (has_local_tier and self._tier.waiting_saves):
                return False
            self._tiers.lock.wait(min(left_s, _LOOK_EVERY_S))
        self._uploads = []
        return all(outcomes)

    def _make_way(self) -> None:
        for placement, rows in self._uploaded_rows.items():
            self._tier.drop(rows[-self._batch_blocks :])
            self._uploaded_rows[placement] = rows[: -self._batch_blocks]
