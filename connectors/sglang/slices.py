"""A host pool as slices of its heads, each stored alone, for servers of other tensor-parallel sizes to read."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ucm.base.errors import UnsupportedModelError
from ucm.base.spec import KVSpec
from ucm.connectors.sglang.coded import CodedPool, why_no_heads
from ucm.connectors.sglang.pools import Pool
from ucm.store.store import Store
from ucm.store.view import KV


class Slicing(NamedTuple):
    common_size: int  # a multiple of each tensor-parallel size that shares
    replicas: int  # neighbouring ranks that hold the same heads


class SlicedPool(Pool):
    """All slices have the keys of the model's first. Of ranks with the same heads, the first saves them."""

    def __init__(
        self, store: Store, pool: Any, base: KVSpec, is_trailing: bool, codec: str | None, slicing: Slicing
    ) -> None:
        if reason := why_no_heads(pool):
            raise UnsupportedModelError(reason)
        if pool.head_group_num > 1:
            raise UnsupportedModelError("the host pool keeps its heads in groups")
        self._is_writer = base.tp_rank % slicing.replicas == 0
        owners, owner = base.tp_size // slicing.replicas, base.tp_rank // slicing.replicas
        count = math.gcd(pool.head_num * owners, slicing.common_size)
        own_count = count // owners
        heads = pool.head_num // own_count
        base = replace(base, variant=f"{base.variant} sliced", tp_rank=0, tp_size=count)
        self._slices = [
            CodedPool(
                *(store, pool, replace(base, tp_rank=owner * own_count + number), is_trailing, codec),
                heads=slice(number * heads, (number + 1) * heads),
            )
            for number in range(own_count)
        ]
        self._store = store
        self._pool = pool
        self._is_direct = True
        self._sizes = [pool.size_per_token * pool.page_size]
        self.spec = replace(self._slices[0].spec, tp_rank=0)
        self.views = [view for each in self._slices for view in each.views]

    def key_spec(self, shard: KVSpec) -> KVSpec:
        return self.spec

    def save(self, keys: list[bytes], token_indices: torch.Tensor, parent: bytes | None) -> int:
        return super().save(keys, token_indices, parent) if self._is_writer else len(keys)

    def attach_flat(self, buffer: torch.Tensor) -> list[KV]:
        return [view for each in self._slices for view in each.attach_flat(buffer)]
