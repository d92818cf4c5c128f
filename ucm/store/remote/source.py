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
from ucm.base.cipher import read_cipher
from ucm.base.errors import DiskError
from ucm.base.family import Family
from ucm.base.metrics import Stats
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.settings import Settings
from ucm.base.workers import Workers
from ucm.storage_backends.remote import Remote, open_remote, without_secrets
from ucm.store.books.index import REMOTE
from ucm.store.local.outbox import HasArrived
from ucm.store.local.tiers import Tiers
from ucm.store.remote.guard import Guard
from ucm.store.remote.lease import RemoteLease
from ucm.store.remote.searches import remove_values, stored_in
from ucm.store.remote.uploader import State, Uploader
from ucm.store.remote.values import formats_of
from ucm.store.source import Lease, Reservation, Wanted
from ucm.transfer.executors.files import FilesExecutor
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor
from ucm.transfer.plan import Part

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_FETCH_THREADS = 32
_CLEAR_TIMEOUT_S = 24 * 3600
_FLUSH_TIMEOUTS_PER_SAVE_TIMEOUT = 12


def open_remotes(settings: Settings) -> dict[str, Remote]:
    """It checks the URLs and the key, before any tier is opened."""
    if settings.remote:
        read_cipher(settings.encryption_key_file)
    with contextlib.ExitStack() as undo:
        remotes = {}
        for url in dict.fromkeys(settings.remote):
            remotes[url] = open_remote(url, settings.load_timeout_s, settings.remote_ttl_s, settings.network_timeout_s)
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
        self._formats = formats_of(read_cipher(settings.encryption_key_file))
        self._tiers = tiers
        self._settings = settings
        self._fetchers = Workers("fetch", _FETCH_THREADS, on_demand=True)
        self._patience_s = _FLUSH_TIMEOUTS_PER_SAVE_TIMEOUT * settings.save_timeout_s
        self._uploaders = [Uploader(guard, self._formats[0], tiers, files, self._patience_s) for guard in self._guards]
        tiers.outbox = self

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool) -> Bytes:
        stored = np.zeros(len(keys), np.bool_)
        for guard in self._guards:
            if (start := leading(stored)) < len(keys):
                ask = functools.partial(stored_in, self._formats, family, keys[start:])
                if (found := guard.attempt(ask, self._settings.network_timeout_s)) is not None:
                    stored[start:] |= found
        return stored * np.uint8(REMOTE)

    def lease(self, wanted: Wanted) -> Lease:
        if all(guard.why_down for guard in self._guards):
            return Lease(wanted.start)
        counters, timeout_s = self._tiers.counters, self._settings.load_timeout_s
        return RemoteLease(self._guards, self._formats, self._fetchers, wanted, counters, timeout_s)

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
        formats = self._formats + (formats_of(None) if self._formats[0].cipher else [])  # also from before the key
        names = [name for each in formats for name in each.names_of(family, keys)]
        self._on_each("delete from", lambda remote: remote.delete(names))
        return 0  # remotes do not say

    def clear(self, model: str | None, tenant: str | None, owner: int | None = None) -> int:
        """With an owner, only its blocks and those that may be. It needs no key, and takes what any key sealed."""

        def is_wanted(family: Family) -> bool:
            return family.belongs_to(model, tenant)

        for uploader in self._uploaders:
            uploader.forget(is_wanted, None if owner is None else self._owned_by(owner, uploader.backlog(is_wanted)))
        return max(self._on_each("clear", functools.partial(remove_values, tenant, model, owner)))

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
    def is_away(self) -> bool:
        """Some remote, or a node of one."""
        return not all(guard.is_whole for guard in self._guards)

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
        paths = {guard.name: guard.state for guard in self._guards}
        uploads = sum(uploader.waiting_batches for uploader in self._uploaders)
        return replace(earlier, io_paths=earlier.io_paths | paths, queued=earlier.queued | {"uploads": uploads})

    def close(self) -> bool:
        stopped = [uploader.close() for uploader in self._uploaders]
        self._fetchers.stop(0)
        for guard in self._guards:
            guard.close()
        return all(stopped)

    def _owned_by(self, owner: int, keys: Keys) -> Keys:
        with self._tiers.lock:
            owners = self._tiers.index.owners[self._tiers.index.find(keys)]
        owned: Keys = keys[(owners == np.uint64(owner)) | (owners == UNKNOWN_OWNER)]
        return owned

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
