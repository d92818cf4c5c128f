"""The loads of one batch. SGLang aborts a request whose load fails, so a load is accepted only once it is held."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sglang.srt.mem_cache.hicache_storage import PoolTransfer

from ucm.base.arrays import Int64s
from ucm.connectors.sglang.linker_links import Link, Links
from ucm.store.hold import Hold, Places
from ucm.store.load import Load


class _Held(NamedTuple):
    link: Link
    keys: list[bytes]
    page_ids: Int64s
    places: Places


class Loads:
    """Also SGLang's layer counter. SGLang finishes a batch's loads before it builds the next, so one hold serves."""

    def __init__(self, links: Links, num_layers: int, holds_on_all_ranks: Callable[[bool], bool]) -> None:
        self.num_layers = num_layers
        self._links = links
        self._holds_on_all_ranks = holds_on_all_ranks
        self._hold: Hold | None = None
        self._queued: dict[str, list[_Held]] = {}
        self._running: list[tuple[Link, Load]] = []

    @property
    def consumer_index(self) -> int:
        return 0 if self._running else -1

    def set_consumer(self, index: int) -> None:
        """There is only one batch to wait for. SGLang does not call this for embedding models."""

    def wait_until(self, layer: int) -> None:
        for link, load in self._running:
            if buffers := link.buffers_up_to(layer):
                load.order_after(buffers - 1)

    def queue(self, request: str, transfers: list[PoolTransfer]) -> bool:
        """False if some rank has lost a page since the lookup. SGLang then computes the whole hit."""
        held = self._take_hold(transfers)
        if self._holds_on_all_ranks(bool(held)):
            self._queued[request] = held
            return True
        self._release_if_unused()
        return False

    def cancel(self, request: str) -> bool:
        was_queued = self._queued.pop(request, None) is not None
        self._release_if_unused()
        return was_queued

    def start(self) -> None:
        """As one load for each pool, so that the first layer of every request comes before any second layer."""
        together: dict[tuple[Link, bytes], list[_Held]] = defaultdict(list)
        for held in (held for parts in self._queued.values() for held in parts):
            together[held.link, held.places.arena].append(held)
        self._queued.clear()
        for (link, arena), parts in together.items():
            keys = [key for held in parts for key in held.keys]
            page_ids = np.concatenate([held.page_ids for held in parts])
            offsets = [np.concatenate(group) for group in zip(*(held.places.offsets for held in parts), strict=True)]
            self._running.append((link, link.kv.load_held(keys, page_ids, Places(arena, offsets))))

    def finish(self) -> bool:
        """Waits for the copies. False only after a fault of the device."""
        landed = [load.succeeded() for _, load in self._running]
        self._running.clear()
        self._release_if_unused(was_loaded=bool(landed))
        return all(landed)

    def reset(self) -> None:
        self._queued.clear()
        self.finish()

    def _take_hold(self, transfers: list[PoolTransfer]) -> list[_Held]:
        """All or nothing."""
        links, held = self._links.current(len(transfers[0].keys)), []
        for transfer in transfers:
            if link := links.get(transfer.name):
                keys = link.keys(transfer.keys)
                self._hold = link.kv.hold(keys, self._hold)
                if self._hold.count < len(keys):
                    return []
                held.append(_Held(link, keys, link.page_ids(transfer.device_indices), self._hold.places))
        return held

    def _release_if_unused(self, was_loaded: bool = False) -> None:
        if self._hold and not (self._queued or self._running):
            hold, self._hold = self._hold, None
            hold.release(was_loaded)
