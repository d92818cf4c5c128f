"""Writes saved blocks from host memory to the drives, behind the engine's back."""

import contextlib
import errno
import itertools
import logging
import threading
import time
from collections import deque

import numpy as np

from ucm.base.arrays import NO_ROW, Rows
from ucm.base.family import Family
from ucm.base.metrics import Counters
from ucm.base.sizes import MIB
from ucm.base.workers import NICE, Workers
from ucm.eviction.admission import WriteBudget
from ucm.eviction.policy import Marks, marks_of
from ucm.storage_backends.nvme.format import MAX_SEGMENT_BLOCKS, stored_block_bytes
from ucm.store.books.index import DISK, HOST, BlockIndex
from ucm.store.books.memory_tier import MemoryTier, Slots
from ucm.store.disk.io import DiskIO, SegmentWrite
from ucm.store.disk.reclaim import Reclaimer
from ucm.store.disk.refusals import Refusals

_log = logging.getLogger(__name__)

# One layer of a full segment is then 1 MiB for a model of 32 layers, a size that drives read at full speed.
_SEGMENT_BYTES = 32 * MIB
_SEGMENTS_IN_FLIGHT_PER_DRIVE = 4
_LONG_CHAIN_SHARE = 0.75  # of what the full drives hold

# The index's `write_states`, for a block that is not on disk.
_IDLE, _QUEUED, _FAILED, _FAILED_AND_REPORTED, _REFUSED, _CUT_OFF = range(6)


