"""How vLLM's layers are split among ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ucm.base.errors import UnsupportedModelError
from ucm.connectors import cuts
from ucm.connectors.cuts import Cut, Placed, Share, Span


def place(layer: Any) -> Iterable[Placed]:
    if isinstance(layer, QKVParallelLinear):
        cuts.check_loader(layer, QKVParallelLinear)
        return cuts.of_qkv(layer, layer.tp_rank, layer.tp_size, layer.tp_rank)
    if isinstance(layer, ColumnParallelLinear):
        is_merged = isinstance(layer, MergedColumnParallelLinear)
        cuts.check_loader(layer, MergedColumnParallelLinear if is_merged else ColumnParallelLinear)
        return cuts.of_columns(layer, layer.tp_rank, layer.tp_size)
    if isinstance(layer, RowParallelLinear):
        return cuts.of_rows(layer, layer.tp_rank, layer.tp_size)
    if isinstance(layer, VocabParallelEmbedding):
        return cuts.of_vocabulary(layer)
    if isinstance(layer, RoutedExperts):
        return _of_experts(layer)
    if isinstance(layer, MLAAttention):
        return _of_absorbed_weights(layer)
    return []


def ranks_with_one_head(models: Iterable[torch.nn.Module], attention: torch.nn.Module) -> int | None:
    """How many neighbours hold the same KV in this layer, if the projection beside it says so."""
    blocks = (module for model in models for module in model.modules() if attention in module.children())
    projections = (inner for block in blocks for inner in block.modules() if isinstance(inner, QKVParallelLinear))
    counts = {int(projection.num_kv_head_replicas) for projection in projections}
    return counts.pop() if len(counts) == 1 else None


def _of_experts(layer: Any) -> Iterable[Placed]:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if parallel.enable_eplb:
        raise UnsupportedModelError("expert load balancing moves the experts among the ranks")
    if (length := config.intermediate_size_per_partition) != config.intermediate_size_per_partition_unpadded:
        raise UnsupportedModelError(f"the kernel pads each rank's part of the experts in {layer.layer_name}")
    experts = Cut.of(Share(layer.local_num_experts))
    if (slots := layer.expert_map_manager.expert_map) is not None:
        spans = (Span(slot, expert, 1) for expert, slot in enumerate(slots.tolist()) if slot >= 0)
        experts = Cut(len(slots), tuple(spans))
    return cuts.of_experts(layer, experts, Share(length, parallel.tp_rank, parallel.tp_size), config.is_act_and_mul)


def _of_absorbed_weights(layer: Any) -> Iterable[Placed]:
    """MLA keeps its heads' parts of the projection from the latent a second time, for decoding."""
    heads = Cut.of(Share(layer.num_heads, get_tp_group().rank_in_group, get_tp_group().world_size))
    for name in ("W_UV", "W_UK_T"):
        if isinstance(tensor := getattr(layer, name, None), torch.Tensor) and len(tensor) == layer.num_heads:
            yield tensor, (heads, *cuts.uncut(tensor.shape[1:]))
