"""Reads the fields of a config under all their spellings, with the defaults of its class in transformers."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.planner.numbers import parse_count

MAX_LAYERS = 4096

_MAX_VALUE = 1 << 40
_TRUTH = {"true": True, "1": True, "false": False, "0": False}

# After each field's usual name come its other names, by precedence.
_SPELLINGS = {
    names[0]: names
    for names in map(
        str.split,
        [
            "num_hidden_layers n_layer n_layers num_layers num_transformer_layers",
            "hidden_size n_embd n_embed d_model model_dim dim",
            "num_attention_heads n_head n_heads num_heads attention_heads num_query_heads",
            "num_key_value_heads num_kv_heads n_head_kv n_kv_heads kv_n_heads num_attention_groups num_query_groups",
            "head_dim attention_head_dim kv_channels hidden_size_per_head head_size dim_head",
            "sliding_window sliding_window_size attention_window_size local_attention_window",
            "sliding_window_pattern _sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers",
            "layer_types layers_block_type",
            "max_position_embeddings n_positions max_seq_len seq_length max_sequence_length max_context_length",
            "vocab_size padded_vocab_size",
            "intermediate_size ffn_hidden_size n_inner ffn_dim hidden_dim block_ff_dim dff",
            "hidden_act hidden_activation activation_function mlp_hidden_act activation",
            "num_experts num_local_experts n_routed_experts moe_num_experts",
            "num_experts_per_tok num_experts_per_token experts_per_token moe_top_k moe_topk moe_k top_k_experts",
            "moe_latent_size routed_expert_hidden_size",
            "moe_intermediate_size expert_ffn_hidden_size",
            "num_shared_experts n_shared_experts moe_num_shared_experts num_shared_expert",
            "shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
            "share_expert_dim",
            "first_k_dense_replace num_dense_layers num_dense_blocks moe_layer_start_index",
            "decoder_sparse_step interleave_moe_layer_step moe_layer_interval expert_layer_period",
            "mamba_d_state ssm_state_size state_size",
            "mamba_d_conv conv_kernel",
            "mamba_expand expand",
            "mamba_n_groups mamba_ngroups mamba_num_groups n_groups",
        ],
    )
}


@functools.cache
def class_facts() -> dict[str, Any]:
    """What `tools/model_shapes.py defaults` learnt from transformers, which is too slow to import."""
    facts: dict[str, Any] = json.loads(resources.files(__package__).joinpath("defaults.json").read_bytes())
    return facts


@dataclass(frozen=True)
class Config:
    model_type: str
    given: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    layer: int | None = None  # in the view of one layer, a list stands for that layer's entry
    asked: set[str] = field(default_factory=set)  # shared by all views: any other field was not understood

    def overridden(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, overrides={**self.overrides, **values})

    def find(self, name: str) -> tuple[str, Any]:
        """The spelling and the value. A null in the file turns a default off, as it does in transformers."""
        spellings = _SPELLINGS.get(name, [name])
        self.asked.update(spellings)
        for source in (self.overrides, self.given, self.defaults):
            if present := [spelling for spelling in spellings if spelling in source]:
                spelling = next((spelling for spelling in present if source[spelling] is not None), name)
                return spelling, source.get(spelling)
        return name, None

    def get(self, name: str) -> Any:
        return self.find(name)[1]

    def optional(self, name: str) -> int:
        """0 for a field that is missing or turned off."""
        spelling, value = self.find(name)
        if isinstance(value, list) and self.layer is not None:
            value = self.entry(spelling, value)
        return 0 if value in (None, -1, "-1", "auto") else parse_count(spelling, value, 0, _MAX_VALUE)

    def count(self, name: str) -> int:
        if self.get(name) is None:
            raise UnsupportedModelError(f"{name} is missing")
        return self.optional(name) or parse_count(self.find(name)[0], 0, 1, _MAX_VALUE)

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if value is not None and str(value).strip().lower() not in _TRUTH:
            raise InvalidArgumentError(f"{name} must be true or false, not {value!r:.60}")
        return value is not None and _TRUTH[str(value).strip().lower()]

    def items(self, name: str) -> list[Any] | None:
        spelling, value = self.find(name)
        if value is not None and not isinstance(value, list):
            raise InvalidArgumentError(f"{spelling} must be a list, not {value!r:.60}")
        return value

    def numbers(self, name: str) -> list[int] | None:
        items = self.items(name)
        return items and [parse_count(name, int(item) if isinstance(item, bool) else item) for item in items]

    def section(self, name: str) -> "Config":
        return Config(self.model_type, as_object(name, self.get(name)), layer=self.layer)

    def entry(self, name: str, items: list[Any]) -> Any:
        assert self.layer is not None
        if self.layer >= len(items):
            raise InvalidArgumentError(f"{name} has {len(items)} entries, which is fewer than there are layers")
        return items[self.layer]


def as_object(name: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InvalidArgumentError(f"{name} must be an object, not {value!r:.60}")
    return value or {}