def segment_blocks(family: Family) -> int:
    return min(MAX_SEGMENT_BLOCKS, max(1, _SEGMENT_BYTES // family.block_bytes))


class WriteBehind:
    """Queued blocks are held in host memory, so the host's size bounds the queue.

    `queue` needs the store's lock. The rest runs on `thread`, which alone changes the drives.
    """

    def __init__(
        self,
        io: DiskIO,
        reclaimer: Reclaimer,
        host: MemoryTier,
        keep_in_host: bool,
        index: BlockIndex,
        lock: threading.Condition,
        counters: Counters,
    ) -> None:
        self.thread = Workers("writer", 1, NICE)
        self.refusals = Refusals()
        self._failure: Exception | None = None  # the first since `settle` last reported one
        self._failed_blocks = 0
        self._io = io
        self._reclaimer = reclaimer
        self._host = host
        self._keep_in_host = keep_in_host
        self._index = index
        self._lock = lock
        self._counters = counters
        self._queued: deque[tuple[Slots, Rows]] = deque()  # with their parents, pinned so that they stay on disk
        self._in_flight: deque[tuple[SegmentWrite, Slots, Rows]] = deque()
        self._budget: WriteBudget | None = None
        self._paid_bytes = 0  # of all that was written, or is admitted and about to be
        self._queued_total = 0
        self._taken_total = 0
        self._drives = itertools.cycle(io.tier.drives)

    @property
    def queued_blocks(self) -> int:
        return self._queued_total - self._taken_total

    def queue(self, family: Family, rows: Rows, just_published: bool) -> None:
        """Queues those of the blocks that are in host memory and neither on disk nor on their way there."""
        due = self._index.tiers[rows] & (HOST | DISK) == HOST
        rows = rows[due if just_published else due & (self._index.write_states[rows] != _QUEUED)]
        if self._budget and len(rows):
            due_count, rows = len(rows), self._admit(self._budget, family, rows)
            self._counters.add("disk_blocks_over_budget", (due_count - len(rows)) * just_published)
        if len(rows):
            self._index.write_states[rows] = _QUEUED
            parents = self._index.parents[rows]
            self._index.pin(parents)
            self._queued.append((self._host.hold(family, np.arange(len(rows)), rows), parents))
            self._queued_total += len(rows)
            self.wake()

    def set_budget(self, bytes_per_day: int) -> None:
        """0 is none."""
        with self._lock:
            if bytes_per_day and self._budget:
                self._budget.bytes_per_day = bytes_per_day
            else:
                self._budget = WriteBudget(bytes_per_day) if bytes_per_day else None
                self._paid_bytes = self._counters.snapshot()["disk_bytes_written"]

    def request(self, family: Family, marks: Marks, rows: Rows) -> None:
        """Needs the lock. Blocks that the budget kept off the disk get another chance when they are asked for."""
        if self._budget:
            self._budget.request(marks, stored_block_bytes(family), family)
            self.queue(family, rows[self._index.are_of(rows, family)], just_published=False)

    def verify_soon(self, family: Family, rows: Rows) -> None:
        """Needs the lock. Ends the doubt about these blocks: the damaged leave the disk, and can be saved anew."""
        self._index.pin(rows)
        self._host.busy_slots += 1  # so that saves wait for it, as they do for room
        self.thread.start(lambda: self._verify(family, rows))

    def wake(self) -> None:
        self.thread.start(self._pump)

    def await_writes(self, timeout_s: float) -> bool:
        """Once the thread has stopped. False if one hangs."""
        return all(write.job.is_idle(timeout_s) for write, _, _ in self._in_flight)

    def drain(self) -> None:
        """Writes all that is queued now. Saves that arrive meanwhile cannot keep it from ending."""
        target = self._queued_total
        while self._taken_total < target or self._in_flight:
            if self._taken_total < target and len(self._in_flight) < self._max_in_flight():
                self._start_next()
            else:
                self._finish_oldest()

    def finish_writes(self) -> None:
        """Those in flight."""
        while self._in_flight:
            self._finish_oldest()

    def settle(self, retry: bool) -> Exception | None:
        """Drains the queue, gives failed blocks one more try if asked, and says why any are not on disk."""
        self.drain()
        failure = self._failure
        if retry:
            # Blocks that left host memory after their write failed are lost, whatever a retry does.
            with self._lock:
                self._queue_in_state(_FAILED_AND_REPORTED)  # uncounted, or they would make up for lost ones
                failure = failure if self._queue_in_state(_FAILED) < self._failed_blocks else None
            self._failure = None
            self._queue_refused()
            self.drain()
            refusal = self._why_refused()
            failure = self._failure or failure or refusal
        if self._failed_blocks:
            with self._lock:
                self._index.write_states[self._index.write_states == _FAILED] = _FAILED_AND_REPORTED
        self._failure, self._failed_blocks = None, 0
        return failure

    def _admit(self, budget: WriteBudget, family: Family, rows: Rows) -> Rows:
        index, size_bytes = self._index, stored_block_bytes(family)
        rows = rows[np.sort(np.unique(rows, return_index=True)[1])]
        overhead_bytes = max(0, self._counters.snapshot()["disk_bytes_written"] - self._paid_bytes)
        budget.charge(overhead_bytes)  # headers, and blocks that reclaim has moved
        parent = index.parents[rows[0]]
        is_stranded = (
            parent != NO_ROW and index.tiers[parent] & (HOST | DISK) == HOST and index.write_states[parent] != _QUEUED
        )
        count = 0 if is_stranded else budget.admit(marks_of(index.keys[rows]), size_bytes, time.monotonic(), family)
        self._paid_bytes += overhead_bytes + count * size_bytes
        index.write_states[rows[count:]] = _IDLE
        self.refusals.remove(index.keys[rows[count:]])
        if not self._keep_in_host:
            self._host.drop(rows[count:])
        return rows[:count]

    def _queue_in_state(self, state: int) -> int:
        rows = np.flatnonzero(self._index.write_states == state).astype(np.int32)
        family_ids, before = self._index.family_ids[rows], self._queued_total
        for family_id in np.unique(family_ids):
            self.queue(self._index.families[family_id], rows[family_ids == family_id], just_published=False)
        return self._queued_total - before

    def _queue_refused(self) -> None:
        with self._lock:
            for family, keys in self.refusals.batches():
                rows = self._index.find(keys)
                self.queue(family, rows[self._index.are_of(rows, family)], just_published=False)

    def _why_refused(self) -> OSError | None:
        """A block that has left host memory is reported once. One that waits there is tried again by each flush."""
        with self._lock:
            if not self.refusals:
                return None
            for family, keys in self.refusals.take():
                self.refusals.add(family, keys[self._index.is_in(self._index.find(keys), HOST)])
        return OSError(errno.ENOSPC, "pinned blocks fill disk_size, and left no room for saved ones")

    def _refuse(self, slots: Slots, parents: Rows) -> None:
        """A chain that fills the drives by itself loses its tail, as each policy would have it. Others are owed."""
        with self._lock:
            keys = self._index.keys[slots.rows[self._host.still_has(slots)]]
            self._counters.add("disk_blocks_refused", len(slots))
            if self._index.write_states[parents[0]] == _CUT_OFF or self._fills_drives(slots.family, int(parents[0])):
                self._counters.add("evicted_blocks_disk", len(keys))
                self.refusals.remove(keys)
                self._let_go(slots, parents, _CUT_OFF)
                return
            if self._keep_in_host:  # from staging, the save's own count says that they are not stored
                self.refusals.add(slots.family, keys)
            self._let_go(slots, parents, _REFUSED)

    def _fills_drives(self, family: Family, last_row: int) -> bool:
        """Whether the chain up to this row does, with those of its model's other layer groups and ranks."""
        parents, blocks = self._index.parents.data, 0
        while last_row != NO_ROW:
            last_row, blocks = parents[last_row], blocks + 1
        families = [
            each for each, count in self._index.counts() if count and each.belongs_to(family.model, family.tenant)
        ]
        live_bytes = sum(ledger.live_bytes for ledger in self._io.tier.ledgers.values())
        return blocks > 0 and blocks * sum(map(stored_block_bytes, families)) >= _LONG_CHAIN_SHARE * live_bytes

    def _verify(self, family: Family, rows: Rows) -> None:
        tier = self._io.tier
        with self._lock:
            doubted = np.unique(rows[tier.are_doubted(rows)])
        with contextlib.suppress(OSError):
            self._io.read_blocks(doubted)
        with self._lock:
            tier.drop(doubted[tier.are_doubted(doubted)])  # what cannot be read is as good as damaged
            self.queue(family, rows, just_published=False)
            self._index.unpin(rows)
            self._host.busy_slots -= 1
            self._lock.notify_all()
        self._pump()

    def _pump(self) -> None:
        while self._in_flight and self._in_flight[0][0].job.is_idle():
            self._finish_oldest()
        # Behind a write in flight, small saves gather into one segment.
        for _ in range(self._max_in_flight() - len(self._in_flight)):
            if self._queued and (not self._in_flight or self._has_full_segment()):
                self._start_next()
        if self._queued and not self._in_flight:
            self.wake()
        with contextlib.suppress(OSError):  # only evictions, damage and hints are waiting; a later pass retries
            self._io.update_headers(index_may_lag=True)
            self._io.lives.record_changes()

    def _max_in_flight(self) -> int:
        return _SEGMENTS_IN_FLIGHT_PER_DRIVE * len(self._io.tier.drives)

    def _has_full_segment(self) -> bool:
        return self._queued_total - self._taken_total >= segment_blocks(self._queued[0][0].family)

    def _start_next(self) -> None:
        if self._skip_deleted():
            return
        family, drive = self._queued[0][0].family, next(self._drives)
        try:
            with self._lock:
                # A tail whose head found no room must not push other blocks out.
                has_room = self._index.write_states[self._queued[0][1][0]] not in (_REFUSED, _CUT_OFF)
            if has_room and not self._reclaimer.has_room(drive, family):
                if not self._reclaimer.free_region_quickly(drive, family):
                    self.finish_writes()  # choosing what to move needs all that is on disk
                has_room = self._reclaimer.make_room(drive, family)
        except Exception as error:
            self._fail(*self._take(family, len(self._queued[0][0])), error)
            return
        if not has_room:
            self._refuse(*self._take(family, len(self._queued[0][0])))
            return
        slots, parents = self._take(family, min(drive.room_for(family), segment_blocks(family)))
        with self._lock:
            is_wanted = self._host.still_has(slots)
            if not is_wanted.all():  # a delete has returned, so their bytes must not reach the files
                self._let_go(slots[~is_wanted], parents[~is_wanted], _IDLE)
                slots, parents = slots[is_wanted], parents[is_wanted]
            keys = self._index.keys[slots.rows]
        if not len(slots):
            return
        write = self._io.start_segment(drive, family, keys, self._host.address + slots.offsets, lambda _: self.wake())
        self._in_flight.append((write, slots, parents))

    def _skip_deleted(self) -> bool:
        """True if the whole of the first batch was deleted. No room is made for that."""
        with self._lock:
            slots, _ = self._queued[0]
            if self._host.still_has(slots).any():
                return False
            self._let_go(*self._take(slots.family, len(slots)), _IDLE)
            return True

    def _take(self, family: Family, count: int) -> tuple[Slots, Rows]:
        """Up to `count` blocks of the family from the front of the queue."""
        taken = []
        with self._lock:
            while count and self._queued and self._queued[0][0].family == family:
                slots, parents = self._queued.popleft()
                if len(slots) > count:
                    self._queued.appendleft((slots[count:], parents[count:]))
                taken.append((slots.rows[:count], slots.offsets[:count], parents[:count]))
                count -= len(taken[-1][0])
            rows, offsets, parents = (np.concatenate(column) for column in zip(*taken, strict=True))
            self._taken_total += len(rows)
        return Slots(self._host, family, np.arange(len(rows)), rows, offsets), parents

    def _finish_oldest(self) -> None:
        write, slots, parents = self._in_flight.popleft()
        try:
            self._io.await_cells(write)
            with self._lock:
                self._io.tier.fill(write.placed, slots.rows, self._host.still_has(slots))
            self._io.commit_segment(write.placed)
        except FileNotFoundError:
            with self._lock:  # someone deleted the region; another one will do
                self._queued.appendleft((slots, parents))
                self._taken_total -= len(slots)
        except Exception as error:
            self._fail(slots, parents, error)
        else:
            with self._lock:
                if self.refusals:
                    self.refusals.remove(self._index.keys[slots.rows])
                self._let_go(slots, parents, _IDLE)

    def _fail(self, slots: Slots, parents: Rows, error: Exception) -> None:
        if self._failure is None:
            _log.warning("cannot write to disk: %s", error, exc_info=not isinstance(error, OSError))
        self._failure = self._failure or error.with_traceback(None)
        self._failed_blocks += len(slots)
        self._counters.add("disk_write_errors")
        with self._lock:
            self.refusals.remove(self._index.keys[slots.rows])
            self._let_go(slots, parents, _FAILED)

    def _let_go(self, slots: Slots, parents: Rows, state: int) -> None:
        with self._lock:
            rows = slots.rows[self._host.still_has(slots)]
            self._index.write_states[rows] = state
            if not self._keep_in_host:
                self._host.drop(rows)
            self._host.release(slots)
            self._index.unpin(parents)
            self._lock.notify_all()
