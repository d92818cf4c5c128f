"""The class that SGLang loads. Its calls block, and come from SGLang's lookup, read and write threads."""

import logging
import os
import time
from collections import deque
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
)
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics

from ucm.base.errors import InvalidArgumentError, UCMError, UnsupportedModelError
from ucm.base.spec import KVSpec
from ucm.connectors.options import Options
from ucm.connectors.sglang import VERSIONS
from ucm.connectors.sglang.coded import CodedPool, why_not_encodable
from ucm.connectors.sglang.identity import Identity
from ucm.connectors.sglang.pools import Pool, holds_bytes
from ucm.store.match import Match
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_SGLANGS_OWN = ("backend_name", "module_path", "class_name", "interface_v1", "allocator")
_TRAILING_POOLS = ("mamba", "swa", "state")  # parts of their names; this decides only the order of eviction
_DRAFTS = (PoolName.DRAFT, PoolName.DRAFT_SWA)
_MAX_SAMPLES = 1024

_Extra: TypeAlias = HiCacheStorageExtraInfo | None


class UCMStorage(HiCacheStorage):
    def __init__(self, storage_config: HiCacheStorageConfig, kwargs: Any = None) -> None:
        self._config = config = storage_config
        given = config.extra_config = config.extra_config or {}
        options = Options.read(given, [*_SGLANGS_OWN, "embedded"])
        given["interface_v1"] = 1  # SGLang reads this next, and then makes the zero-copy calls
        self._identity = Identity(config.model_name, options.weights)
        self._codec = options.codec
        self._store = _open(options, config, given.get("embedded", False))
        self._pools: dict[str, Pool | None] = {}  # None for one that holds no bytes
        self._samples = {kind: deque[tuple[int, float]](maxlen=_MAX_SAMPLES) for kind in ("load", "save")}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        config, name = self._config, str(host_pool_name)
        shard = f"cp {config.attn_cp_rank}/{config.attn_cp_size} dcp {config.dcp_rank}/{config.dcp_size}"
        shard += f" layers {os.environ.get('SGLANG_PP_LAYER_PARTITION', '')}" * (config.pp_size > 1)
        spec = KVSpec(self._identity.model, 1, 1, 1, "uint8", variant=f"sglang {VERSIONS[-1]} {name} {shard}")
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
        # All ranks have the same MLA state, which the first of them saves.
        if not config.is_mla_model or isinstance(host_pool, MambaPoolHost | MHATokenToKVPoolHost):
            spec = replace(spec, tp_rank=config.tp_rank, tp_size=config.tp_size)
        self._pools[name] = self._describe(name, host_pool, spec)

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
        pool, pages = self._pools[PoolName.KV], target_locations
        pages = pages or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        count = pool.load_flat(own_keys, pages) if pool and (own_keys := self._keys(pool, keys)) else 0
        return [*pages[:count], *[None] * (len(keys) - count)]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        pool = self._pools[PoolName.KV]
        count = pool.save_flat(own_keys, values, None) if pool and (own_keys := self._keys(pool, keys)) else 0
        return count == len(keys)

    def clear(self) -> None:
        self._store.clear(self._identity.model)

    def get_stats(self) -> StorageMetrics:
        loads, saves = ([samples.popleft() for _ in range(len(samples))] for samples in self._samples.values())
        return StorageMetrics(
            prefetch_pgs=[pages for pages, _ in loads],
            backup_pgs=[pages for pages, _ in saves],
            prefetch_bandwidth=[gb_per_s for _, gb_per_s in loads],
            backup_bandwidth=[gb_per_s for _, gb_per_s in saves],
        )

    def close(self) -> None:
        try:
            self._store.close()
        except UCMError as error:
            _log.warning("the last pages were not flushed: %s", error)

    def _describe(self, name: str, host_pool: Any, spec: KVSpec) -> Pool | None:
        is_trailing = any(word in name for word in _TRAILING_POOLS)
        if self._codec:
            if (reason := why_not_encodable(host_pool)) is None:
                return CodedPool(self._store, host_pool, spec, is_trailing, self._codec)
            if name == PoolName.KV:
                raise UnsupportedModelError(f"UCM's codec cannot encode this model's KV: {reason}. Remove the codec")
            spec = replace(spec, variant=f"{spec.variant} on {self._codec}")  # exact, but computed on lossy KV
        return Pool(self._store, host_pool, spec, is_trailing) if holds_bytes(host_pool) else None

    def _keys(self, pool: Pool, hashes: list[str]) -> list[bytes]:
        salt = self._identity.salt()
        return [] if salt is None else pool.spec.adopt_keys(hashes, salt)

    def _match(self, name: str, hashes: list[str], window_pages: int = 0) -> Match:
        if (pool := self._pools[name]) is None:
            return Match.of(np.ones(len(hashes), np.uint8), 0)
        return Match.of(pool.view.locate(self._keys(pool, hashes), is_counted=True), window_pages)

    def _load(self, name: str, hashes: list[str], indices: torch.Tensor) -> list[bool]:
        count, started_at = len(hashes), time.perf_counter()
        if pool := self._pools[name]:
            count = pool.load(keys, indices) if (keys := self._keys(pool, hashes)) else 0
            self._sample("load", pool, count, started_at)
        return [place < count for place in range(len(hashes))]

    def _save(self, name: str, hashes: list[str], indices: torch.Tensor, extra_info: _Extra) -> list[bool]:
        count, started_at = len(hashes), time.perf_counter()
        if pool := self._pools[name]:
            parents = self._keys(pool, (extra_info.prefix_keys or [])[-1:] if extra_info else [])
            count = pool.save(keys, indices, next(iter(parents), None)) if (keys := self._keys(pool, hashes)) else 0
            self._sample("save", pool, count, started_at)
        return [place < count for place in range(len(hashes))]

    def _sample(self, kind: str, pool: Pool, pages: int, started_at: float) -> None:
        if pages:
            seconds = time.perf_counter() - started_at
            self._samples[kind].append((pages, pages * pool.spec.block_bytes / 1e9 / seconds))


def _open(options: Options, config: HiCacheStorageConfig, embedded: object) -> Store:
    if not isinstance(embedded, bool):
        raise InvalidArgumentError(f"embedded must be true or false, not {embedded!r}")
    if not embedded:
        return options.connect()
    if options.address or config.tp_size * config.pp_size * config.attn_cp_size > 1 or config.dp_rank:
        raise InvalidArgumentError("an embedded store serves one rank and has no address: remove `embedded`")
    return Store(options.settings)
