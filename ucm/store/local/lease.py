"""A load's hold on this process's own tiers."""

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Keys, Rows, leading
from ucm.base.family import Family
from ucm.storage_backends.nvme.read import Run
from ucm.store.books.memory_tier import Slots
from ucm.store.lease import Lease
from ucm.store.local.tiers import Tiers


class TierLease(Lease):
    """Holds each of the leading stored blocks in the fastest of the `reachable` tiers that has it."""

    def __init__(self, tiers: Tiers, family: Family, keys: Keys, reachable: int, is_counted: bool = True) -> None:
        super().__init__()
        self._is_counted = is_counted
        self._tiers = tiers
        self._held: list[Slots] = []
        index = tiers.index
        with tiers.lock:
            tiers.expire()
            rows = index.find(keys)
            self._rows = rows = rows[: leading(index.is_in(rows, reachable) & index.are_of(rows, family))]
            index.pin(rows)
            tiers.touch(rows)
            left = np.arange(len(rows))
            for bit, tier in tiers.memory.items():
                if bit & reachable and (here := index.is_in(rows[left], bit)).any():
                    self._held.append(tier.hold(family, left[here], rows[left[here]]))
                    left = left[~here]
            if tiers.disk and len(left):
                self.runs = tiers.disk.tier.hold(left, rows[left])
        self.count = len(rows)
        self.in_memory = [slots.packed() for slots in self._held]
        self._family = family

    def report_damage(self, run: Run, positions: Int64s) -> None:
        assert self._tiers.disk is not None
        with self._tiers.lock:
            self._tiers.disk.tier.drop_damaged(run, self._rows[positions])
        self._tiers.disk.writer.wake()

    def end(self, intact: int) -> None:
        tiers, intact = self._tiers, intact * self._is_counted
        with tiers.lock:
            for slots in self._held:
                slots.tier.release(slots)
                tiers.counters.count_load(slots.tier.name, self._family, int((slots.positions < intact).sum()))
            if tiers.disk and self.runs:
                tiers.disk.tier.release(self.runs)
                positions = np.concatenate([run.positions for run in self.runs])
                tiers.counters.count_load("disk", self._family, int((positions < intact).sum()))
            tiers.unpin(self._rows)


class Promotion:
    """Room in the faster tiers for blocks that a load brings from slower ones."""

    def __init__(self, tiers: Tiers, family: Family, keys: Keys, into: int, deletions: int) -> None:
        self._deletions = deletions
        self._tiers = tiers
        self._family = family
        self._reserved: list[Slots] = []
        index = tiers.index
        with tiers.lock:
            self._rows: Rows = index.pin_keys(keys)
            tiers.note_use(self._rows)
            lacking = np.sort(np.unique(self._rows, return_index=True)[1])
            for bit, tier in tiers.memory.items():
                if bit & into:
                    lacking = lacking[~index.is_in(self._rows[lacking], bit)]
                    if len(lacking):
                        self._reserved.append(tiers.reserve(tier, family, lacking, self._rows[lacking]))
        self._parents = np.append(NO_ROW, self._rows[:-1] * family.is_chained).astype(np.int32)
        # For each tier: the address of each block's new place there, or 0.
        self.targets = {slots.tier.bit: np.zeros(len(keys), np.int64) for slots in self._reserved}
        for slots in self._reserved:
            self.targets[slots.tier.bit][slots.positions] = slots.packed().addresses

    def end(self, intact: int, filled: int) -> None:
        """`filled` names the tiers whose room was filled for the `intact` leading blocks."""
        tiers, index = self._tiers, self._tiers.index
        if self._reserved:
            tiers.demand.settle()
        with tiers.lock:
            for slots in self._reserved:
                # After a deletion, a key may stand for other bytes than those that were read.
                wanted = (slots.positions < intact) & bool(
                    slots.tier.bit & filled and self._deletions == tiers.deletions
                )
                wanted &= index.are_of(slots.rows, self._family)
                index.describe(slots.rows[wanted], self._parents[slots.positions[wanted]], self._family)
                tiers.counters.add("promoted_blocks", len(tiers.publish(slots, wanted)))
            tiers.unpin(self._rows)
