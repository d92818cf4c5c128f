"""Tells watchers which blocks come and go."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

from grpc import StatusCode

from ucm.base.arrays import Keys
from ucm.base.family import Family
from ucm.daemon.protocol.messages import blocks_message, require
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.server.access import Tenant
from ucm.store.local.tiers import Tiers

MAX_WATCHERS_PER_TENANT = 16

_MAX_WAITING_KEYS = 1 << 18
_KEYS_PER_EVENT = 4096


class _Watcher:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.changes: queue.SimpleQueue[tuple[Family, Keys, bool]] = queue.SimpleQueue()
        self.added_keys = self.taken_keys = 0  # each has one writer
        self.fell_behind = False


class Events:
    def __init__(self, tiers: Tiers) -> None:
        self._lock = threading.Lock()
        self._watchers: list[_Watcher] = []
        tiers.watch(self._tell, lambda: bool(self._watchers))

    def watch(self, tenant: Tenant, is_wanted: Callable[[], bool]) -> Iterator[pb.Event]:
        with self._lock:
            has_room = sum(each.tenant == tenant for each in self._watchers) < MAX_WATCHERS_PER_TENANT
            require(has_room, f"a tenant may have {MAX_WATCHERS_PER_TENANT} watchers", StatusCode.RESOURCE_EXHAUSTED)
            self._watchers.append(watcher := _Watcher(tenant))
        try:
            yield pb.Event()
            while is_wanted():
                require(
                    not watcher.fell_behind, "the watcher fell behind, and lost events", StatusCode.RESOURCE_EXHAUSTED
                )
                with contextlib.suppress(queue.Empty):
                    family, keys, stored = watcher.changes.get(timeout=0.2)
                    watcher.taken_keys += len(keys)
                    for start in range(0, len(keys), _KEYS_PER_EVENT):
                        blocks = blocks_message(family, keys[start : start + _KEYS_PER_EVENT])
                        yield pb.Event(kind=pb.Event.STORED if stored else pb.Event.EVICTED, blocks=blocks)
        finally:
            with self._lock:
                self._watchers.remove(watcher)

    def _tell(self, family: Family, keys: Keys, stored: bool) -> None:
        with self._lock:
            for watcher in self._watchers:
                watcher.fell_behind |= watcher.added_keys - watcher.taken_keys > _MAX_WAITING_KEYS
                if not watcher.fell_behind and (watcher.tenant.is_admin or watcher.tenant.name == family.tenant):
                    watcher.added_keys += len(keys)
                    watcher.changes.put((family, keys, stored))
