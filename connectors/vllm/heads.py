"""The option `share_tp`: each KV head is stored alone, under a spec that is the same at any tensor-parallel size."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
from vllm.v1.worker.worker_base import WorkerBase

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.base.spec import LayerGroup
from ucm.connectors.vllm import coded, layers
from ucm.connectors.vllm.callers import caller_of_type

if TYPE_CHECKING:
    from ucm.connectors.vllm.pages import GroupPages

# A head's bytes are where the tensor's axis of heads says. CPU_ATTN shuffles them, but only within a head.
_BACKENDS = {*coded.PLAIN_BACKENDS, "CPU_ATTN"}
_FORMATS = ("NONE", "FP8_PER_TENSOR")  # others keep scales in the page


class _Head(NamedTuple):
    number: int
    total: int  # in the layer, over all ranks


class _Page(NamedTuple):
    name: str
    kind: LayerGroup  # with no layers
    tensor: torch.Tensor


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Adds to a reason that it is the option which cannot be had."""
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"UCM cannot share this model between tensor-parallel sizes: {error}. Remove the option share_tp"
        ) from error


def is_wanted(config: VllmConfig) -> bool:
    wanted = config.kv_transfer_config and config.kv_transfer_config.get_from_extra_config("share_tp", False)
    if not isinstance(wanted, bool | None):
        raise InvalidArgumentError(f"share_tp must be true or false, not {wanted!r}")
    return bool(wanted)


def checked(config: VllmConfig, cache: KVCacheConfig) -> KVCacheConfig:
    """A worker's cache, which then also tells of ranks that hold the same heads, so that only one saves them."""
    parallel, replicas = config.parallel_config, []
    with refusing():
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            raise UnsupportedModelError("context parallelism splits pages by token")
        for group in cache.prefix_cacheable_groups:
            for name in group.layer_names:
                if not isinstance(spec := _spec_of(name, group), AttentionSpec):
                    raise UnsupportedModelError("it has recurrent state, which is not stored by heads")
                replicas.append(_replicas(config, name, spec))
    return replace(cache, kv_tp_replicas=math.gcd(*replicas) or 1)


def split(
    config: VllmConfig, cache: KVCacheConfig, described: "GroupPages", tensors: dict[str, Any]
) -> list["GroupPages"]:
    """One for each head of this rank, with all layers that have as many heads. MLA's page counts as a single head."""
    whole = described.spec
    by_head: dict[_Head, list[_Page]] = defaultdict(list)
    for layer, (name, pages) in enumerate(zip(described.names, described.pages, strict=True)):
        kind = replace(next(group for group in whole.groups if layer in group.layers), layers=())
        layer_spec = _spec_of(name, cache.kv_cache_groups[described.group])
        is_encoded = kind.page_shape is None
        numbers = pages.transpose(1, 2) if is_encoded and whole.layout != "packed" else pages
        if _is_latent(layer_spec):
            by_head[_Head(0, 1)].append(_Page(name, kind, numbers))
            continue
        with refusing():
            heads = _own_heads(config, name, layer_spec, tensors[name])
        for own, head in enumerate(heads):
            if is_encoded:
                by_head[head].append(_Page(name, replace(kind, kv_heads=1), numbers[:, own : own + 1]))
            else:
                part = _bytes_of(tensors[name][:, own], len(pages))
                by_head[head].append(_Page(name, replace(kind, page_shape=tuple(part.shape[1:])), part))
    return [_described(described, head, pages) for head, pages in by_head.items()]


def _spec_of(name: str, group: Any) -> Any:
    return getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)


def _is_latent(spec: Any) -> bool:
    """Every rank then has all of the layer's KV."""
    return bool(spec.max_tp_shards == 1)


def _own_heads(config: VllmConfig, name: str, spec: Any, tensor: torch.Tensor) -> list[_Head]:
    attention, group = config.compilation_config.static_forward_context[name], get_tp_group()
    backend = attention.get_attn_backend().get_name()
    is_aiter = backend == "FLASH_ATTN" and current_platform.is_rocm()
    if backend not in _BACKENDS or is_aiter or tensor.shape[1] != spec.num_kv_heads:
        raise UnsupportedModelError(f"the attention backend {backend} has a layout of its own")
    if spec.kv_quant_mode.name not in _FORMATS:
        raise UnsupportedModelError(f"pages of {spec.kv_quant_mode.name} hold scales beside their heads")
    own_count, replicas = spec.num_kv_heads, _replicas(config, name, spec)
    first, count = group.rank_in_group // replicas * own_count, group.world_size // replicas * own_count
    return [_Head(first + number, count) for number in range(own_count)]


def _replicas(config: VllmConfig, name: str, spec: Any) -> int:
    """Neighbouring ranks with the same KV in this layer. Too many would mix heads up, so it is never guessed."""
    ranks = int(config.parallel_config.tensor_parallel_size)
    if _is_latent(spec) or ranks == 1:
        return ranks
    if spec.num_kv_heads > 1:
        return 1
    worker, attention = caller_of_type(WorkerBase), config.compilation_config.static_forward_context[name]
    models = [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]
    if replicas := layers.ranks_with_one_head(models, attention):
        return replicas
    if config.model_config.get_total_num_kv_heads() < ranks:
        raise UnsupportedModelError(f"there are more ranks than KV heads, and UCM cannot tell which {name} has")
    return 1


def _bytes_of(tensor: torch.Tensor, blocks: int) -> torch.Tensor:
    """[blocks, the kernel's blocks in each, tokens, bytes]. Every layout has a head's bytes in this order."""
    return torch.unflatten(tensor.view(torch.uint8), 0, (blocks, -1))


def _described(whole: "GroupPages", head: _Head, pages: list[_Page]) -> "GroupPages":
    kinds = [page.kind for page in pages]
    groups = [replace(kind, layers=[n for n, its in enumerate(kinds) if its == kind]) for kind in dict.fromkeys(kinds)]
    is_encoded = any(kind.page_shape is None for kind in kinds)
    spec = replace(
        whole.spec,
        layers=len(pages),
        groups=groups,
        layout="packed",
        variant=f"{whole.spec.variant} by head on {whole.spec.codec}",
        codec=whole.spec.codec if is_encoded else None,
        tp_rank=head.number,
        tp_size=head.total,
    )
    return whole._replace(spec=spec, names=[page.name for page in pages], pages=[page.tensor for page in pages])
