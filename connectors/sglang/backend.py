"""The class that SGLang loads. Its calls block, and come from SGLang's lookup, read and write threads."""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    disabled_l3_layout,
)
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStore
from sglang.srt.observability.metrics_collector import StorageMetrics

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError, UCMError, UnsupportedModelError
from ucm.base.keys import digest_of
from ucm.base.owners import owned
from ucm.base.spec import MAX_DIMENSION, KVSpec
from ucm.connectors.options import Options
from ucm.connectors.sglang import VERSIONS, layers, layout, misses
from ucm.connectors.sglang.coded import CodedPool, why_not_encodable
from ucm.connectors.sglang.engine import Engine
from ucm.connectors.sglang.identity import digest_of_settings, has_hidden_weights
from ucm.connectors.sglang.metrics import start_mirror
from ucm.connectors.sglang.owners import Owners
from ucm.connectors.sglang.pools import Pool, holds_bytes
from ucm.connectors.sglang.slices import SlicedPool, Slicing
from ucm.connectors.sglang.weights import NoWeights, Pause, follow
from ucm.store.match import Match
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_SGLANGS_OWN = ("backend_name", "module_path", "class_name", "interface_v1", "allocator")
_TRAILING_POOLS = ("mamba", "swa", "state")  # parts of their names; this decides only the order of eviction
_DRAFTS = (PoolName.DRAFT, PoolName.DRAFT_SWA)
_MAX_SAMPLES = 1024
_NAME_BYTES = 16
_WARNINGS = {
    Pause.UNKNOWN_WEIGHTS: "the weights are changing or lost; UCM neither loads nor saves until an update has ended",
    Pause.OLD_KV: "SGLang still holds KV of its old weights; UCM neither loads nor saves until the next /flush_cache",
}

_Extra: TypeAlias = HiCacheStorageExtraInfo | None


