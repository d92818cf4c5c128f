"""Clients' pins. Each ends at its time limit, or with the connection that owns it."""

import math
import secrets
import threading
import time
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import Rows, add_at, grown, leading
from ucm.daemon.protocol.messages import Batch, require
from ucm.daemon.server.allowance import Allowance, Party
from ucm.store.books.index import DISK
from ucm.store.local.tiers import Tiers

MAX_PINS_PER_TENANT = 4096
MAX_PINNED_KEYS_PER_TENANT = 1 << 24


class _Pin(NamedTuple):
    rows: Rows
    tenant: str
    connection: object
    expires_at: float
    is_charged: bool


class Pins:
    """Hints, and tenants' pins with a time limit, share `hint_share` of the largest tier. A block counts once."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._lock = threading.Lock()
        self._pins: dict[bytes, _Pin] = {}
        self._allowance = Allowance(tiers)
        self._payers: dict[int, tuple[Party, int]] = {}  # by row: who was charged for it, and how many bytes
        self._timed_pins = np.zeros(1, np.int32)  # by row. All that `keep` asks of a row count as one.
        self._kept_until = np.zeros(1, np.float64)  # by row, or 0
        self._first_kept_ends_at = math.inf

    def add(self, batch: Batch, connection: object, ttl_s: float, is_admin: bool) -> tuple[bytes, int]:
        """The pin's name, and how many leading blocks it holds."""
        tenant, is_charged = batch.family.tenant, ttl_s < math.inf and not is_admin
        with self._lock:
            sizes = [len(pin.rows) for pin in self._pins.values() if pin.tenant == tenant]
            has_room = len(sizes) < MAX_PINS_PER_TENANT and sum(sizes) + len(batch.keys) <= MAX_PINNED_KEYS_PER_TENANT
            require(has_room, f"a tenant may have {MAX_PINS_PER_TENANT} pins", StatusCode.RESOURCE_EXHAUSTED)
            rows = self._pin_within_share(batch) if is_charged else self._tiers.pin_stored(batch.keys)
            self._pins[name := secrets.token_bytes(16)] = _Pin(
                rows, tenant, connection, time.monotonic() + ttl_s, is_charged
            )
        return name, len(rows)

    def keep(self, batch: Batch, ttl_s: float) -> int:
        """A pin that nobody will release, so it needs no name, and asking again only moves its end."""
        with self._lock:
            rows, until = self._pin_within_share(batch), time.monotonic() + ttl_s
            is_first = np.zeros(len(rows), np.bool_)
            is_first[np.unique(rows, return_index=True)[1]] = True
            self._unpin_timed(rows[~is_first | (self._kept_until[rows] > 0)])
            self._kept_until[rows] = np.maximum(self._kept_until[rows], until)
            self._first_kept_ends_at = min(self._first_kept_ends_at, until)
        return len(rows)

    def release(self, name: bytes, tenant: str) -> None:
        with self._lock:
            require(name in self._pins and self._pins[name].tenant == tenant, "no such pin", StatusCode.NOT_FOUND)
            self._end(name)

    def sweep(self, gone_connection: object = ...) -> None:
        with self._lock:
            now = time.monotonic()
            for name, pin in list(self._pins.items()):
                if pin.connection is gone_connection or pin.expires_at < now:
                    self._end(name)
            if self._first_kept_ends_at < now:
                kept = self._kept_rows()
                self._let_go(kept[self._kept_until[kept] < now])

    def sweep_cleared(self) -> None:
        """After a clear, so that what was kept leaves its share."""
        with self._lock:
            kept = self._kept_rows()
            self._let_go(kept[self._tiers.index.tiers[kept] == 0])

    def _pin_within_share(self, batch: Batch) -> Rows:
        """The leading stored blocks that fit."""
        party, block_bytes = Party(batch.family.tenant, batch.owner), batch.family.block_bytes
        with self._tiers.lock:
            rows = self._tiers.pin_stored(batch.keys)
            if len(self._timed_pins) <= rows.max(initial=0):
                self._timed_pins = grown(self._timed_pins, 2 * int(rows.max()))
                self._kept_until = grown(self._kept_until, len(self._timed_pins))
            count = self._count_that_fit(batch, rows, party)
            self._tiers.unpin(rows[count:])
        rows = rows[:count]
        new = np.unique(rows[self._timed_pins[rows] == 0])
        self._payers |= dict.fromkeys(new.tolist(), (party, block_bytes))
        self._allowance.charge(party, len(new) * block_bytes)
        add_at(self._timed_pins, rows, 1)
        return rows

    def _count_that_fit(self, batch: Batch, rows: Rows, party: Party) -> int:
        index, settings, block_bytes = self._tiers.index, self._tiers.settings, batch.family.block_bytes
        is_new = self._timed_pins[rows] == 0
        room_bytes = self._allowance.left_bytes(party, settings.disk_size or settings.host_size)
        fits = index.are_of(rows, batch.family) & (np.cumsum(is_new) * block_bytes <= room_bytes)
        if settings.disk_size and (stays := is_new & ~index.is_in(rows, DISK)).any():
            # A pinned block that the disk has not taken cannot leave host memory.
            pinned = np.flatnonzero(self._timed_pins).astype(np.int32)
            staying_bytes = int(index.block_bytes(pinned[~index.is_in(pinned, DISK)]).sum())
            host_room_bytes = settings.hint_share * settings.host_size - staying_bytes
            fits &= ~stays | (np.cumsum(stays) * block_bytes <= host_room_bytes)
        return leading(fits)

    def _kept_rows(self) -> Rows:
        return np.flatnonzero(self._kept_until).astype(np.int32)

    def _let_go(self, rows: Rows) -> None:
        self._kept_until[rows] = 0
        self._unpin_timed(rows)
        self._first_kept_ends_at = float(self._kept_until[self._kept_rows()].min(initial=math.inf))

    def _end(self, name: bytes) -> None:
        pin = self._pins.pop(name)
        if pin.is_charged:
            self._unpin_timed(pin.rows)
        else:
            self._tiers.unpin(pin.rows)

    def _unpin_timed(self, rows: Rows) -> None:
        add_at(self._timed_pins, rows, -1)
        for row in np.unique(rows[self._timed_pins[rows] == 0]).tolist():
            party, size_bytes = self._payers.pop(row)
            self._allowance.charge(party, -size_bytes)
        self._tiers.unpin(rows)
