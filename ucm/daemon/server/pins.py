"""Clients' pins. Each ends at its time limit, or with the connection that owns it."""

import secrets
import threading
import time
from typing import NamedTuple

from grpc import StatusCode

from ucm.base.arrays import Keys, Rows
from ucm.daemon.protocol.messages import require
from ucm.store.local.tiers import Tiers

MAX_PINS_PER_TENANT = 4096
MAX_PINNED_KEYS_PER_TENANT = 1 << 24


class _Pin(NamedTuple):
    rows: Rows
    tenant: str
    owner: object
    expires_at: float


class Pins:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._lock = threading.Lock()
        self._pins: dict[bytes, _Pin] = {}

    def add(self, keys: Keys, tenant: str, owner: object, ttl_s: float) -> tuple[bytes, int]:
        """The pin's name, and how many leading blocks it holds."""
        with self._lock:
            sizes = [len(pin.rows) for pin in self._pins.values() if pin.tenant == tenant]
            has_room = len(sizes) < MAX_PINS_PER_TENANT and sum(sizes) + len(keys) <= MAX_PINNED_KEYS_PER_TENANT
            require(has_room, f"a tenant may have {MAX_PINS_PER_TENANT} pins", StatusCode.RESOURCE_EXHAUSTED)
            rows = self._tiers.pin_stored(keys)
            self._pins[name := secrets.token_bytes(16)] = _Pin(rows, tenant, owner, time.monotonic() + ttl_s)
        return name, len(rows)

    def release(self, name: bytes, tenant: str) -> None:
        with self._lock:
            require(name in self._pins and self._pins[name].tenant == tenant, "no such pin", StatusCode.NOT_FOUND)
            self._tiers.unpin(self._pins.pop(name).rows)

    def sweep(self, gone_owner: object = ...) -> None:
        with self._lock:
            now = time.monotonic()
            for name in [name for name, pin in self._pins.items() if pin.owner is gone_owner or pin.expires_at < now]:
                self._tiers.unpin(self._pins.pop(name).rows)
