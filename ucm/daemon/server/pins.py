"""Clients' pins. Each ends at its time limit, or with the connection that owns it."""

import math
import secrets
import threading
import time
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import Rows, add_at, grown
from ucm.daemon.protocol.messages import Batch, require
from ucm.daemon.server.allowance import Allowance, Party
from ucm.store.local.tiers import Tiers

MAX_PINS_PER_TENANT = 4096
MAX_PINNED_KEYS_PER_TENANT = 1 << 24


class _Pin(NamedTuple):
    rows: Rows
    party: Party
    block_bytes: int
    connection: object
    expires_at: float


class Pins:
    """Those with a time limit share `hint_share` of the largest tier. A block counts once, however many hold it."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._lock = threading.Lock()
        self._pins: dict[bytes, _Pin] = {}
        self._allowance = Allowance(tiers)
        self._timed_pins = np.zeros(1, np.int32)  # by row
        self._payers: dict[int, tuple[Party, int]] = {}  # by row: who was charged for it, and how many bytes

    def add(self, batch: Batch, connection: object, ttl_s: float) -> tuple[bytes, int]:
        """The pin's name, and how many leading blocks it holds."""
        party, block_bytes = Party(batch.family.tenant, batch.owner), batch.family.block_bytes
        with self._lock:
            sizes = [len(pin.rows) for pin in self._pins.values() if pin.party.tenant == party.tenant]
            has_room = len(sizes) < MAX_PINS_PER_TENANT and sum(sizes) + len(batch.keys) <= MAX_PINNED_KEYS_PER_TENANT
            require(has_room, f"a tenant may have {MAX_PINS_PER_TENANT} pins", StatusCode.RESOURCE_EXHAUSTED)
            rows = self._tiers.pin_stored(batch.keys)
            if ttl_s < math.inf:
                rows = self._within_share(rows, party, block_bytes)
            name = secrets.token_bytes(16)
            self._pins[name] = _Pin(rows, party, block_bytes, connection, time.monotonic() + ttl_s)
        return name, len(rows)

    def release(self, name: bytes, tenant: str) -> None:
        with self._lock:
            is_own = name in self._pins and self._pins[name].party.tenant == tenant
            require(is_own, "no such pin", StatusCode.NOT_FOUND)
            self._end(name)

    def sweep(self, gone_connection: object = ...) -> None:
        with self._lock:
            now = time.monotonic()
            for name, pin in list(self._pins.items()):
                if pin.connection is gone_connection or pin.expires_at < now:
                    self._end(name)

    def sweep_cleared(self) -> None:
        """After a clear, so that pins of nothing leave their share."""
        with self._lock:
            for name, pin in list(self._pins.items()):
                if pin.expires_at < math.inf and len(pin.rows) and not self._tiers.index.tiers[pin.rows].any():
                    self._end(name)
                    self._pins[name] = pin._replace(rows=pin.rows[:0])  # its owner may still release it

    def _within_share(self, rows: Rows, party: Party, block_bytes: int) -> Rows:
        """The leading ones that fit, which it charges. The others are unpinned."""
        if len(self._timed_pins) <= rows.max(initial=0):
            self._timed_pins = grown(self._timed_pins, 2 * int(rows.max()))
        settings = self._tiers.settings
        room_bytes = self._allowance.left_bytes(party, settings.disk_size or settings.host_size)
        new_so_far = np.cumsum(self._timed_pins[rows] == 0)
        count = int(np.searchsorted(new_so_far, room_bytes // block_bytes, side="right"))
        self._tiers.unpin(rows[count:])
        rows = rows[:count]
        new = np.unique(rows[self._timed_pins[rows] == 0])
        self._payers |= dict.fromkeys(new.tolist(), (party, block_bytes))
        self._allowance.charge(party, len(new) * block_bytes)
        add_at(self._timed_pins, rows, 1)
        return rows

    def _end(self, name: bytes) -> None:
        pin = self._pins.pop(name)
        if pin.expires_at < math.inf:
            add_at(self._timed_pins, pin.rows, -1)
            for row in np.unique(pin.rows[self._timed_pins[pin.rows] == 0]).tolist():
                party, size_bytes = self._payers.pop(row)
                self._allowance.charge(party, -size_bytes)
        self._tiers.unpin(pin.rows)
