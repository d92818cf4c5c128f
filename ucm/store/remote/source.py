"""The remotes as one source: looked up on a local miss, and written behind each save."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ucm.base.arrays import Bytes, Keys, leading
from ucm.base.errors import DiskError
from ucm.base.family import Family
from ucm.base.metrics import Stats
from ucm.base.settings import Settings
from ucm.base.workers import Workers
from ucm.storage_backends.remote import Remote, open_remote, without_secrets
from ucm.store.books.index import REMOTE
from ucm.store.local.outbox import HasArrived
from ucm.store.local.tiers import Tiers
from ucm.store.remote.guard import Guard
from ucm.store.remote.lease import FETCH_THREADS, RemoteLease
from ucm.store.remote.uploader import State, Uploader
from ucm.store.remote.values import names_of, prefix_of, stored_in
from ucm.store.source import Lease, Reservation, Wanted
from ucm.transfer.executors.files import FilesExecutor
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor
from ucm.transfer.plan import Part

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_CLEAR_TIMEOUT_S = 3600
_FLUSH_TIMEOUTS_PER_SAVE_TIMEOUT = 12


def open_remotes(settings: Settings) -> dict[str, Remote]:
    with contextlib.ExitStack() as undo:
        remotes = {}
        for url in dict.fromkeys(settings.remote):
            remotes[url] = open_remote(url, settings.load_timeout_s, settings.remote_ttl_s)
            undo.callback(remotes[url].close)
        undo.pop_all()
    return remotes


class RemoteSource:
    learns_from_lookups = False

    def __init__(self, remotes: dict[str, Remote], tiers: Tiers, files: FilesExecutor, settings: Settings) -> None:
        self._guards = [
            Guard(without_secrets(url), remote, tiers.counters, settings.network_timeout_s)
            for url, remote in remotes.items()
        ]
        self._tiers = tiers
        self._settings = settings
        self._fetchers = Workers("fetch", FETCH_THREADS, on_demand=True)
        self._patience_s = _FLUSH_TIMEOUTS_PER_SAVE_TIMEOUT * settings.save_timeout_s
        self._uploaders = [Uploader(guard, tiers, files, self._patience_s) for guard in self._guards]
        tiers.outbox = self

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool) -> Bytes:
        stored, names = np.zeros(len(keys), np.bool_), names_of(family, keys)
        for guard in self._guards:
            if (start := leading(stored)) < len(keys):
                ask = functools.partial(stored_in, names[start:], family.is_chained)
                stored[start:] |= guard.attempt(ask, self._settings.network_timeout_s) or False
        return stored * np.uint8(REMOTE)

    def lease(self, wanted: Wanted) -> Lease:
        if all(guard.why_down for guard in self._guards):
            return Lease(wanted.start)
        return RemoteLease(self._guards, self._fetchers, wanted, self._tiers.counters, self._settings.load_timeout_s)

    def reserve(self, parts: list[Part], reachable: int, gate: Gate, executor: Executor) -> list[Reservation]:
        return []

    def pin(self, family: Family, keys: Keys) -> Callable[[], None]:
        return lambda: None  # remotes evict as they please

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> int:
        return 0  # other hosts may want the blocks, and remotes have `remote_ttl_s`

    def attach(self, families: Sequence[Family], executor: Executor) -> None:
        """A remote's own limits show as failed uploads."""

    def delete(self, family: Family, keys: Keys) -> int:
        for uploader in self._uploaders:
            uploader.forget(lambda each: each.namespace == family.namespace, keys)
        names = names_of(family, keys)
        self._on_each("delete from", lambda remote: remote.delete(names))
        return 0  # remotes do not say

    def clear(self, model: str | None, tenant: str | None) -> int:
        for uploader in self._uploaders:
            uploader.forget(lambda family: family.belongs_to(model, tenant))
        prefix = prefix_of(tenant, model)
        return max(self._on_each("clear", lambda remote: remote.clear(prefix)))

    def flush(self, closing: bool, tenant: str | None = None, since: float | None = None) -> None:
        """Of one tenant's saves, or all. A loss is reported once, or else to each caller who has saved `since`."""
        deadline = math.inf
        if closing:
            deadline = time.monotonic() + self._patience_s
        due = [(uploader, uploader.retry(tenant)) for uploader in self._uploaders]
        reasons = [
            reason for uploader, batches in due if (reason := uploader.why_not_sent(batches, tenant, since, deadline))
        ]
        if reasons and closing:
            _log.warning("%s", "; ".join(reasons))  # a remote that is away must not make an engine's exit fail
        elif reasons:
            raise DiskError("; ".join(reasons))

    @property
    def progress_at(self) -> float:
        return max(uploader.progress_at for uploader in self._uploaders)

    @property
    def is_behind(self) -> bool:
        return any(uploader.lag_s > self._settings.network_timeout_s for uploader in self._uploaders)

    def add(self, family: Family, keys: Keys) -> HasArrived:
        queued = [uploader.add(family, keys) for uploader in self._uploaders]

        def has_arrived() -> bool | None:
            states = [{batch.state for batch in batches} for batches in queued]
            if any(State.WAITING in each for each in states):
                return None
            return {State.SENT} in states

        return has_arrived

    def add_if_lacking(self, family: Family, keys: Keys) -> None:
        for uploader in self._uploaders:
            uploader.add_if_lacking(family, keys)

    def check(self, on_progress: Callable[[int], None]) -> int:
        return 0

    def configure(self, changes: dict[str, Any]) -> None:
        """None of a remote's settings can change."""

    def stats(self, earlier: Stats) -> Stats:
        paths = {
            guard.name: f"skipped, because {guard.why_down}" if guard.why_down else "in use" for guard in self._guards
        }
        uploads = sum(uploader.waiting_batches for uploader in self._uploaders)
        return replace(earlier, io_paths=earlier.io_paths | paths, queued=earlier.queued | {"uploads": uploads})

    def close(self) -> bool:
        stopped = [uploader.close() for uploader in self._uploaders]
        self._fetchers.stop(0)
        for guard in self._guards:
            guard.close()
        return all(stopped)

    def _on_each(self, doing: str, call: Callable[[Remote], _Result]) -> list[_Result]:
        """A remote that fails does not spare the others."""
        results, reasons = [], []
        for guard in self._guards:
            try:
                results.append(guard.insist(doing, call, _CLEAR_TIMEOUT_S))
            except DiskError as error:
                reasons.append(str(error))
        if reasons:
            raise DiskError("; ".join(reasons))
        return results
