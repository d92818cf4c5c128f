"""What all of an open store's transfers share: tiers, threads, routes, and the list of those in flight."""

import os
import threading
from typing import Protocol

import numpy as np

from ucm.base.arrays import Bytes, Keys, leading
from ucm.base.errors import StoreClosedError
from ucm.base.family import Family
from ucm.base.settings import Settings
from ucm.base.workers import NICE, Workers
from ucm.store.cost import SharedClock
from ucm.store.local.budgets import check_budgets
from ucm.store.local.tiers import Sharing, Tiers
from ucm.store.lower import Lower
from ucm.store.recorder import Recorder
from ucm.store.remote.cluster import Cluster, open_remotes
from ucm.transfer import routes
from ucm.transfer.routes import GpuRoute, Route

MAX_TRANSFERS = 4096  # in flight at once; beyond it loads miss and saves are dropped

_MAX_COPY_THREADS = 8  # more than this do not raise one socket's memory bandwidth
_READ_THREADS_PER_DRIVE = 8
_MAX_READ_THREADS = 32
_SAVE_THREADS = 4


class Transfer(Protocol):
    family: Family

    def cancel(self) -> None: ...

    def settle(self) -> None:
        """Waits for whatever a flush must not overtake."""


class Runtime:
    def __init__(self, settings: Settings, daemon: Lower | None = None, sharing: Sharing | None = None) -> None:
        if not daemon:
            check_budgets(settings)
        remotes = open_remotes(settings)
        self.load_clock = SharedClock()
        self.pool_device: str | None = None
        self._routes: dict[str, Route] = {"cpu": Route()}
        self._lock = threading.Lock()
        self._transfers: set[Transfer] = set()
        self._process_id = os.getpid()
        self._closed = False
        self.has_daemon = daemon is not None
        self.reconfiguring = threading.Lock()
        self._recorder = Recorder(settings.trace_file) if settings.trace_file else None
        pool = None
        if settings.gpu_size:
            gpu = routes.open_gpu(None)
            self.pool_device, self._routes[gpu.name] = gpu.name, GpuRoute(gpu, settings.gds)
            pool = gpu.allocate(settings.gpu_size)
        self.tiers = Tiers(settings, pool, sharing)
        self.lower = daemon or (Cluster(remotes, self.tiers, settings) if remotes else None)
        sources = (len(settings.disk_path) if settings.disk_size else 0) + bool(self.lower)
        self.copiers = Workers("copy", min(_MAX_COPY_THREADS, len(os.sched_getaffinity(0))))
        self.readers = Workers("read", min(_MAX_READ_THREADS, _READ_THREADS_PER_DRIVE * sources))
        self.savers = Workers("save", _SAVE_THREADS, NICE)
        self.publishers = Workers("publish", _SAVE_THREADS)  # they never wait for room, since they free it

    @property
    def settings(self) -> Settings:
        return self.tiers.settings

    @property
    def is_usable(self) -> bool:
        return not self._closed and os.getpid() == self._process_id

    def check_usable(self) -> None:
        if self._closed:
            raise StoreClosedError("the store is closed")
        if not self.is_usable:
            raise StoreClosedError("a store does not survive fork(); start processes with spawn")

    def route_to(self, device: str) -> Route:
        with self._lock:
            if device not in self._routes:
                self._routes[device] = GpuRoute(routes.open_gpu(device), self.settings.gds)
            route = self._routes[device]
        if self.tiers.arena:
            route.device.pin(self.tiers.arena)
        return route

    def gpu_routes(self) -> dict[str, GpuRoute]:
        with self._lock:
            return {name: route for name, route in self._routes.items() if isinstance(route, GpuRoute)}

    def admit(self, transfer: Transfer) -> bool:
        with self._lock:
            self.check_usable()
            if len(self._transfers) < MAX_TRANSFERS:
                self._transfers.add(transfer)
            return transfer in self._transfers

    def dismiss(self, transfer: Transfer) -> None:
        with self._lock:
            self._transfers.discard(transfer)

    def transfers(self) -> list[Transfer]:
        with self._lock:
            return list(self._transfers)

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool = False) -> Bytes:
        """For each block, the fastest tier that has it, or 0."""
        tiers = self.tiers.locate(family, keys, reachable) if self.tiers.memory else np.zeros(len(keys), np.uint8)
        if is_lookup:
            self._note_lookup(family, keys)
        # A daemon's policies learn from whole prompts.
        if self.lower and (start := 0 if is_lookup and self.has_daemon else leading(tiers != 0)) < len(keys):
            own = tiers[start:]
            tiers[start:] = np.where(own, own, self.lower.locate(family, keys[start:], is_lookup))
        return tiers

    def _note_lookup(self, family: Family, keys: Keys) -> None:
        if len(keys) and self.tiers.memory:
            self.tiers.demand.note(family, keys)
        if len(keys) and self._recorder:
            self._recorder.note(family, keys)

    def delete(self, family: Family, keys: Keys) -> int:
        try:
            if self.lower:  # first, or a load could bring the blocks up again
                self.lower.delete(family, keys)
        finally:
            deleted = self.tiers.delete(keys)
        return deleted

    def clear(self, model: str | None, tenant: str | None) -> int:
        """None stands for every model, and for every tenant that this process may clear."""

        def is_wanted(family: Family) -> bool:
            return model in (None, family.model) and tenant in (None, family.tenant)

        for transfer in self.transfers():
            if is_wanted(transfer.family):
                transfer.cancel()
        deleted = 0
        try:
            deleted = self.lower.clear(model, tenant) if self.lower else 0
        finally:
            deleted = max(deleted, self.tiers.delete(is_wanted=is_wanted))
        return deleted

    def refuse_new_work(self) -> bool:
        """True for the one caller that gets to close the store."""
        with self._lock:
            was_usable, self._closed = self.is_usable, True
            return was_usable

    def shut_down(self) -> None:
        stopped = [
            pool.stop(self.settings.load_timeout_s)
            for pool in (self.publishers, self.savers, self.readers, self.copiers)
        ]
        if self._recorder:
            self._recorder.close(self.settings.load_timeout_s)
        if self.lower:
            self.lower.close()
        stopped.append(self.tiers.disk.close() if self.tiers.disk else True)
        if not all(stopped):
            return  # a stuck thread may wake up and use the memory, which its task keeps alive
        for route in self.gpu_routes().values():
            route.close()
        self.tiers.free_memory()
