"""This process's own tiers, as the first of a store's sources."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ucm.base.arrays import Bytes, Keys
from ucm.base.family import Family
from ucm.base.metrics import Stats
from ucm.base.settings import POLICY_SETTINGS
from ucm.store.books.index import HOST
from ucm.store.local.lease import TierLease
from ucm.store.local.reconfigure import reconfigure
from ucm.store.local.reservation import TierReservation
from ucm.store.local.tiers import Tiers
from ucm.store.source import Lease, Reservation, Wanted
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor
from ucm.transfer.plan import Part


class LocalSource:
    learns_from_lookups = True

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._reconfiguring = threading.Lock()
        self._failure_reported = False

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool) -> Bytes:
        return self._tiers.locate(family, keys, reachable, is_lookup)

    def lease(self, wanted: Wanted) -> Lease:
        family, keys = wanted.part.family, wanted.part.keys
        return TierLease(self._tiers, family, keys, wanted.reachable, wanted.is_counted, wanted.layers)

    def reserve(self, parts: list[Part], reachable: int, gate: Gate, executor: Executor) -> list[Reservation]:
        if not reachable & self._tiers.memory_bits:
            return []
        return [TierReservation(self._tiers, parts, reachable, gate)]

    def pin(self, family: Family, keys: Keys) -> Callable[[], None]:
        with self._tiers.lock:
            return functools.partial(self._tiers.unpin, self._tiers.index.pin_keys(keys))

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> int:
        return self._tiers.hint(family, keys, ttl_s, ended)

    def attach(self, families: Sequence[Family], executor: Executor) -> None:
        for family in families:
            self._tiers.check_fits(family)
        if self._tiers.arena:
            executor.prepare(self._tiers.arena, self._tiers.folders, wait=True)

    def delete(self, family: Family, keys: Keys) -> int:
        try:
            return self._tiers.delete(lambda each: each.namespace == family.namespace, keys)
        finally:
            self._tiers.notes.erase(family.namespace)

    def clear(self, model: str | None, tenant: str | None, owner: int | None) -> int:
        try:
            return self._tiers.delete(lambda family: family.belongs_to(model, tenant), owner=owner)
        finally:
            self._tiers.notes.erase(None)

    def flush(self, closing: bool) -> None:
        if disk := self._tiers.disk:
            # At the close, blocks whose failure the last flush reported are not reported again.
            retry = not (closing and self._failure_reported)
            self._failure_reported = True
            disk.flush(retry)
            self._failure_reported = False

    def check(self, on_progress: Callable[[int], None]) -> int:
        counters = self._tiers.counters
        before = counters.snapshot()["damaged_blocks"]
        if self._tiers.disk:
            self._tiers.disk.verify(on_progress)
        return counters.snapshot()["damaged_blocks"] - before

    def configure(self, changes: dict[str, Any]) -> None:
        if HOST not in self._tiers.memory and not self._tiers.is_alone:  # the sizes are the daemon's
            changes = {name: value for name, value in changes.items() if name in POLICY_SETTINGS}
        with self._reconfiguring:
            reconfigure(self._tiers, changes)

    def stats(self, earlier: Stats) -> Stats:
        """`Runtime.stats` starts from these tiers' figures."""
        return earlier

    def close(self) -> bool:
        return self._tiers.close()
