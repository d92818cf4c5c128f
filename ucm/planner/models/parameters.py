"""Estimates a decoder's weights from its config. Norms, biases, draft layers and vision towers are left out."""

from dataclasses import dataclass

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.planner.models import pooling
from ucm.planner.models.config import Config
from ucm.planner.models.kinds import Kind
from ucm.planner.models.quantization import Module, weight_bytes
from ucm.planner.models.recurrent import read_mixer
from ucm.planner.models.shape import Attention, Layer

# Their MLPs have two matrices, where most have a third as a gate.
_UNGATED = """arcee apertus apertus1p5_text biogpt bloom codegen ctrl falcon gpt2 gpt-sw3 gpt_bigcode gpt_neo
    gpt_neox gpt_neox_japanese gptj jais2 mpt nanochat nemotron nemotron_h opt persimmon phi starcoder2 xglm
    refinedweb refinedwebmodel"""
# Their query projection also gives a gate for the output.
_GATED_ATTENTION = "afmoe qwen3_next qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_exp_text qwen4_moe_text"
# These share weights between layers, or have large parts that the sums below do not know.
_UNLIKE_THE_REST = "zamba zamba2 longcat_flash jetmoe hrm_text doge dory phi4_multimodal qwen4_text qwen4_exp_text"
_WITHOUT_MLP = ("mamba", "mamba2", "falcon_mamba")

# The names that checkpoints give to the parts of a layer.
_ATTENTION = ("self_attn", "attn", "mixer")
_RECURRENT = ("linear_attn", "mamba", "mixer", "conv")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "mixer")


@dataclass(frozen=True)
class Parameters:
    total: int
    active: int
    prefill: int
    size_bytes: int | None


def estimate_parameters(config: Config, views: list[tuple[Config, Kind]], layers: list[Layer]) -> Parameters | None:
    """None where the config does not say enough."""
    if config.model_type in _UNLIKE_THE_REST.split():
        return None
    try:
        modules = [
            [*_attention(view, layer), *_recurrent(view, kind), *_mlp(view, kind)]
            for (view, kind), layer in zip(views, layers, strict=True)
        ]
        embeddings = config.count("vocab_size") * config.count("hidden_size")
        embeddings *= 1 if config.flag("tie_word_embeddings") else 2
        per_layer_input = config.optional("vocab_size_per_layer_input") * config.optional("hidden_size_per_layer_input")
    except InvalidArgumentError:
        return None
    embeddings += per_layer_input * len(layers)
    used = [sum(module.active_parameters for module in layer) for layer in modules]
    return Parameters(
        total=embeddings + sum(module.parameters for layer in modules for module in layer),
        active=embeddings + sum(used),
        prefill=sum(count * layer.passes for count, layer in zip(used, layers, strict=True)),
        size_bytes=weight_bytes(config, embeddings, modules),
    )


def _modules(parents: tuple[str, ...], matrices: dict[str, int]) -> list[Module]:
    """A key of `matrices` lists the names that one matrix may have."""
    return [
        Module(tuple(f"{parent}.{name}" for parent in parents for name in names.split()), parameters, parameters)
        for names, parameters in matrices.items()
        if parameters
    ]


def _recurrent(view: Config, kind: Kind) -> list[Module]:
    if not kind.recurrent:
        return []
    if (mixer := read_mixer(view)) is None:
        raise UnsupportedModelError("a recurrent layer of unknown design")
    output = mixer.parameters // 3  # in most designs, the inputs are twice as wide or a little more
    return _modules(_RECURRENT, {"in_proj in_proj_qkv in_proj_qkvz": mixer.parameters - output, "out_proj": output})


def _attention(view: Config, layer: Layer) -> list[Module]:
    if (attention := layer.attention) is None:
        return []
    if view.model_type == pooling.MODEL_TYPE:
        return _modules(_ATTENTION, _pooling_matrices(view, attention, layer))
    if attention.latent_dim:
        return _modules(_ATTENTION, _latent_matrices(view, attention))
    hidden, output = view.count("hidden_size"), attention.query_heads * attention.value_dim
    gate = output if view.model_type in _GATED_ATTENTION.split() else 0
    kv_heads = attention.kv_heads if layer.caches else 0
    matrices = {
        "q_proj qkv_proj": hidden * (attention.query_heads * attention.key_dim + gate),
        "k_proj qkv_proj": hidden * kv_heads * attention.key_dim,
        "v_proj qkv_proj": hidden * kv_heads * attention.value_dim,
        "o_proj": hidden * output,
    }
    return _modules(_ATTENTION, matrices)


