"""Estimates a decoder's weights from its config. Norms, biases, draft layers and vision towers are left out."""

from dataclasses import dataclass

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.planner.models.config import Config, as_object
from ucm.planner.models.kinds import Kind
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

_BITS_BY_METHOD = {"fp8": 8.0, "fbgemm_fp8": 8.0, "mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.5}


@dataclass(frozen=True)
class Parameters:
    total: int
    active: int
    prefill: int
    size_bytes: int | None


@dataclass(frozen=True)
class _Mlp:
    always: int
    routed: int = 0
    chosen: int = 0


def estimate_parameters(config: Config, views: list[tuple[Config, Kind]], layers: list[Layer]) -> Parameters | None:
    """None where the config does not say enough."""
    if config.model_type in _UNLIKE_THE_REST.split():
        return None
    try:
        mlps = [_mlp(view, kind) for view, kind in views]
        mixers = [_mixer(view, kind, layer) for (view, kind), layer in zip(views, layers, strict=True)]
        embeddings = config.count("vocab_size") * config.count("hidden_size")
        embeddings *= 1 if config.flag("tie_word_embeddings") else 2
        per_layer_input = config.optional("vocab_size_per_layer_input") * config.optional("hidden_size_per_layer_input")
    except InvalidArgumentError:
        return None
    embeddings += per_layer_input * len(layers)
    always, routed = sum(mixers) + sum(mlp.always for mlp in mlps), sum(mlp.routed for mlp in mlps)
    used = [mixer + mlp.always + mlp.chosen for mixer, mlp in zip(mixers, mlps, strict=True)]
    return Parameters(
        total=embeddings + always + routed,
        active=embeddings + sum(used),
        prefill=sum(count * layer.passes for count, layer in zip(used, layers, strict=True)),
        size_bytes=_size_bytes(config, embeddings, always, routed),
    )


def _mixer(view: Config, kind: Kind, layer: Layer) -> int:
    parameters = _attention(view, layer.attention, layer.caches > 0) if layer.attention else 0
    if not kind.recurrent:
        return parameters
    if (mixer := read_mixer(view)) is None:
        raise UnsupportedModelError("a recurrent layer of unknown design")
    return parameters + mixer.parameters


def _attention(view: Config, attention: Attention, has_kv: bool) -> int:
    hidden, heads = view.count("hidden_size"), attention.query_heads
    query, output = heads * attention.key_dim, heads * attention.value_dim
    if attention.latent_dim:
        rank, query_rank = view.count("kv_lora_rank"), view.optional("q_lora_rank")
        expanded = query + output - heads * (attention.latent_dim - rank)
        queries = query_rank * (hidden + query) if query_rank else hidden * query
        return queries + hidden * (attention.latent_dim + output) + rank * expanded
    gate = output if view.model_type in _GATED_ATTENTION.split() else 0
    return hidden * (query + output + gate + has_kv * attention.elements_per_token())


def _mlp(view: Config, kind: Kind) -> _Mlp:
    if view.model_type in _WITHOUT_MLP or (view.model_type == "nemotron_h" and kind not in (Kind.MLP, Kind.MOE)):
        return _Mlp(0)
    hidden, matrices = view.count("hidden_size"), 2 if view.model_type in _UNGATED.split() else 3
    experts = view.optional("num_experts")
    if experts < 2 or not _has_experts(view, kind):
        return _Mlp(matrices * hidden * _dense_width(view, matrices))
    width = view.optional("moe_intermediate_size") or view.count("intermediate_size")
    shared = view.optional("shared_intermediate_size") or view.optional("num_shared_experts") * width
    if view.model_type == "llama4_text" or view.flag("enable_moe_block"):
        shared = view.count("intermediate_size")
    expert = matrices * (view.optional("moe_latent_size") or hidden) * width
    return _Mlp(hidden * (matrices * shared + experts), experts * expert, view.count("num_experts_per_tok") * expert)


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


def _size_bytes(config: Config, embeddings: int, always: int, routed: int) -> int | None:
    """What is not quantized takes 16 bits, as engines load even float32 checkpoints that way."""
    try:
        quantization = config.section("quantization_config")
        bits = _quantized_bits(quantization) if quantization.given else 16
    except InvalidArgumentError:
        return None
    experts_only = routed and quantization.get("quant_method") == "mxfp4"
    return int(16 * embeddings + (16 if experts_only else bits) * always + bits * routed) // 8 if bits else None


def _quantized_bits(quantization: Config) -> float:
    """With the scales. 0 for a scheme that is not known."""
    method = str(quantization.get("quant_algo") or quantization.get("quant_method")).lower()
    if method in _BITS_BY_METHOD:
        return _BITS_BY_METHOD[method]
    if method == "bitsandbytes":
        return 4.5 if quantization.flag("load_in_4bit") else 8
    groups = list(quantization.section("config_groups").given.values())
    scheme = Config("", as_object("config_groups", groups[0])).section("weights") if len(groups) == 1 else quantization
    bits, group_size = scheme.optional("bits") or scheme.optional("num_bits"), scheme.optional("group_size")
    return bits + (16 / group_size if bits and group_size else 0)
