"""The answer to /get_hicache_l3_cache_layout: all that a router needs to ask a daemon which pages it has."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolName

from ucm.base.keys import digest_of
from ucm.connectors.sglang.pools import Pool
from ucm.store.store import Store

BACKEND = "ucm"


def of_stage(config: HiCacheStorageConfig, page_size: int, pools: list[dict[str, Any]]) -> dict[str, Any]:
    """SGLang wants the same from all ranks of a pipeline stage, and joins the pools of the stages."""
    stage = {"pools": pools, "pp_rank": config.pp_rank, "pp_size": config.pp_size}
    return {"enabled": True, "backend": BACKEND, "page_size": page_size, "hicache_object_layout": stage}


def hit_rule(name: str, sidecars: Iterable[Any], window_pages: int | None) -> dict[str, Any]:
    """A sidecar pool has a policy of its own, and the window of the pool whose pages it goes with."""
    windows = {PoolName.MAMBA: 1, PoolName.SWA: window_pages}
    source, policy = name, PoolHitPolicy.TRAILING_PAGES if name in windows else PoolHitPolicy.ALL_PAGES
    for sidecar in sidecars:
        if sidecar.pool_name == name:
            source, policy = sidecar.indices_from_pool, sidecar.hit_policy
    trailing = {"trailing_pages": windows.get(source)} if policy == PoolHitPolicy.TRAILING_PAGES else {}
    return {"pool": name, "hit_policy": policy.value, **trailing}


def objects(store: Store, pool: Pool, salt: str) -> Iterator[dict[str, Any]]:
    """The blocks that make up one page, on all ranks. A family's fields are those of store.proto."""
    for rank in range(pool.spec.tp_size):
        shard = replace(pool.spec, tp_rank=rank)
        key_root = digest_of(b"adopted", pool.key_spec(shard).namespace, salt.encode())  # as in `adopt_keys`
        for family in store.attach(shard).families:
            sizes = {"layers": family.layers, "page_bytes": family.page_bytes}
            described = {"namespace": family.namespace.hex(), **sizes, **family.described}
            yield {"key_root": key_root.hex(), "family": described}
