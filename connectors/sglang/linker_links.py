"""Joins the device pools to the store, under the name of the weights that the engine holds at the moment."""

import bisect
import logging
import threading
from typing import NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from ucm.base.arrays import Int64s
from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of
from ucm.base.owners import UNKNOWN_OWNER, owned
from ucm.base.spec import MAX_DIMENSION, KVSpec, LayerGroup
from ucm.connectors.sglang import VERSIONS, misses
from ucm.connectors.sglang.identity import digest_of_settings
from ucm.connectors.sglang.linker_pools import DevicePool
from ucm.connectors.sglang.weights import NoWeights, Pause, Weights
from ucm.store.store import Store
from ucm.store.view import KV

_log = logging.getLogger(__name__)

_NAME_BYTES = 16
_ENDS = {Pause.UNKNOWN_WEIGHTS: "an update of the weights has ended", Pause.OLD_KV: "the next /flush_cache"}


class Rank(NamedTuple):
    """Among those that share a request's attention."""

    tp: int = 0
    tp_size: int = 1
    cp: int = 0
    cp_size: int = 1


class Link:
    """One pool, for one set of weights. Each of its buffers is a layer to the store."""

    def __init__(self, kv: KV, pool: DevicePool, salt: bytes, is_saved_here: bool) -> None:
        self.kv = kv
        self.is_saved_here = is_saved_here
        self._slots_per_page = pool.slots_per_page
        self._layers = [buffer.layer for buffer in pool.buffers]
        self._salt = salt

    def keys(self, hashes: list[str], owner: int = UNKNOWN_OWNER) -> list[bytes]:
        return owned(self.kv.spec.adopt_keys(hashes, self._salt), owner)

    def page_ids(self, slots: torch.Tensor) -> Int64s:
        starts: Int64s = slots.cpu().numpy()[:: self._slots_per_page]
        if (starts % self._slots_per_page).any() or not starts.all():  # SGLang's slot 0 stands for none
            raise InvalidArgumentError("SGLang's slots are not whole pages")
        return starts // self._slots_per_page

    def buffers_up_to(self, layer: int) -> int:
        """How many buffers the model needs for this layer and those before it."""
        return bisect.bisect_right(self._layers, layer)


class Links:
    """For the scheduler's thread and the one that saves."""

    def __init__(
        self,
        store: Store,
        pools: dict[str, DevicePool],
        page_size: int,
        rank: Rank,
        weights: Weights | NoWeights,
        label: str,
    ) -> None:
        self._store = store
        self._pools = pools
        self._page_size = page_size
        self._rank = rank
        self.is_first_rank = not (rank.tp or rank.cp)
        self._weights = weights
        self._label = label.encode()
        # Later layers read what earlier ones kept, so the format of every pool shapes the pages of all.
        formats = [f"{each.pool} {each.layer} {each.format}" for pool in pools.values() for each in pool.buffers]
        self._salt = digest_of(digest_of_settings(), "\n".join(formats).encode())
        self._lock = threading.Lock()
        self._pause: Pause | None = None
        self._digest = weights.last_known() or b""
        self._links = self._attach(self._digest)  # now, so that what the store cannot take is refused at the start

    def current(self, pages: int, is_for_saving: bool = False) -> dict[str, Link]:
        """By pool. Empty if these pages must be neither loaded nor saved."""
        digest, counters = self._weights.current(is_for_saving), self._store.runtime.tiers.counters
        with self._lock:
            was, self._pause = self._pause, digest if isinstance(digest, Pause) else None
            if isinstance(digest, Pause):
                counters.add(digest.value, pages)
                if digest is not was:
                    _log.warning("SGLang's KV may not be its weights'; UCM waits until %s", _ENDS[digest])
                return {}
            if was:
                _log.warning("UCM loads and saves again; %s is %d", was.value, counters.snapshot()[was.value])
            if digest != self._digest:
                self._links, self._digest = self._attach(digest), digest
            return self._links

    def _attach(self, digest: bytes) -> dict[str, Link]:
        model = f"{self._weights.kind}@{digest_of(digest, self._label)[:_NAME_BYTES].hex()}"
        links = {}
        for name, pool in self._pools.items():
            kv = self._store.attach(self._spec(model, name, pool), [buffer.pages for buffer in pool.buffers])
            links[name] = Link(kv, pool, self._salt, is_saved_here=not (pool.is_replicated and self._rank.tp))
            if name == PoolName.KV and self.is_first_rank:
                misses.announce([kv], kv.spec.namespace, self._salt, "linker")
        return links

    def _spec(self, model: str, name: str, pool: DevicePool) -> KVSpec:
        sizes, rank = [buffer.pages.shape[1] for buffer in pool.buffers], self._rank
        groups = [
            LayerGroup(
                [number for number, its in enumerate(sizes) if its == size],
                page_shape=[size],
                window_tokens=None if name == PoolName.KV else MAX_DIMENSION,  # a page is of use without its parent
            )
            for size in dict.fromkeys(sizes)
        ]
        return KVSpec(
            model,
            len(sizes),
            1,
            1,
            "uint8",
            self._page_size,
            groups=groups,
            variant=f"sglang {VERSIONS[-1]} direct {name} cp {rank.cp}/{rank.cp_size}",
            tp_rank=0 if pool.is_replicated else rank.tp,
            tp_size=rank.tp_size,
        )
