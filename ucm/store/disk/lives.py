"""Keeps the blocks' times to live on the drives, so that they outlast a restart."""

import threading
import time

import numpy as np

from ucm.base.arrays import NO_ROW, Rows
from ucm.base.sizes import SECTOR_BYTES
from ucm.storage_backends.nvme.lives import LIFE
from ucm.store.books.expiry import Expiry
from ucm.store.books.index import BlockIndex
from ucm.store.disk.tier import DiskTier, Placed


class Lives:
    """Only the writer's thread calls it. The time goes on running while the store is closed."""

    def __init__(self, tier: DiskTier, index: BlockIndex, expiry: Expiry, lock: threading.Condition) -> None:
        self._tier = tier
        self._index = index
        self._expiry = expiry
        self._lock = lock

    def recover(self) -> None:
        for drive in self._tier.drives:
            if len(records := drive.lives.recover(drive.generations)):
                rows = self._index.find(records["key"].copy())
                is_current = self._tier.are_at(rows, records["generation"], records["sector"])
                rows, records = rows[is_current], records[is_current]
                left_s = np.minimum(records["ends_at"] - time.time(), records["life_s"])  # the clock may have gone back
                self._expiry.restore(rows, records["life_s"], left_s)

    def record_at(self, placed: Placed, rows: Rows) -> None:
        """For blocks that come to lie in this segment, before its header lists them."""
        with self._lock:
            if not len(rows := self._expiry.limited(rows[rows != NO_ROW])):
                return
            records = self._records(placed, rows)
        placed.ledger.drive.record_lives(records)

    def record_changes(self) -> None:
        """Of hints and uses. What fails is tried again by the next call."""
        with self._lock:
            if not self._expiry.has_changes:
                return
            rows = self._expiry.take_changed()
            segments = self._tier.segments_of(rows[self._tier.has(rows)])
            changes = [(placed.ledger.drive, self._records(placed, own)) for placed, own in segments]
        try:
            for drive in self._tier.drives:
                if own_records := [records for each, records in changes if each is drive]:
                    drive.record_lives(np.concatenate(own_records))
        except OSError:
            with self._lock:
                self._expiry.note_change(rows)
            raise

    def _records(self, placed: Placed, rows: Rows) -> np.ndarray:
        records, (lives_s, left_s) = np.zeros(len(rows), LIFE), self._expiry.times_of(rows)
        records["key"], records["life_s"], records["ends_at"] = self._index.keys[rows], lives_s, time.time() + left_s
        records["generation"] = placed.ledger.region.generation
        records["sector"] = placed.segment.offset // SECTOR_BYTES
        return records
