"""Describes a worker's KV tensors to the store."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec, iter_layer_specs

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.base.spec import KVSpec, LayerGroup
from ucm.connectors.vllm import coded, heads
from ucm.connectors.vllm.keys import model_name
from ucm.connectors.vllm.support import window_tokens


class GroupPages(NamedTuple):
    """One KV cache group's layers on this worker, in the order in which they run."""

    group: int
    spec: KVSpec
    names: list[str]
    pages: list[torch.Tensor]


def describe(config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, Any], codec: str | None) -> list[GroupPages]:
    """With no codec, pages are opaque bytes in the order in which they lie, so every layout copies in long runs.

    Groups that vLLM's own prefix cache leaves out are left out here: it rebuilds them after any hit.
    """
    if codec and config.parallel_config.decode_context_parallel_size > 1:
        raise InvalidArgumentError("a codec needs whole blocks: remove it, or --decode-context-parallel-size")
    described = []
    for number in cache.prefix_cacheable_group_ids:
        group = cache.kv_cache_groups[number]
        if names := sorted(group.layer_names, key=_place_in_model):
            pages = [_as_pages(name, tensors.get(name), cache.num_blocks) for name in names]
            opaque = GroupPages(number, _spec(config, cache, number, names, pages), names, pages)
            described.append(_with_codec(config, group.kv_cache_spec, opaque, tensors, codec) if codec else opaque)
    if heads.is_wanted(config):
        return [head for whole in described for head in heads.split(config, cache, whole, tensors)]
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


def _with_codec(
    config: VllmConfig, group_spec: Any, opaque: GroupPages, tensors: dict[str, Any], codec: str
) -> GroupPages:
    """Attention KV becomes numbers. What stays opaque gets other keys all the same: it is computed on lossy KV."""
    modules, layout = config.compilation_config.static_forward_context, coded.layout_of(tensors[opaque.names[0]])
    pages = list(opaque.pages)
    kinds: dict[coded.Heads, list[int]] = {}
    for layer, name in enumerate(opaque.names):
        backend = modules[name].get_attn_backend().get_name()
        layer_spec = getattr(group_spec, "kv_cache_specs", {}).get(name, group_spec)
        if not (coded.stays_exact(backend) or isinstance(layer_spec, MambaSpec)):
            kind, pages[layer] = coded.as_numbers(name, tensors[name], layer_spec, backend, layout)
            kinds.setdefault(kind, []).append(layer)
    if not kinds:
        return opaque._replace(spec=replace(opaque.spec, variant=f"{opaque.spec.variant} on {codec}"))
    encoded, window = set(itertools.chain(*kinds.values())), opaque.spec.groups[0].window_tokens
    groups = [LayerGroup(layers, **kind._asdict(), window_tokens=window) for kind, layers in kinds.items()]
    for group in opaque.spec.groups:
        if exact := [layer for layer in group.layers if layer not in encoded]:
            groups.append(replace(group, layers=exact))
    return opaque._replace(spec=replace(opaque.spec, groups=groups, layout=layout, codec=codec), pages=pages)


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
    formats = set(map(_format, layer_specs))
    traits = [[current_platform.device_name, cache.kv_cache_layout], sorted(backends), sorted(formats), names]
    traits.append(_context_shard(config))
    block_tokens = resolve_dcp_kv_block_size(group_spec, config.parallel_config.decode_context_parallel_size)
    replicas, stages = cache.kv_tp_replicas, get_pp_group()
    return KVSpec(
        model_name(config.model_config),
        *(len(names), 1, 1, "uint8", block_tokens),
        groups=groups,
        variant=" ".join(map(str, itertools.chain(*traits))),
        tp_rank=get_tensor_model_parallel_rank() // replicas,
        tp_size=config.parallel_config.tensor_parallel_size // replicas,
        pp_rank=stages.rank_in_group,
        pp_size=stages.world_size,
    )


def _format(spec: Any) -> str:
    if isinstance(spec, MambaSpec):
        return f"{spec.shapes} {spec.dtypes} {get_conv_state_layout()}"
    return f"{spec.dtype} {spec.kv_quant_mode.name}"


def _context_shard(config: VllmConfig) -> list[str]:
    """Which of each block's tokens this rank has."""
    parallel, shard = config.parallel_config, []
    if parallel.decode_context_parallel_size > 1:
        shard.append(f"dcp {get_dcp_group().rank_in_group}/{parallel.decode_context_parallel_size}")
    if parallel.prefill_context_parallel_size > 1:
        shard.append(f"pcp {get_pcp_group().rank_in_group}/{parallel.prefill_context_parallel_size}")
    return [*shard, f"by {parallel.cp_kv_cache_interleave_size}"] if shard else []
