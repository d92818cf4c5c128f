"""Describes a worker's KV tensors to the store."""

import itertools
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig, iter_layer_specs

from ucm.connectors.checkpoint import short_name
from ucm.connectors.vllm.support import window_tokens
from ucm.errors import UnsupportedModelError
from ucm.spec import KVSpec, LayerGroup


class GroupPages(NamedTuple):
    """One KV cache group's layers on this worker, in the order in which they run."""

    spec: KVSpec
    names: list[str]
    pages: list[torch.Tensor]


def describe(config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, Any]) -> dict[int, GroupPages]:
    """Pages are opaque bytes, stored in the order in which they lie, so that every layout copies in long runs."""
    described = {}
    for number, group in enumerate(cache.kv_cache_groups):
        if names := sorted(group.layer_names, key=_place_in_model):
            pages = [_as_pages(name, tensors.get(name), cache.num_blocks) for name in names]
            described[number] = GroupPages(_spec(config, cache, number, names, pages), names, pages)
    return described


def is_writer(cache: KVCacheConfig) -> bool:
    """Ranks that hold the same KV, as all do under MLA, share one copy. The first of them saves it."""
    return bool(get_tensor_model_parallel_rank() % cache.kv_tp_replicas == 0)


def _place_in_model(name: str) -> tuple[int, str]:
    try:
        return extract_layer_index(name), name
    except AssertionError:  # several numbers, or none; the order only decides how well a load overlaps
        return 0, name


def _as_pages(name: str, tensor: Any, blocks: int) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4 or len(tensor) % blocks or tensor.stride(3) != 1:
        found = f"shape {list(tensor.shape)}, strides {tensor.stride()}" if hasattr(tensor, "stride") else repr(tensor)
        raise UnsupportedModelError(
            f"UCM does not know the KV layout of {name} ({found}); it expects [blocks, heads, tokens, width]. "
            "Choose another --attention-backend"
        )
    split = torch.unflatten(tensor.view(torch.uint8), 0, (blocks, -1))  # a block may be several of the kernel's
    axes = sorted((axis for axis in range(1, 5) if split.shape[axis] > 1), key=lambda axis: -split.stride()[axis])
    return split.permute(0, *(axis for axis in range(1, 5) if axis not in axes), *axes)


def _spec(config: VllmConfig, cache: KVCacheConfig, number: int, names: list[str], pages: list[torch.Tensor]) -> KVSpec:
    group_spec, layers = cache.kv_cache_groups[number].kv_cache_spec, config.compilation_config.static_forward_context
    layer_specs = list(iter_layer_specs(group_spec))
    shapes, window = [tuple(each.shape[1:]) for each in pages], window_tokens(layer_specs[0])
    groups = [
        LayerGroup([n for n, its in enumerate(shapes) if its == shape], page_shape=shape, window_tokens=window)
        for shape in dict.fromkeys(shapes)
    ]
    # Backends arrange the same shape in different ways.
    backends = {layers[name].get_attn_backend().get_name() for name in names}
    formats = {f"{spec.dtype} {spec.kv_quant_mode.name}" for spec in layer_specs}
    traits = [[current_platform.device_name, cache.kv_cache_layout], sorted(backends), sorted(formats), names]
    replicas, stages = cache.kv_tp_replicas, get_pp_group()
    return KVSpec(
        short_name(config.model_config.model_weights or config.model_config.model),
        *(len(names), 1, 1, "uint8", group_spec.block_size),
        groups=groups,
        variant=" ".join(map(str, itertools.chain(*traits))),
        tp_rank=get_tensor_model_parallel_rank() // replicas,
        tp_size=config.parallel_config.tensor_parallel_size // replicas,
        pp_rank=stages.rank_in_group,
        pp_size=stages.world_size,
    )
