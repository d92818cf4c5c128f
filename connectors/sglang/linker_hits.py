"""Finds where a hit may end. Only pages in host memory count, so those on a disk or remote are fetched first."""

import time
from typing import NamedTuple

import numpy as np
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer

from ucm.base.arrays import Bytes
from ucm.base.owners import UNKNOWN_OWNER
from ucm.connectors.sglang.linker_links import Links
from ucm.connectors.sglang.misses import count_misses
from ucm.store.books.index import HOST
from ucm.store.match import Match
from ucm.store.view import KV

_MOST_REMEMBERED = 4096
_POLL_S = 0.001


class _Asked(NamedTuple):
    kv: KV
    keys: list[bytes]  # of all pages, also where only a window of them is needed
    window_pages: int


class Hits:
    def __init__(self, links: Links, fetch_wait_s: float) -> None:
        self._links = links
        self._fetch_wait_s = fetch_wait_s
        # SGLang may ask at each step while a request waits. It is counted once, and holds up the scheduler once.
        self._has_fetched: dict[str, bool] = {}

    def ends(self, request: str, transfers: list[PoolTransfer], owner: int = UNKNOWN_OWNER) -> list[int]:
        """The numbers of pages that a hit could have."""
        hashes = transfers[0].keys
        links = self._links.current(len(hashes))
        asked = [
            _Asked(link.kv, link.keys(hashes, owner), _window_pages(each))
            for each in transfers
            if (link := links.get(each.name))
        ]
        if not asked:
            return []
        tiers = [each.kv.locate(each.keys, is_counted=request not in self._has_fetched) for each in asked]
        if request not in self._has_fetched and self._links.is_first_rank:
            count_misses(asked[0].kv, hashes, asked[0].keys, tiers[0])
        if not self._has_fetched.setdefault(request, False) and _in_memory(asked, tiers).blocks < _stored(asked, tiers):
            self._has_fetched[request] = True
            tiers = self._fetch(asked, tiers)
        if len(self._has_fetched) > _MOST_REMEMBERED:  # SGLang does not say when a request without a hit has gone
            del self._has_fetched[next(iter(self._has_fetched))]
        return [int(pages) for pages in np.flatnonzero(_in_memory(asked, tiers).ends)[1:]]

    def forget(self, request: str) -> None:
        self._has_fetched.pop(request, None)

    def forget_all(self) -> None:
        self._has_fetched.clear()

    def _fetch(self, asked: list[_Asked], tiers: list[Bytes]) -> list[Bytes]:
        """SGLang cannot be told to ask again later, so this waits. A fetch that is late goes on, for the next one."""
        deadline = time.monotonic() + self._fetch_wait_s
        while True:
            pages = _stored(asked, tiers)
            fetches = [each.kv.prefetch(each.keys[:pages][-each.window_pages :]) for each in asked]
            while not all(fetch.done() for fetch in fetches) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            tiers = [each.kv.locate(each.keys) for each in asked]
            # A damaged page has left the store by now. The shorter hit may need an earlier window.
            if not _in_memory(asked, tiers).blocks < _stored(asked, tiers) < pages or time.monotonic() >= deadline:
                return tiers


def _window_pages(transfer: PoolTransfer) -> int:
    return len(transfer.keys) if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES else 0


def _stored(asked: list[_Asked], tiers: list[Bytes]) -> int:
    return _match(asked, tiers).blocks


def _in_memory(asked: list[_Asked], tiers: list[Bytes]) -> Match:
    return _match(asked, [its * (its == HOST) for its in tiers])


def _match(asked: list[_Asked], tiers: list[Bytes]) -> Match:
    return Match.common([Match.of(its, each.window_pages) for each, its in zip(asked, tiers, strict=True)])
