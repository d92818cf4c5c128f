"""How SGLang's layers are split among ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ucm.base.errors import UnsupportedModelError
from ucm.connectors import cuts
from ucm.connectors.cuts import Cut, Placed, Share

_PADDED_ON_A_CPU = (
    *("num_attention_heads", "intermediate_size", "intermediate_size_mlp"),
    *("moe_intermediate_size", "shared_expert_intermediate_size"),
)


def place(layer: Any) -> Iterable[Placed]:
    if isinstance(layer, QKVParallelLinear):
        cuts.check_loader(layer, QKVParallelLinear)
        return cuts.of_qkv(layer, *_place_in(layer.tp_group), _place_in(layer.kv_tp_group)[0])
    if isinstance(layer, ColumnParallelLinear):
        is_merged = isinstance(layer, MergedColumnParallelLinear)
        cuts.check_loader(layer, MergedColumnParallelLinear if is_merged else ColumnParallelLinear)
        return cuts.of_columns(layer, *_place_in(layer.tp_group))
    if isinstance(layer, RowParallelLinear):
        return cuts.of_rows(layer, *_place_in(layer.tp_group))
    if isinstance(layer, VocabParallelEmbedding):
        return cuts.of_vocabulary(layer)
    if isinstance(layer, FusedMoE):
        return _of_experts(layer)
    return []


def check_unpadded(config: Any) -> None:
    """On a CPU, SGLang widens a model until the ranks divide it."""
    for name in _PADDED_ON_A_CPU:
        if (original := getattr(config, f"original_{name}", None)) not in (None, getattr(config, name, None)):
            raise UnsupportedModelError(f"SGLang has padded {name} from {original} to {getattr(config, name)}")


def ranks_with_one_head(models: Iterable[torch.nn.Module]) -> int:
    """How many neighbours hold the same KV, in the layers of which each rank has a single head."""
    counts = set()
    for block in (module for model in models for module in model.modules()):
        if any(isinstance(child, RadixAttention) and child.tp_k_head_num == 1 for child in block.children()):
            projections = [inner for inner in block.modules() if isinstance(inner, QKVParallelLinear)]
            counts |= {int(projection.num_kv_head_replicas) for projection in projections} or {0}
    if len(counts) != 1 or 0 in counts:
        raise UnsupportedModelError("each rank has one KV head, and UCM cannot tell which: use fewer ranks")
    return counts.pop()


def _place_in(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank_in_group, group.world_size)


def _of_experts(layer: Any) -> Iterable[Placed]:
    setting = context.get_context().config_leaf
    if setting("enable_eplb") or setting("ep_num_redundant_experts") or setting("init_expert_location") != "trivial":
        raise UnsupportedModelError("expert load balancing moves the experts among the ranks")
    shared = layer.num_fused_shared_experts
    experts = Cut.of(Share(layer.num_local_experts - shared, layer.moe_ep_rank, layer.moe_ep_size), Share(shared))
    inner = Share(layer.intermediate_size_per_partition, layer.moe_tp_rank, layer.moe_tp_size)
    return cuts.of_experts(layer, experts, inner, layer.moe_runner_config.is_gated)
