"""SGLang's device pools as pages of bytes, gathered by the kind of slot that indexes them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import resolve_hybrid_device_pool_group
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from ucm.base.errors import UnsupportedModelError

_POOL_OF = {ComponentType.FULL: PoolName.KV, ComponentType.SWA: PoolName.SWA, ComponentType.MAMBA: PoolName.MAMBA}


class Buffer(NamedTuple):
    pool: str
    layer: int  # of the model, which waits for this buffer before it runs that layer
    pages: torch.Tensor  # [pages, bytes]
    format: str  # whatever decides what the bytes mean
    is_replicated: bool  # the same on all tensor-parallel ranks


@dataclass(frozen=True)
class DevicePool:
    """Buffers that share their slots, in the order in which the model needs them."""

    buffers: list[Buffer]
    slots_per_page: int

    @property
    def is_replicated(self) -> bool:
        return all(buffer.is_replicated for buffer in self.buffers)


def device_pools(params: Any, components: set[ComponentType]) -> dict[str, DevicePool]:
    """Raises unless they are all the state that a request needs to go on from a prefix."""
    cache, page_size = params.token_to_kv_pool_allocator.get_kvcache(), params.page_size
    if unknown := components - _POOL_OF.keys():
        raise UnsupportedModelError(f"it does not know the {unknown.pop().name} part of SGLang's cache")
    if type(cache) is DSATokenToKVPool or type(cache).__name__ == "DeepSeekV4TokenToKVPool":
        buffers = list(_as_sglang_lists_them(cache, params, components))
    else:
        buffers = [*_of_model(cache, page_size), *_of_drafts(params)]
        if ComponentType.MAMBA in components:
            buffers += _of_states(params.req_to_token_pool)
        if ({buffer.pool for buffer in buffers} | {PoolName.KV}) != {_POOL_OF[part] for part in components}:
            raise UnsupportedModelError(f"the pools in {type(cache).__name__} are not those that SGLang's cache tracks")
    buffers = sorted((buffer for buffer in buffers if buffer.pages.numel()), key=lambda buffer: buffer.layer)
    return {
        name: DevicePool(own, 1 if name == PoolName.MAMBA else page_size)
        for name in _POOL_OF.values()
        if (own := [buffer for buffer in buffers if buffer.pool == name])
    }


def _of_model(cache: Any, page_size: int) -> Iterator[Buffer]:
    if type(cache) is SWAKVPool:
        for name, pool in {PoolName.KV: cache.full_kv_pool, PoolName.SWA: cache.swa_kv_pool}.items():
            is_window = name == PoolName.SWA
            places = {layer: place for layer, (place, kind) in cache.layers_mapping.items() if kind == is_window}
            yield from _of_attention(name, pool, places.items(), page_size)
    elif type(cache) is HybridLinearKVPool:
        places = cache.full_attention_layer_id_mapping
        yield from _of_attention(PoolName.KV, cache.full_kv_pool, places.items(), page_size)
    else:
        yield from _of_attention(PoolName.KV, cache, enumerate(range(getattr(cache, "layer_num", 0))), page_size)


def _of_drafts(params: Any) -> Iterator[Buffer]:
    """A draft waits for no layer. It runs after the model, so its pages go with the model's first layer."""
    if params.mtp_draft_mamba_pools:
        raise UnsupportedModelError("the draft model has recurrent state of its own")
    for pool in (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        for buffer in _of_model(pool, params.page_size):
            if buffer.pool != PoolName.KV:
                raise UnsupportedModelError("the draft model has a sliding window")
            yield buffer._replace(layer=0, format=f"draft {buffer.format}")


def _of_attention(name: str, pool: Any, places: Iterable[tuple[int, int]], page_size: int) -> Iterator[Buffer]:
    """`places` pairs each of the model's layers with its place in the pool."""
    if type(pool) is MHATokenToKVPool:  # subclasses keep more, or keep it elsewhere
        lists, layout = [pool.k_buffer, pool.v_buffer], pool.kv_cache_layout
        scales = pool.k_scale_buffer or pool.native_k_scale_buffer
    elif type(pool) is MLATokenToKVPool:
        lists, layout, scales = [pool.kv_buffer], "nhd", pool.kv_scale_buffer
    else:
        raise UnsupportedModelError(f"it does not know the pool {type(pool).__name__}")
    if scales:
        raise UnsupportedModelError("this --kv-cache-dtype keeps scales beside the pages")
    if pool.page_size != page_size:
        raise UnsupportedModelError(f"a pool has pages of {pool.page_size} tokens, and SGLang's cache of {page_size}")
    rows = page_size if layout == "nhd" else 1  # the other layouts have a row for each page
    for layer, place in places:
        for tensor in (tensors[place] for tensors in lists):
            described = f"{layout} {pool.dtype} {tuple(tensor.shape[1:])}"
            yield Buffer(name, layer, _pages(tensor, rows), described, type(pool) is MLATokenToKVPool)


def _of_states(requests: Any) -> Iterator[Buffer]:
    if requests.mamba_ckpt_pool is not None:
        raise UnsupportedModelError("it cannot store int8 checkpoints of recurrent state")
    if requests.short_conv_pool.enabled or requests.ngram_pool.enabled:
        raise UnsupportedModelError("this model keeps state beside its recurrent layers")
    states = requests.mamba_pool.mamba_cache
    for layer, place in requests.mamba_map.items():
        for state in (each[place] for each in (*states.conv, states.temporal) if each.numel()):
            yield Buffer(PoolName.MAMBA, layer, _pages(state, 1), f"{state.dtype} {tuple(state.shape[1:])}", False)


def _as_sglang_lists_them(cache: Any, params: Any, components: set[ComponentType]) -> Iterator[Buffer]:
    """For the models with indexers and compressed state, the only pure attention models that SGLang lists."""
    try:
        group = resolve_hybrid_device_pool_group(
            kvcache=cache, page_size=params.page_size, params=params, components=components
        )
    except (ValueError, AssertionError) as error:
        raise UnsupportedModelError(str(error).rstrip(".")) from error
    for entry in group.entries:
        layers = _layers_by_place(entry.layer_mapping)
        for tensors, sizes in zip(entry.components, entry.buffer_meta, strict=True):
            for place, (tensor, (_, _, page_bytes)) in enumerate(zip(tensors, sizes, strict=True)):
                described = f"{entry.name} {cache.dtype} {tensor.dtype} {tuple(tensor.shape[1:])}"
                pages = _pages(tensor, page_bytes // tensor[0].nbytes)
                yield Buffer(entry.indices_from_pool, layers.get(place, 0), pages, described, group.rank_replicated)


def _layers_by_place(places: Mapping[int, int | tuple[int, ...]]) -> dict[int, int]:
    """The first layer that reads each buffer."""
    latest_first = sorted(places.items(), reverse=True)
    return {place: layer for layer, its in latest_first for place in ((its,) if isinstance(its, int) else its)}


def _pages(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """A view in which each `rows` rows are a page."""
    if not tensor.is_contiguous():
        raise UnsupportedModelError("a pool's layers are interleaved in memory")
    pages = len(tensor) // rows
    return tensor[: pages * rows].view(pages, -1).view(torch.uint8)
