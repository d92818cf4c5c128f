"""Saves the nodes of SGLang's tree on a thread of their own, in order. SGLang locks a node until its save ends."""

import concurrent.futures
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer

from ucm.base.workers import NICE, Workers
from ucm.connectors.sglang.linker_links import Link, Links

_log = logging.getLogger(__name__)

_POLL_S = 0.02


class Lineage(NamedTuple):
    """Of a save."""

    parent: str | None  # the hash of the page before it. With that, the store evicts a prompt's end before its start.
    owner: int


class Saves:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._worker = Workers("sglang-save", 1, NICE)
        self._queued: list[tuple[list[PoolTransfer], list[Any]]] = []
        self._started: deque[concurrent.futures.Future[bool]] = deque()
        self._is_giving_up = threading.Event()

    def __len__(self) -> int:
        return len(self._started) + len(self._queued)

    def queue(self, transfers: list[PoolTransfer], written: list[Any]) -> None:
        """`written` are the device's events behind the writes to these pages."""
        self._queued.append((transfers, written))

    def start(self, lineage_of: Callable[[int], Lineage]) -> None:
        """`lineage_of` takes a save's place among those not yet popped."""
        for transfers, written in self._queued:
            self._started.append(self._worker.submit(self._save, transfers, written, lineage_of(len(self._started))))
        self._queued.clear()

    def count_ended(self) -> int:
        return next((place for place, save in enumerate(self._started) if not save.done()), len(self._started))

    def pop(self) -> bool:
        return self._started.popleft().result()

    def settle(self, patience_s: float) -> None:
        """Returns when no save reads the device. Those that take longer fail, and SGLang offers them again later."""
        if concurrent.futures.wait(self._started, patience_s).not_done:
            self._is_giving_up.set()
            concurrent.futures.wait(self._started)
            self._is_giving_up.clear()

    def reset(self, patience_s: float) -> None:
        self.settle(patience_s)
        self._started.clear()
        self._queued.clear()

    def close(self) -> None:
        self._worker.stop(0)

    def _save(self, transfers: list[PoolTransfer], written: list[Any], lineage: Lineage) -> bool:
        if self._is_giving_up.is_set() or not transfers:
            return False
        try:
            for event in written:
                event.synchronize()
            links = self._links.current(len(transfers[0].keys), is_for_saving=True)
            return bool(links) and all(
                self._save_pool(link, each, lineage.parent if each.name == PoolName.KV else None, lineage.owner)
                for each in transfers
                if (link := links.get(each.name)) and link.is_saved_here
            )
        except Exception:
            _log.exception("a save failed, and is dropped")
            return False

    def _save_pool(self, link: Link, transfer: PoolTransfer, parent: str | None, owner: int) -> bool:
        keys, parent_key = link.keys(transfer.keys, owner), link.keys([parent])[0] if parent else None
        save = link.kv.save(keys, link.page_ids(transfer.device_indices), parent=parent_key)
        while not self._is_giving_up.is_set():
            with contextlib.suppress(TimeoutError):
                return save.wait(_POLL_S) == len(keys)
        save.cancel()
        return False
