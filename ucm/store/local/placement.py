"""Finds room in the tiers for one layer group's part of a save."""

import math
import time

import numpy as np

from ucm.base.arrays import NO_ROW, Rows, leading
from ucm.base.owners import UNKNOWN_OWNER
from ucm.store.books.index import DISK, GPU, HOST
from ucm.store.books.memory_tier import Slots
from ucm.store.local.tiers import Tiers
from ucm.transfer.gate import Gate
from ucm.transfer.plan import Part


class Placement:
    """All the blocks are pinned until `release`, so a chain never evicts its own head to store its tail.

    Positions in the arguments count from the start of the call.
    """

    def __init__(self, tiers: Tiers, part: Part, reachable: int) -> None:
        parent = part.parent
        self.part = part
        self.tier = tiers.memory.get(HOST) or tiers.memory[GPU]
        self.reserved: list[Slots] = []
        self._tiers = tiers
        self._stored_in = HOST | DISK if self.tier.bit == HOST else GPU
        self._pool = tiers.memory.get(GPU) if reachable & GPU and self.tier.bit == HOST else None
        self._next = 0  # blocks before this one are stored or reserved
        self._has_doubts = False
        with tiers.lock:
            self._pinned = tiers.index.pin_keys(part.keys if parent is None else np.vstack([parent, part.keys]))
            self._rows: Rows = self._pinned[len(self._pinned) - len(part.keys) :]
            tiers.touch(self._rows)
            self._name_ownerless()
            if tiers.outbox and (stored := tiers.index.is_in(self._rows, self._stored_in)).any():
                tiers.outbox.add_if_lacking(part.family, part.keys[stored])
            if tiers.disk:  # the disk may have evicted, or failed to write, blocks that the host still has
                own = self._rows[tiers.index.are_of(self._rows, part.family)]
                tiers.disk.writer.queue(part.family, own, just_published=False)
                tiers.disk.tier.confirm(own)
                if len(doubted := own[tiers.disk.tier.are_doubted(own)]):
                    self._has_doubts = True
                    tiers.disk.writer.verify_soon(part.family, doubted)
        self._parents = np.full(len(self._rows), NO_ROW, np.int32)
        if part.family.is_chained:
            self._parents[int(parent is None) :] = self._pinned[:-1]

    def is_pending(self) -> bool:
        return self.next_position() < self.part.first + len(self._rows)

    def next_position(self) -> int:
        """Of the first block that is neither stored nor reserved."""
        with self._tiers.lock:
            self._next += leading(
                self._tiers.index.is_in(self._rows[self._next : self._first_doubt()], self._stored_in)
            )
        return self.part.first + self._next

    def reserve(self, stop: int) -> int:
        """Reserves room for missing blocks before `stop`, in order. Returns how many blocks it got past."""
        with self._tiers.lock:
            index, start = self._tiers.index, self._next
            stop = max(start, min(stop - self.part.first, self._first_doubt()))
            missing = start + np.flatnonzero(~index.is_in(self._rows[start:stop], self._stored_in))
            slots = self._tiers.reserve(self.tier, self.part.family, missing, self._rows[missing])
            self._next = int(missing[len(slots)]) if len(slots) < len(missing) else stop
            if len(slots):
                self.reserved.append(slots)
                if self._pool:
                    lacking = slots[~index.is_in(slots.rows, GPU)]
                    self.reserved.append(self._pool.reserve(lacking.family, lacking.positions, lacking.rows))
            return self._next - start

    def publish(self) -> Rows:
        """Returns the new blocks. Needs the lock, which the caller holds across all groups so they appear together."""
        new_rows = self._rows[:0]
        index, writer = self._tiers.index, self._tiers.disk and self._tiers.disk.writer
        for slots in self.reserved:
            if slots.tier is self.tier:
                index.own(slots.rows, self.part.owner)
                index.describe(slots.rows, self._parents[slots.positions], slots.family)
                # Another save of the same prefix may have been faster.
                new = self._tiers.publish(
                    slots, ~index.is_in(slots.rows, self._stored_in) & index.are_of(slots.rows, slots.family)
                )
                self._tiers.counters.add("saved_blocks", len(new))
                new_rows = np.append(new_rows, new.rows)
                if writer:  # last, since it drops from staging what the write budget refuses
                    writer.queue(slots.family, new.rows, just_published=True)
            else:
                self._tiers.publish(slots, index.tiers[slots.rows] != 0)
        self.reserved = []
        self._tiers.lock.notify_all()
        return new_rows

    def wait_for_room(self, progress_at: float, timeout_s: float, flows_to_remotes: bool) -> bool:
        """Needs the lock. False at the deadline, and at once if no wait can help."""
        tiers, family = self._tiers, self.part.family
        limit_bytes = math.inf if tiers.disk or flows_to_remotes else self.tier.size_bytes
        if (self._next + 1) * family.block_bytes > min(
            limit_bytes, tiers.quotas.limits_bytes.get(family.tenant, math.inf)
        ):
            return False  # the chain's own head is in the way
        moving_slots = self.tier.busy_slots - self.tier.stalled_slots - int(flows_to_remotes)  # that one is its own
        return moving_slots > 0 and self._wait(progress_at, timeout_s)

    def wait_until_unstaged(self, progress_at: float, timeout_s: float, gate: Gate) -> None:
        """Staging is not a tier: a block is stored only when the disk has taken it."""
        with self._tiers.lock:
            while self._tiers.is_staging and gate.is_open and self._tiers.index.is_in(self._rows, HOST).any():
                if not self._wait(progress_at, timeout_s):
                    return

    def release(self) -> None:
        with self._tiers.lock:
            for slots in self.reserved:
                self._tiers.publish(slots, np.zeros(len(slots), np.bool_))
            self.reserved = []
            if self._tiers.is_staging and self._tiers.disk:
                # After a timeout or a cancel, the save counts blocks that the disk may yet refuse.
                staged = self._tiers.index.tiers[self._rows] & (HOST | DISK) == HOST
                self._tiers.disk.writer.refusals.add(self.part.family, self.part.keys[staged])
            self._tiers.unpin(self._pinned)

    def _name_ownerless(self) -> None:
        index, disk = self._tiers.index, self._tiers.disk
        ownerless = self._rows[index.owners[self._rows] == UNKNOWN_OWNER]
        if len(ownerless) and self.part.owner != UNKNOWN_OWNER:
            index.own(ownerless, self.part.owner)
            if disk:
                disk.tier.mark_outdated(ownerless[disk.tier.has(ownerless)])

    def _first_doubt(self) -> int:
        """A block from before the opening is neither skipped nor written again until the disk has read it."""
        tiers = self._tiers
        if not (self._has_doubts and tiers.disk):
            return len(self._rows)
        are_doubted = tiers.disk.tier.are_doubted(self._rows) & tiers.index.are_of(self._rows, self.part.family)
        return leading(~are_doubted)

    def _wait(self, progress_at: float, timeout_s: float) -> bool:
        if self._tiers.disk:  # a long queue in front of a working disk is no stall
            progress_at = max(progress_at, self._tiers.disk.io.progress_at)
        left_s = progress_at + timeout_s - time.monotonic()
        if left_s > 0:
            self._tiers.lock.wait(left_s)
        return left_s > 0
