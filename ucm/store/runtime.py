"""What all of an open store's transfers share: its sources, its executors, and the list of those in flight."""

import contextlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ucm.base.arrays import Bytes, Keys, leading
from ucm.base.errors import StoreClosedError
from ucm.base.family import Family
from ucm.base.metrics import Stats, Usage
from ucm.base.misses import Cause, Wording
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.recipe import Recipe
from ucm.base.settings import Settings
from ucm.base.workers import NICE, Workers
from ucm.storage_backends.memory import Mapping
from ucm.store.cost import SharedClock
from ucm.store.local.budgets import check_budgets
from ucm.store.local.source import LocalSource
from ucm.store.local.tiers import Sharing, Tiers
from ucm.store.recorder import Recorder
from ucm.store.remote.source import RemoteSource, open_remotes
from ucm.store.source import Arena, Daemon, Source
from ucm.transfer.executors.cpu import CpuExecutor
from ucm.transfer.job import Executor

if TYPE_CHECKING:
    from ucm.transfer.executors.choice import AcceleratorExecutor

MAX_TRANSFERS = 4096  # in flight at once; beyond it loads miss and saves are dropped

_SAVE_THREADS = 4


class Transfer(Protocol):
    family: Family
    owner: int

    def cancel(self) -> None: ...

    def settle(self) -> None:
        """Waits for whatever a flush must not overtake."""