def _latent_matrices(view: Config, attention: Attention) -> dict[str, int]:
    hidden, heads = view.count("hidden_size"), attention.query_heads
    query, output = heads * attention.key_dim, heads * attention.value_dim
    rank, query_rank = view.count("kv_lora_rank"), view.optional("q_lora_rank")
    return {
        "q_a_proj": hidden * query_rank,
        "q_b_proj q_proj": (query_rank or hidden) * query,
        "kv_a_proj_with_mqa": hidden * attention.latent_dim,
        "kv_b_proj": rank * (query + output - heads * (attention.latent_dim - rank)),
        "o_proj": hidden * output,
    }


def _pooling_matrices(view: Config, window: Attention, layer: Layer) -> dict[str, int]:
    hidden, query_rank, output_rank = view.count("hidden_size"), view.count("q_lora_rank"), view.count("o_lora_rank")
    channels, index_elements = window.query_heads * window.latent_dim, layer.index_elements or 0
    matrices = {
        "q_a_proj wq_a": hidden * query_rank,
        "q_b_proj wq_b": query_rank * channels,
        "kv_proj wkv": hidden * window.latent_dim,
        "o_a_proj wo_a": channels * output_rank,
        "o_b_proj wo_b": view.count("o_groups") * output_rank * hidden,
    }
    if layer.pooled:
        matrices["compressor"] = hidden * window.latent_dim * (4 if index_elements else 2)
        matrices["indexer"] = hidden * index_elements * 4 + query_rank * layer.pooled.index_channels
    return matrices


def _mlp(view: Config, kind: Kind) -> list[Module]:
    if view.model_type in _WITHOUT_MLP or (view.model_type == "nemotron_h" and kind not in (Kind.MLP, Kind.MOE)):
        return []
    names = ["up_proj gate_up_proj w3", "down_proj w2"]
    if view.model_type not in _UNGATED.split():
        names.append("gate_proj gate_up_proj w1")
    hidden, experts = view.count("hidden_size"), view.optional("num_experts")
    if experts < 2 or not _has_experts(view, kind):
        return _modules(_MLP, dict.fromkeys(names, hidden * _dense_width(view, len(names))))
    width = view.optional("moe_intermediate_size") or view.count("intermediate_size")
    shared_width = view.optional("shared_intermediate_size") or view.optional("num_shared_experts") * width
    if view.model_type == "llama4_text" or view.flag("enable_moe_block"):
        shared_width = view.count("intermediate_size")
    shared_parents = tuple(f"{parent}.{name}" for parent in _MLP for name in ("shared_expert", "shared_experts"))
    shared = _modules(shared_parents, dict.fromkeys(names, hidden * shared_width))
    matrix, chosen = (view.optional("moe_latent_size") or hidden) * width, view.count("num_experts_per_tok")
    routed = [
        Module(first.names, experts * matrix, chosen * matrix, is_routed=True)
        for first in _modules(tuple(f"{parent}.experts.0" for parent in _MLP), dict.fromkeys(names, matrix))
    ]
    return [*_modules(_MLP, {"gate router": hidden * experts}), *shared, *routed]


def _dense_width(view: Config, matrices: int) -> int:
    hidden = view.count("hidden_size")
    if "ffn_mult" in view.overrides and view.get("intermediate_size") is None:
        return int(_decimal(view, "ffn_mult") * hidden * 2 / 3)
    if view.model_type == "granitemoehybrid":
        return view.count("shared_intermediate_size")
    width = view.optional("intermediate_size_mlp") or view.optional("dense_intermediate_size")
    if matrices == 2 and not view.optional("intermediate_size"):
        return (view.optional("expansion_ratio") or 4) * hidden
    width = width or view.count("intermediate_size")
    if view.model_type in ("qwen", "recurrent_gemma"):  # they count the gate as well
        return width // 2
    return width * 2 // 3 if view.flag("block_auto_adjust_ff_dim") else width


def _has_experts(view: Config, kind: Kind) -> bool:
    index = view.layer or 0
    if kind is Kind.MOE or view.model_type == "nemotron_h":
        return kind is Kind.MOE
    if types := view.items("mlp_layer_types"):
        return bool(view.entry("mlp_layer_types", types) != "dense")
    if isinstance(view.get("moe_layer_freq"), list):
        return view.optional("moe_layer_freq") > 0
    if index < view.optional("first_k_dense_replace") or index in (view.numbers("mlp_only_layers") or ()):
        return False
    return (index + 1) % (view.optional("decoder_sparse_step") or 1) == 0


def _decimal(view: Config, name: str) -> float:
    try:
        value = float(view.get(name) or 0)
    except (TypeError, ValueError, OverflowError):
        value = -1
    if not 0 <= value < 1e6:
        raise InvalidArgumentError(f"{name} must be a small positive number")
    return value
