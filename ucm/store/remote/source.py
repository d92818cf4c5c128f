"""The remotes as one source: looked up on a local miss, and written behind each save."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ucm.base.arrays import Bytes, Grid, Keys, Rows, leading
from ucm.base.family import Family
from ucm.base.metrics import Stats
from ucm.base.settings import Settings
from ucm.base.workers import Workers
from ucm.storage_backends.nvme.cells import sealed
from ucm.storage_backends.nvme.format import block_tags, cell_tags
from ucm.storage_backends.remote import Remote, open_remote, without_secrets
from ucm.store.books.index import HOST, REMOTE
from ucm.store.books.memory_tier import Slots
from ucm.store.local.tiers import Tiers
from ucm.store.remote.guard import Guard
from ucm.store.remote.lease import FETCH_THREADS, RemoteLease
from ucm.store.remote.values import batches, names_of, prefix_of, value_bytes
from ucm.store.source import Lease, Reservation, Wanted
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor
from ucm.transfer.plan import Part

_UPLOAD_THREADS = 4
_MAX_UPLOADS_FOR_REPAIR = 256
_CLEAR_TIMEOUT_S = 3600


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

    def __init__(self, remotes: dict[str, Remote], tiers: Tiers, settings: Settings) -> None:
        self._guards = [
            Guard(without_secrets(url), remote, tiers.counters, settings.network_timeout_s)
            for url, remote in remotes.items()
        ]
        self._tiers = tiers
        self._settings = settings
        self._fetchers = Workers("fetch", FETCH_THREADS, on_demand=True)
        self._uploaders = Workers("upload", _UPLOAD_THREADS)
        self._uploads: set[threading.Event] = set()  # each holds its blocks, so the arena's size bounds them
        tiers.on_saved, tiers.on_saved_again = self._queue, self._queue_repair

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool) -> Bytes:
        stored, names = np.zeros(len(keys), np.bool_), names_of(family, keys)
        for guard in self._guards:
            if (start := leading(stored)) < len(keys):
                ask = functools.partial(_contains, names[start:], family.is_chained)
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
        self.flush(closing=False)
        names = names_of(family, keys)
        for guard in self._guards:
            guard.insist("delete from", lambda remote: remote.delete(names), _CLEAR_TIMEOUT_S)
        return 0  # remotes do not say

    def clear(self, model: str | None, tenant: str | None) -> int:
        self.flush(closing=False)
        prefix = prefix_of(tenant or "", model)
        return max(
            guard.insist("clear", lambda remote: remote.clear(prefix), _CLEAR_TIMEOUT_S) for guard in self._guards
        )

    def flush(self, closing: bool) -> None:
        for _ in range(2):  # a repair queues uploads of its own
            with self._tiers.lock:
                uploads = list(self._uploads)
            for ended in uploads:
                ended.wait()

    def check(self, on_progress: Callable[[int], None]) -> int:
        return 0

    def configure(self, changes: dict[str, Any]) -> None:
        """None of a remote's settings can change."""

    def stats(self, earlier: Stats) -> Stats:
        paths = {
            guard.name: f"skipped, because {guard.why_down}" if guard.why_down else "in use" for guard in self._guards
        }
        return replace(
            earlier, io_paths=earlier.io_paths | paths, queued=earlier.queued | {"uploads": len(self._uploads)}
        )

    def close(self) -> bool:
        has_stopped = self._uploaders.stop(self._settings.save_timeout_s)
        self._fetchers.stop(0)
        for guard in self._guards:
            guard.close()
        return has_stopped

    def _queue(self, family: Family, rows: Rows) -> None:
        """Under the store's lock."""
        for batch in batches(family, len(rows)):
            slots = self._tiers.memory[HOST].hold(family, np.arange(batch.stop - batch.start), rows[batch])
            self._uploads.add(ended := threading.Event())
            self._uploaders.start(functools.partial(self._upload, slots, self._tiers.index.keys[rows[batch]], ended))

    def _queue_repair(self, family: Family, keys: Keys) -> None:
        """Under the store's lock. A remote may have missed or evicted blocks that this host still has."""
        if len(self._uploads) < _MAX_UPLOADS_FOR_REPAIR:
            self._uploads.add(ended := threading.Event())
            self._uploaders.start(functools.partial(self._repair, family, keys, ended))

    def _repair(self, family: Family, keys: Keys, ended: threading.Event) -> None:
        names, index, lacking = names_of(family, keys), self._tiers.index, np.zeros(len(keys), np.bool_)
        for guard in self._guards:
            ask = functools.partial(_contains, names, family.is_chained)
            lacking |= ~np.array(guard.attempt(ask, self._settings.save_timeout_s) or True)
        with self._tiers.lock:
            rows = index.find(keys[lacking])
            self._queue(family, rows[index.is_in(rows, HOST) & index.are_of(rows, family)])
            self._uploads.remove(ended)
        ended.set()

    def _upload(self, slots: Slots, keys: Keys, ended: threading.Event) -> None:
        family, counters = slots.family, self._tiers.counters
        try:
            # Swapping the grids' parts puts each block's cells together. The memory is the call's own, since a
            # remote that timed out may go on reading it.
            pages, tags = (
                family.pages_at(slots.packed().addresses),
                cell_tags(block_tags(keys, 0), np.arange(family.layers)),
            )
            cells = np.empty(len(keys) * value_bytes(family), np.uint8)
            sealed(cells, Grid(pages.by_block, pages.by_layer), Grid(tags.by_block, tags.by_layer), family)
            put = functools.partial(
                _put, names_of(family, keys), [value.data for value in cells.reshape(len(keys), -1)]
            )
            for guard in self._guards:
                if guard.attempt(put, self._settings.save_timeout_s):
                    counters.add("remote_bytes_written", len(cells))
                else:
                    counters.add("remote_blocks_dropped", len(keys))
        finally:
            with self._tiers.lock:
                slots.tier.release(slots)
                self._uploads.remove(ended)
                self._tiers.lock.notify_all()
            ended.set()


def _contains(names: list[str], is_chained: bool, remote: Remote) -> list[bool]:
    """Where each name costs a request, a chain is searched for its end. A hole then shows only in the load."""
    if not is_chained:
        return remote.contains(names)
    known, limit = 0, len(names)  # those before `known` are stored, and the one at `limit` is not
    while known < limit:
        probes = np.unique(np.linspace(known, limit - 1, min(remote.names_per_lookup, limit - known)).astype(int))
        found = leading(np.array(remote.contains([names[at] for at in probes]), np.bool_))
        known, limit = probes[found - 1] + 1 if found else known, probes[found] if found < len(probes) else limit
    return [at < known for at in range(len(names))]


def _put(names: list[str], values: list[memoryview], remote: Remote) -> bool:
    remote.put(names, values)
    return True