class UCMStorage(HiCacheStorage):
    def __init__(self, storage_config: HiCacheStorageConfig, kwargs: Any = None) -> None:
        self._config = config = storage_config
        given = config.extra_config = config.extra_config or {}
        options = Options.read(given, [*_SGLANGS_OWN, "embedded"])
        given["interface_v1"] = 1  # SGLang reads this next, and then makes the zero-copy calls
        if has_hidden_weights() and not options.weights:
            raise UnsupportedModelError("UCM cannot read this model's experts. Name them with the option `weights`")
        self._is_shared = bool(config.tp_lcm_size)  # SGLang's own switch for other tensor-parallel sizes
        self._engine = Engine.of_caller()
        self._weights = follow(self._engine) if self._engine else NoWeights(config.model_name)
        if self._is_shared:
            checks.whole_number("tp_lcm_size", config.tp_lcm_size, 1, MAX_DIMENSION)
            with _as_refusal_to_share():
                if _splits_tokens(config):
                    raise UnsupportedModelError("context parallelism splits pages by token")
                self._weights.share()
        self._weights.await_ranks()
        self._settings = digest_of_settings()
        self._label = (options.weights or "").encode()
        self._codec = options.codec
        self._store = _open(options, config, given.get("embedded", False))
        self._mirror = start_mirror(self._engine, options, self._store)
        self._owners = Owners()
        self._is_first_rank = not (config.tp_rank or config.pp_rank or config.attn_cp_rank)
        self._announced: Pool | None = None
        self._lock = threading.Lock()
        self._host_pools: dict[str, Any] = {}
        self._pools: dict[str, Pool] = {}  # each for the weights that last used it
        self._pause: Pause | None = None
        self._samples = {kind: deque[tuple[int, float]](maxlen=_MAX_SAMPLES) for kind in ("load", "save")}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)
        self._host_pools[name] = host_pool
        self._pools.pop(name, None)
        self._pool(name, self._weights.last_known(self._is_shared) or b"")  # to refuse now what cannot be stored

    def batch_exists(self, keys: list[str], extra_info: _Extra = None) -> int:
        return self._match(PoolName.KV, keys).blocks

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: _Extra = None) -> list[bool]:
        return self._load(PoolName.KV, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: _Extra = None) -> list[bool]:
        return self._save(PoolName.KV, keys, host_indices, extra_info)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[PoolTransfer] | None = None, extra_info: _Extra = None
    ) -> PoolTransferResult:
        matches = {PoolName.KV: self._match(PoolName.KV, keys)}
        stored = keys[: matches[PoolName.KV].blocks]
        for transfer in pool_transfers or []:
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:  # it gates no hit, and no pool of SGLang's uses it
                continue
            is_trailing = transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
            matches[transfer.name] = self._match(transfer.name, stored, is_trailing * len(transfer.keys or [""]))
        common = Match.common(list(matches.values()))
        hits = {name: match.blocks for name, match in matches.items() if match.blocks}
        return PoolTransferResult(common.blocks, hits, np.flatnonzero(common.ends)[1:].tolist())

    def batch_get_v2(self, transfers: list[PoolTransfer], extra_info: _Extra = None) -> dict[str, list[bool]]:
        return {each.name: self._load(each.name, each.keys or [], each.host_indices) for each in transfers}

    def batch_set_v2(self, transfers: list[PoolTransfer], extra_info: _Extra = None) -> dict[str, list[bool]]:
        return {each.name: self._save(each.name, each.keys or [], each.host_indices, extra_info) for each in transfers}

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        pages = target_locations or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        count = 0
        if pool := self._usable_pool(PoolName.KV, len(keys)):
            count = pool.load_flat(self._keys(pool, keys), pages)
        return [*pages[:count], *[None] * (len(keys) - count)]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        pool = self._usable_pool(PoolName.KV, len(keys), is_for_saving=True)
        return pool is not None and pool.save_flat(self._keys(pool, keys), values, None) == len(keys)

    def clear(self) -> None:
        if (digest := self._weights.last_known(self._is_shared)) is None:  # then no page was loaded or saved either
            raise UCMError("nothing was cleared, since not all ranks have read their weights yet")
        model = self._model_name(digest)
        try:
            self._store.clear(model)
        except Exception:
            # SGLang reports success all the same, so this server leaves the pages behind by taking new keys.
            self._weights.failed_clears[model] = self._weights.failed_clears.get(model, 0) + 1
            raise

    def describe_l3_object_layout(
        self, *, sidecar_pool_specs: Any, swa_trailing_pages: int | None, page_size: int
    ) -> dict[str, Any]:
        """On the scheduler's thread, at its start and for each /get_hicache_l3_cache_layout."""
        digest = self._weights.current(is_shared=self._is_shared)
        if isinstance(digest, Pause) or _splits_tokens(self._config):
            reason = _WARNINGS[digest] if isinstance(digest, Pause) else "context parallelism splits pages by token"
            return dict(disabled_l3_layout(reason, backend=layout.BACKEND, page_size=page_size))
        described = []
        for name in list(self._host_pools):
            if pool := self._pool(name, digest):
                objects = list(layout.objects(self._store, pool, self._salt(pool)))
                described.append(layout.hit_rule(name, sidecar_pool_specs, swa_trailing_pages) | {"objects": objects})
        return layout.of_stage(self._config, page_size, described)

    def get_stats(self) -> StorageMetrics:
        loads, saves = ([samples.popleft() for _ in range(len(samples))] for samples in self._samples.values())
        return StorageMetrics(
            prefetch_pgs=[pages for pages, _ in loads],
            backup_pgs=[pages for pages, _ in saves],
            prefetch_bandwidth=[gb_per_s for _, gb_per_s in loads],
            backup_bandwidth=[gb_per_s for _, gb_per_s in saves],
        )

    def close(self) -> None:
        if self._mirror:
            self._mirror.stop()
        try:
            self._store.close()
        except UCMError as error:
            _log.warning("the last pages were not flushed: %s", error)

    def _model_name(self, digest: bytes) -> str:
        """The store clears by this name, so it is that of the weights, and has no path in it."""
        return f"{self._weights.kind}@{digest_of(digest, self._label)[:_NAME_BYTES].hex()}"

    def _usable_pool(self, name: str, pages: int, is_for_saving: bool = False) -> Pool | None:
        """None if these pages must be neither loaded nor saved."""
        if self._engine:
            self._engine.ask_for_prefix_keys()  # not sooner, since SGLang sets this after it has made a backend
        current = self._weights.current(is_for_saving, self._is_shared)
        counters = self._store.runtime.tiers.counters
        if isinstance(current, bytes):
            if ended := self._pause:
                _log.warning("UCM loads and saves again; %s is %d", ended.value, counters.snapshot()[ended.value])
            self._pause = None
            pool = self._pool(name, current)
            if pool and name == PoolName.KV and self._is_first_rank and pool is not self._announced:
                self._announced = pool
                misses.announce([*pool.views], pool.spec.namespace, self._salt(pool), "HiCache")
            return pool
        counters.add(current.value, pages)
        if current is not self._pause:
            _log.warning(_WARNINGS[current])
        self._pause = current
        return None

    def _pool(self, name: str, digest: bytes) -> Pool | None:
        """None for one that holds no bytes."""
        model = self._model_name(digest)
        with self._lock:
            pool = self._pools.get(name)
            if pool is None or pool.spec.model != model:
                host_pool = self._host_pools[name]
                if pool := self._describe(name, host_pool, self._spec(name, host_pool, model)):
                    self._pools[name] = pool
            return pool

    def _spec(self, name: str, host_pool: Any, model: str) -> KVSpec:
        config = self._config
        shard = f"cp {config.attn_cp_rank}/{config.attn_cp_size} dcp {config.dcp_rank}/{config.dcp_size}"
        shard += f" layers {os.environ.get('SGLANG_PP_LAYER_PARTITION', '')}" * (config.pp_size > 1)
        spec = KVSpec(model, 1, 1, 1, "uint8", variant=f"sglang {VERSIONS[-1]} {name} {shard}")
        spec = replace(spec, pp_rank=config.pp_rank, pp_size=config.pp_size)
        if (
            config.is_mla_model
            and config.tp_size > 1
            and name in _DRAFTS
            and isinstance(host_pool, MHATokenToKVPoolHost)
        ):
            raise UnsupportedModelError(
                "beside an MLA model, SGLang saves only the first rank's part of this draft model's KV, so nothing "
                "would hit. Use --tp-size 1, the model's own MTP layers, or no draft"
            )
        if self._differs_by_rank(host_pool):
            spec = replace(spec, tp_rank=config.tp_rank, tp_size=config.tp_size)
        return spec

    def _describe(self, name: str, host_pool: Any, spec: KVSpec) -> Pool | None:
        is_trailing = any(word in name for word in _TRAILING_POOLS)
        codec = self._codec
        if codec and (reason := why_not_encodable(host_pool)):
            if name == PoolName.KV:
                raise UnsupportedModelError(f"UCM's codec cannot encode this model's KV: {reason}. Remove the codec")
            spec, codec = replace(spec, variant=f"{spec.variant} on {codec}"), None  # exact, but computed on lossy KV
        if not holds_bytes(host_pool):
            return None
        if self._is_shared and self._differs_by_rank(host_pool):
            with _as_refusal_to_share():
                return SlicedPool(self._store, host_pool, spec, is_trailing, codec, self._slicing(host_pool))
        if codec:
            return CodedPool(self._store, host_pool, spec, is_trailing, codec)
        return Pool(self._store, host_pool, spec, is_trailing)

    def _differs_by_rank(self, host_pool: Any) -> bool:
        """All ranks have the same MLA state, which the first of them saves."""
        return not self._config.is_mla_model or isinstance(host_pool, MambaPoolHost | MHATokenToKVPoolHost)

    def _slicing(self, host_pool: Any) -> Slicing:
        config, replicas = self._config, 1
        if self._engine and config.tp_size > 1 and getattr(host_pool, "head_num", None) == 1:
            replicas = layers.ranks_with_one_head(runner.model for runner in self._engine.runners)
        return Slicing(config.tp_lcm_size, replicas)

    def _keys(self, pool: Pool, hashes: list[str]) -> list[bytes]:
        return owned(pool.spec.adopt_keys(hashes, self._salt(pool)), self._owners.of_caller(hashes))

    def _salt(self, pool: Pool) -> str:
        # Attention layers read what Mamba layers computed, so the type of their state shapes every pool's pages.
        states = [each.temporal_dtype for each in self._host_pools.values() if isinstance(each, MambaPoolHost)]
        salt = f"{self._settings.hex()} {states}"
        if failed_clears := self._weights.failed_clears.get(pool.spec.model):
            salt += f" {self._weights.run_id} {failed_clears}"
        return salt

    def _match(self, name: str, hashes: list[str], window_pages: int = 0) -> Match:
        if not holds_bytes(self._host_pools[name]):
            return Match.of(np.ones(len(hashes), np.uint8), 0)
        tiers = np.zeros(len(hashes), np.uint8)
        if pool := self._usable_pool(name, len(hashes)):
            tiers = pool.locate(keys := self._keys(pool, hashes))
            if name == PoolName.KV and self._is_first_rank:
                misses.count_misses(pool.views[0], hashes, keys, tiers)
        return Match.of(tiers, window_pages)

    def _load(self, name: str, hashes: list[str], indices: torch.Tensor) -> list[bool]:
        count, started_at = 0, time.perf_counter()
        if not holds_bytes(self._host_pools[name]):
            count = len(hashes)
        elif hashes and (pool := self._usable_pool(name, len(hashes))):
            count = pool.load(self._keys(pool, hashes), indices)
            self._sample("load", pool, count, started_at)
        return [place < count for place in range(len(hashes))]

    def _save(self, name: str, hashes: list[str], indices: torch.Tensor, extra_info: _Extra) -> list[bool]:
        count, started_at = 0, time.perf_counter()
        if not holds_bytes(self._host_pools[name]):
            count = len(hashes)
        elif hashes and (pool := self._usable_pool(name, len(hashes), is_for_saving=True)):
            parent = None
            if extra_info and extra_info.prefix_keys:
                (parent,) = self._keys(pool, extra_info.prefix_keys[-1:])
            count = pool.save(self._keys(pool, hashes), indices, parent)
            self._sample("save", pool, count, started_at)
        return [place < count for place in range(len(hashes))]

    def _sample(self, kind: str, pool: Pool, pages: int, started_at: float) -> None:
        if pages:
            seconds = time.perf_counter() - started_at
            self._samples[kind].append((pages, pages * pool.page_bytes / 1e9 / seconds))


# SGLang asks only this class for a layout, and tests for it nowhere else. Registering inherits nothing.
MooncakeStore.register(UCMStorage)


def _splits_tokens(config: HiCacheStorageConfig) -> bool:
    return bool(config.attn_cp_size * config.dcp_size > 1)


@contextlib.contextmanager
def _as_refusal_to_share() -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"UCM cannot share this model between tensor-parallel sizes: {error}. Remove tp_lcm_size"
        ) from error


def _open(options: Options, config: HiCacheStorageConfig, embedded: object) -> Store:
    if not isinstance(embedded, bool):
        raise InvalidArgumentError(f"embedded must be true or false, not {embedded!r}")
    if not embedded:
        return options.connect()
    if options.address or config.tp_size * config.pp_size * config.attn_cp_size > 1 or config.dp_rank:
        raise InvalidArgumentError("an embedded store serves one rank and has no address: remove `embedded`")
    return Store(options.settings)
