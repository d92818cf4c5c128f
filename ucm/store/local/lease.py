"""A load's hold on this process's own tiers."""

from collections.abc import Sequence

import numpy as np

from ucm.base.arrays import NO_ROW, Keys, Rows
from ucm.base.family import Family
from ucm.storage_backends.nvme.read import Run
from ucm.store.books.index import DISK, HOST
from ucm.store.books.memory_tier import Slots
from ucm.store.local.tiers import Tiers
from ucm.store.source import Lease
from ucm.transfer.plan import Part


class TierLease(Lease):
    """Holds each of the leading stored blocks in the fastest of the `reachable` tiers that has it."""

    def __init__(
        self,
        tiers: Tiers,
        family: Family,
        keys: Keys,
        reachable: int,
        is_counted: bool = True,
        layers: range = range(0),
    ) -> None:
        self._reads_all_layers = len(layers) == family.layers
        self._is_counted = is_counted
        self._tiers = tiers
        self._family = family
        self._held: list[Slots] = []
        with tiers.lock:
            tiers.expire()
            self._rows, fastest = tiers.index.stored_prefix(family, keys, reachable)
            self.stop = left = len(self._rows)
            tiers.touch(self._rows)
            for bit, tier in tiers.memory.items():
                if left and len(here := (fastest == bit).nonzero()[0]):
                    self._held.append(tier.hold(family, here, self._rows[here]))
                    left -= len(here)
            if tiers.disk and left:
                here = (fastest == DISK).nonzero()[0]
                tiers.index.pin(self._rows[here])
                self.runs = tiers.disk.tier.hold(here, self._rows[here])
        self.in_memory = [slots.packed() for slots in self._held]

    def end(self, intact: int) -> None:
        tiers = self._tiers
        with tiers.lock:
            if tiers.disk and self.runs and self._reads_all_layers:
                read = np.concatenate([run.positions for run in self.runs])
                tiers.disk.tier.trust(self._rows[read[read < intact]])
            if not self._is_counted:
                intact = 0
            for slots in self._held:
                slots.tier.release(slots)
                blocks = len(slots) if intact >= self.stop else np.count_nonzero(slots.positions < intact)
                tiers.counters.count_load(slots.tier.name, self._family, int(blocks))
            if self.runs:
                self._end_runs(intact)
            tiers.lock.notify_all()

    def _end_runs(self, intact: int) -> None:
        tiers, disk = self._tiers, self._tiers.disk
        assert disk is not None
        damaged: list[Run] = [run for run in self.runs if not run.intact.all()]
        for run in damaged:
            disk.tier.drop_damaged(run, self._rows[run.positions[~run.intact]])
        if damaged:
            disk.writer.wake()
        disk.tier.release(self.runs)
        positions = np.concatenate([run.positions for run in self.runs])
        tiers.counters.count_load("disk", self._family, int(np.count_nonzero(positions < intact)))
        tiers.index.unpin(self._rows[positions])


class Promotion:
    """Room in the faster tiers for blocks that a load brings from slower ones. It never waits for room."""

    def __init__(
        self,
        tiers: Tiers,
        part: Part,
        leases: Sequence[Lease],
        into: int,
        deletions: int,
        most_blocks: int | None = None,
    ) -> None:
        family, keys = part.family, part.keys[: leases[-1].stop]
        is_read = np.ones(len(keys), np.bool_)  # only reads fill the host tier's rooms
        for lease in leases:
            for blocks in lease.in_memory:
                is_read[blocks.positions] = False
        self._deletions = deletions
        self._tiers = tiers
        self._family = family
        self._owner = part.owner
        self._reserved: list[Slots] = []
        index = tiers.index
        with tiers.lock:
            self._rows: Rows = index.pin_keys(keys)
            tiers.note_use(self._rows)
            lacking = np.sort(np.unique(self._rows, return_index=True)[1])
            for bit, tier in tiers.memory.items():
                if bit & into:
                    if bit == HOST:
                        lacking = lacking[is_read[lacking]]
                    lacking = lacking[~index.is_in(self._rows[lacking], bit)][:most_blocks]
                    if len(lacking):
                        self._reserved.append(tiers.reserve(tier, family, lacking, self._rows[lacking]))
        self.blocks = max(map(len, self._reserved), default=0)
        # For each tier, by position: the address of a block's new place there, or 0.
        self.places = {slots.tier.bit: np.zeros(len(keys), np.int64) for slots in self._reserved}
        for slots in self._reserved:
            self.places[slots.tier.bit][slots.positions] = slots.packed().addresses
        if self.blocks:
            tiers.learn_soon()

    def end(self, intact: int) -> None:
        """The room was filled for the `intact` leading blocks."""
        tiers, index = self._tiers, self._tiers.index
        parents = np.full(len(self._rows), NO_ROW, np.int32)
        if self._family.is_chained:
            parents[1:] = self._rows[:-1]
        if self.blocks:
            tiers.demand.settle()
        with tiers.lock:
            if self._deletions != tiers.deletions:  # a key may now stand for other bytes than those that were read
                intact = 0
            for slots in self._reserved:
                wanted = (slots.positions < intact) & index.are_of(slots.rows, self._family)
                index.own(slots.rows[wanted], self._owner)
                index.describe(slots.rows[wanted], parents[slots.positions[wanted]], self._family)
                tiers.counters.add("promoted_blocks", len(tiers.publish(slots, wanted)))
            tiers.unpin(self._rows)