class Runtime:
    def __init__(self, settings: Settings, daemon: Daemon | None = None, sharing: Sharing | None = None) -> None:
        if not daemon:
            check_budgets(settings)
        remotes = open_remotes(settings)
        self.daemon = daemon
        self.arenas = weakref.WeakValueDictionary[bytes, Mapping]()  # by name, while somebody keeps them
        self.has_other_tiers = bool(daemon or remotes)  # than this process's own
        self.load_clock = SharedClock()
        self.pool_device: str | None = None
        self._gds_setting = settings.gds
        self._accelerators: dict[str, AcceleratorExecutor] = {}
        self._opening = threading.Lock()
        self._lock = threading.Lock()
        self._erasers: list[weakref.WeakMethod[Callable[[int], None]]] = []
        self._transfers: set[Transfer] = set()
        self._process_id = os.getpid()
        self._closed = False
        self._recorder = Recorder(settings.trace_file) if settings.trace_file else None
        self.cpu = CpuExecutor()
        with contextlib.ExitStack() as undo:
            undo.callback(self._close_executors, settings.load_timeout_s)
            pool = None
            if settings.gpu_size:
                from ucm.store.local.pool import GpuPool
                from ucm.transfer.executors import choice

                self.pool_device = choice.current_accelerator()
                pool = GpuPool(self._accelerator(self.pool_device).accelerator, settings.gpu_size)
            self.tiers = Tiers(settings, pool, sharing, self.cpu.files, is_alone=not daemon)
            undo.pop_all()
        # Fastest first.
        self.sources: list[Source] = [LocalSource(self.tiers)] if self.tiers.memory else []
        if daemon:
            self.sources.append(daemon)
        self._remotes = RemoteSource(remotes, self.tiers, self.cpu.files, settings) if remotes else None
        if self._remotes:
            self.sources.append(self._remotes)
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
        if os.getpid() != self._process_id:
            raise StoreClosedError("a store does not survive fork(); start processes with spawn")

    def executor_for(self, device: str, families: list[Family]) -> Executor:
        executor: Executor = self.cpu if device == "cpu" else self._accelerator(device)
        for source in self.sources:
            source.attach(families, executor)
        return executor

    def remember(self, arena: Arena) -> Mapping:
        """Held blocks in this arena can be loaded for as long as the caller keeps the result."""
        with self._lock:
            return self.arenas.setdefault(arena.name, arena.mapping)

    def admit(self, transfer: Transfer) -> bool:
        with self._lock:
            self.check_usable()
            has_room = len(self._transfers) < MAX_TRANSFERS
            if has_room:
                self._transfers.add(transfer)
            return has_room

    def dismiss(self, transfer: Transfer) -> None:
        with self._lock:
            self._transfers.discard(transfer)

    def transfers(self) -> list[Transfer]:
        with self._lock:
            return list(self._transfers)

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool = False) -> Bytes:
        """For each block, the fastest tier that has it, or 0."""
        if not len(keys):
            return np.zeros(0, np.uint8)
        if is_lookup and self._recorder:
            self._recorder.note(family, keys)
        tiers = self.sources[0].locate(family, keys, reachable, is_lookup)
        for source in self.sources[1:]:
            start = leading(tiers != 0)
            if is_lookup and source.learns_from_lookups:
                start = 0
            if start < len(keys):
                known = tiers[start:]
                tiers[start:] = np.where(known, known, source.locate(family, keys[start:], reachable, is_lookup))
        return tiers

    def diagnose(self, family: Family, keys: Keys, wording: Wording | None = None) -> Bytes:
        """For each block, why this host lacks it, or 0."""
        if self.daemon:
            return self.daemon.diagnose(family, keys, wording)
        causes = self.tiers.diagnose(keys, wording)
        if self._remotes and self._remotes.is_away:  # it may have them
            causes[causes == Cause.NEVER_SEEN] = Cause.STORE_AWAY
        return causes

    def count_misses(self, tokens: Counter[Cause]) -> None:
        if self.daemon:
            self.daemon.count_misses(tokens)
            return
        for cause, count in tokens.items():
            self.tiers.counters.add(cause.counter, count)

    def announce(self, recipe: Recipe) -> None:
        if self.daemon:
            self.daemon.announce(recipe)
        else:
            self.tiers.recipes.add(recipe)

    def recipes(self) -> list[Recipe]:
        return self.daemon.recipes() if self.daemon else self.tiers.recipes.of()

    def usage(self, model: str | None, tenant: str | None, owner: int) -> Usage:
        if self.daemon:
            return self.daemon.usage(model, tenant, owner)
        return self.tiers.usage(lambda family: family.belongs_to(model, tenant), owner)

    def on_erasure(self, method: Callable[[int], None]) -> None:
        """For what a salt has outside the store. The method hears of each erased owner, while its object lives."""
        with self._lock:
            self._erasers = [each for each in self._erasers if each() not in (None, method)]
            self._erasers.append(weakref.WeakMethod(method))
        if self.daemon:
            self.daemon.on_erasure(self._tell_erasers)

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> int:
        return max([source.hint(family, keys, ttl_s, ended) for source in self.sources])

    def delete(self, family: Family, keys: Keys) -> int:
        counts: list[int] = []
        # The slowest first, or a load could bring the blocks up again. A failure there does not spare the others.
        with contextlib.ExitStack() as turns:
            for source in self.sources:
                turns.callback(lambda source=source: counts.append(source.delete(family, keys)))  # type: ignore[misc]
        return max(counts)

    def clear(self, model: str | None, tenant: str | None, owner: int | None = None) -> int:
        """None stands for every model and owner, and for every tenant that this process may clear."""
        for transfer in self.transfers():
            if transfer.family.belongs_to(model, tenant) and (
                owner is None or transfer.owner in (owner, UNKNOWN_OWNER)
            ):
                transfer.cancel()
        if owner is not None and model is None and not self.daemon:  # a daemon tells all its clients, this one too
            self._tell_erasers(owner)
        counts: list[int] = []
        with contextlib.ExitStack() as turns:  # as for `delete`
            for source in self.sources:
                turns.callback(lambda source=source: counts.append(source.clear(model, tenant, owner)))  # type: ignore[misc]
        return max(counts)

    def flush(self, closing: bool, tenant: str | None = None, since: float | None = None) -> None:
        """A daemon says who is asking, and since when that caller has saved without a flush."""
        for transfer in self.transfers():
            transfer.settle()
        with contextlib.ExitStack() as turns:
            for source in self.sources:
                if source is not self._remotes:
                    turns.callback(source.flush, closing)
            if self._remotes:
                turns.callback(self._remotes.flush, closing, tenant, since)

    def flush_own_tiers(self) -> None:
        self.check_usable()
        self.sources[0].flush(closing=False)

    def stats(self) -> Stats:
        paths = {name: executor.describe() for name, executor in list(self._accelerators.items())}
        stats = self.tiers.stats(paths, len(self.transfers()))
        for source in self.sources:
            stats = source.stats(stats)
        return stats

    def refuse_new_work(self) -> bool:
        """True for the one caller that gets to close the store."""
        with self._lock:
            was_usable, self._closed = self.is_usable, True
            return was_usable

    def shut_down(self) -> None:
        timeout_s = self.settings.load_timeout_s
        stopped = [pool.stop(timeout_s) for pool in (self.publishers, self.savers)]
        if self._recorder:
            self._recorder.close(timeout_s)
        stopped += [source.close() for source in reversed(self.sources)]
        stopped.append(self._close_executors(timeout_s))
        if all(stopped):  # a stuck thread may wake up and use the memory, which its task keeps alive
            self.tiers.free_memory()

    def _tell_erasers(self, owner: int) -> None:
        for reference in self._erasers:
            if method := reference():
                method(owner)

    def _accelerator(self, name: str) -> "AcceleratorExecutor":
        from ucm.transfer.executors.choice import AcceleratorExecutor  # it imports torch, which a daemon does without

        with self._opening:
            if name not in self._accelerators:
                self._accelerators[name] = AcceleratorExecutor(name, self.cpu.files, self._gds_setting)
            return self._accelerators[name]

    def _close_executors(self, timeout_s: float) -> bool:
        stopped = [executor.close(timeout_s) for executor in self._accelerators.values()]
        return self.cpu.close(timeout_s) and all(stopped)
