"""Makes room on a drive. The policy picks the blocks that go; this picks the region, and saves the rest of it."""

import contextlib
import errno
import logging
import math
import threading

import numpy as np

from ucm.base.arrays import Rows
from ucm.base.family import Family
from ucm.base.metrics import Counters
from ucm.base.sizes import MIB, SECTOR_BYTES, format_size
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.drive import Drive
from ucm.storage_backends.nvme.format import MAX_SEGMENT_BLOCKS, Segment
from ucm.store.books.index import BlockIndex
from ucm.store.disk.io import DiskIO
from ucm.store.disk.tier import Ledger

_log = logging.getLogger(__name__)

# A region is worth emptying when the share of it that must be rewritten is at most this many times the share
# of the drive that is dead. So a drive that is written in a circle moves nothing and stays full, and one with
# hot blocks in every region gives up at most a quarter of its space to keep the rewriting bounded.
_REWRITE_PER_DEAD_SHARE = 3
_MAX_LIVE_SHARE = 0.8
_REGIONS_IN_TURNOVER = 4

_ROOM_SHARE = 0.9  # of the free space, for survivors; the rest is for their headers
_MOVE_BYTES = 16 * MIB


class Reclaimer:
    def __init__(
        self, io: DiskIO, index: BlockIndex, lock: threading.Condition, counters: Counters, timeout_s: float
    ) -> None:
        self._io = io
        self._tier = io.tier
        self._index = index
        self._lock = lock
        self._counters = counters
        self._timeout_s = timeout_s

    def has_free_region(self, drive: Drive, family: Family) -> bool:
        """One more region is always kept free, for the survivors of the next one that is reclaimed."""
        return drive.free_bytes >= drive.region_bytes_for(family) + drive.region_bytes

    def free_region_quickly(self, drive: Drive, family: Family) -> bool:
        """Frees a region if that takes no moving and no waiting, so writes may be in flight. True if one is free."""
        while not self.has_free_region(drive, family):
            with self._lock:
                ledger = self._choose(drive, math.inf)
                if not ledger or ledger.live_bytes:
                    return False
            self._io.retire(ledger, keep_file=True)
        return True

    def make_room(self, drive: Drive, family: Family) -> bool:
        """Sees that the active region can take a block. False if all that the drive holds must stay."""
        # Regions from a larger budget, or of huge blocks, can hold more survivors than there is room for.
        # If moving gains nothing, the second turn evicts until whole regions are empty.
        for room_share in (_ROOM_SHARE, 0):
            for _ in range(len(drive.regions) + 2):
                if self.has_room(drive, family):
                    return True
                if not drive.room_for(family):
                    drive.seal()
                if self.has_free_region(drive, family):
                    drive.start_region(drive.region_bytes_for(family), Segment(family, 0, 1).end)
                elif not self._reclaim_one(drive, room_share * max(0, drive.free_bytes)):
                    break
        return self.has_room(drive, family)

    def has_room(self, drive: Drive, family: Family) -> bool:
        # The index grows with each segment, and may eat into the free region.
        return drive.room_for(family) > 0 and drive.free_bytes >= drive.region_bytes // 2

    def shrink(self, drive: Drive) -> None:
        """Brings a drive within a budget that was cut."""
        while drive.free_bytes < 0 and drive.regions:
            drive.seal()
            before_bytes = drive.free_bytes
            with contextlib.suppress(OSError):
                self._reclaim_one(drive, math.inf)
            drive.seal()
            with self._lock:
                if drive.free_bytes <= before_bytes and not self._tier.evict(drive.region_bytes):
                    break

    def encrypt(self, drive: Drive) -> None:
        """At opening, rewrites under the folder's key all that is in the clear or under a former key."""
        ledgers = [ledger for ledger in self._ledgers(drive) if not drive.is_under_its_key(ledger.region)]
        if ledgers:
            size = format_size(sum(ledger.live_bytes for ledger in ledgers))
            _log.warning(
                "encrypting %s in %s with the key whose id is %s", size, drive.folder.path, drive.folder.key_id
            )
        for ledger in ledgers:
            self._empty(ledger, beyond_budget=True)
            if drive.active and drive.active.used_bytes >= ledger.region.size_bytes // 2:
                drive.seal()  # regions keep their size, though `ucm check` opens with no budget
        if ledgers:
            drive.sync()

    def _reclaim_one(self, drive: Drive, room_bytes: float) -> bool:
        """Empties a region with at most `room_bytes` of survivors. With no limit, they may exceed the budget."""
        with self._lock:
            while not (ledger := self._choose(drive, room_bytes)):
                if not any(ledger.users for ledger in self._ledgers(drive)):
                    return False
                if not self._lock.wait(self._timeout_s):
                    raise OSError(errno.EBUSY, "reads are holding every region that could be reclaimed")
        return self._empty(ledger, beyond_budget=room_bytes == math.inf)

    def _empty(self, ledger: Ledger, beyond_budget: bool) -> bool:
        with self._lock:
            rows = ledger.live_rows()
            self._index.pin(rows)
            family_ids = self._index.family_ids[rows]
        try:
            for family_id in np.unique(family_ids):
                family, survivors = self._index.families[family_id], rows[family_ids == family_id]
                step = min(MAX_SEGMENT_BLOCKS, max(1, _MOVE_BYTES // family.block_bytes))
                for start in range(0, len(survivors), step):
                    if not self._move(ledger, family, survivors[start : start + step], beyond_budget):
                        return False
        finally:
            with self._lock:
                self._index.unpin(rows)
        with self._lock:
            idle = self._lock.wait_for(lambda: not ledger.users, self._timeout_s)
        self._io.retire(ledger, keep_file=idle)  # a stalled reader keeps its bytes if the file is unlinked
        return True

    def _ledgers(self, drive: Drive) -> list[Ledger]:
        return [ledger for ledger in self._tier.ledgers.values() if ledger.drive is drive]

    def _choose(self, drive: Drive, room_bytes: float) -> Ledger | None:
        """Evicts until a region is worth emptying."""
        ledgers = self._ledgers(drive)
        idle = [ledger for ledger in ledgers if not ledger.users and ledger.region is not drive.active]
        capacity_bytes = drive.free_bytes + sum(region.size_bytes for region in drive.regions)
        capacity_bytes = max(capacity_bytes, drive.budget_bytes // 2)
        while idle:
            # The free region, the one that is being emptied and those being written do not count as dead.
            live_bytes = sum(ledger.live_bytes for ledger in ledgers)
            dead_share = (capacity_bytes - live_bytes - _REGIONS_IN_TURNOVER * drive.region_bytes) / capacity_bytes
            best = min((each for each in idle if each.live_bytes <= room_bytes), key=_live_share, default=None)
            live_share = _live_share(best) if best else math.inf
            if live_share <= min(_MAX_LIVE_SHARE, _REWRITE_PER_DEAD_SHARE * max(0, dead_share)):
                return best
            least_bytes = min(best.live_bytes if best else 0, drive.region_bytes) * 3 // 4
            if not self._tier.evict(max(least_bytes, drive.region_bytes // 4)):
                return best if live_share <= _MAX_LIVE_SHARE else None
        return None

    def _move(self, source: Ledger, family: Family, rows: Rows, beyond_budget: bool) -> bool:
        drive, buffer = source.drive, Mapping(len(rows) * family.block_bytes)
        addresses = buffer.address + np.arange(len(rows)) * family.block_bytes
        intact = self._io.read_blocks(rows, addresses)
        rows, addresses = rows[intact], addresses[intact]
        while len(rows):
            if not drive.room_for(family):
                drive.seal()
                least_bytes, size_bytes = Segment(family, 0, 1).end, drive.region_bytes_for(family)
                size_bytes = size_bytes if beyond_budget else min(size_bytes, drive.free_bytes)
                if size_bytes < least_bytes:
                    return False
                drive.start_region(size_bytes, least_bytes)
            with self._lock:
                keys = self._index.keys[rows]
            write = self._io.start_segment(drive, family, keys, addresses)
            self._io.await_cells(write)
            count = write.placed.segment.count
            self._io.commit_moved(write.placed, rows[:count], source.region)
            self._counters.add("disk_blocks_moved", count)
            rows, addresses = rows[count:], addresses[count:]
        return True


def _live_share(ledger: Ledger) -> float:
    """Survivors need a new header and padding too, or moving a tiny region would look like a gain."""
    moved_bytes = ledger.live_bytes and ledger.live_bytes + 2 * SECTOR_BYTES
    return moved_bytes / max(1, ledger.region.size_bytes)
