"""Finds the text decoder in a config, and refuses the models whose KV the planner cannot work out."""

import re
from typing import Any

from ucm.base.errors import UnsupportedModelError
from ucm.planner.models.config import Config, as_object, class_facts

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config", "lm_config", "language_model_config")

# Classes set these in code, so they are not among the declared defaults.
_UNDECLARED_DEFAULTS: dict[str, dict[str, Any]] = {
    "cohere2 cohere_compass_text": {"sliding_window_pattern": 4},
    "gemma3_text": {"sliding_window_pattern": 6},
    "gemma4_text gemma4_unified_text": {"global_head_dim": 512},
    "qwen3_next qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_exp_text qwen4_moe_text": {"full_attention_interval": 4},
    "dots3_note_text": {"sliding_window": 512, "swa_kv_lora_rank": 1024, "swa_num_attention_heads": 64},
    "mllama_text_model": {"cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38]},
    "modernbert-decoder": {"sliding_window_pattern": 3},
    "mistral_large4_text": {"no_rope_layer_interval": 4},
    "hunyuan_v1_moe": {"num_shared_experts": 1},
    "beam": {"first_k_dense_replace": 3},
    "deepseek_v4": {"index_n_heads": 64, "index_topk": 512, "o_groups": 8, "o_lora_rank": 1024},
    "dbrx": {"kv_n_heads": 1},
    "axk1 axk2 kimi_linear glm4_moe_lite hy_v3 hy_v4 hy_v4_vl_text laguna mimo_v2_flash ernie4_5_vl_moe_text": {
        "first_k_dense_replace": 1
    },
}

_REFUSED = {
    "unlimited_ocr_text": "its window covers only the generated tokens, so its KV depends on two lengths",
    "blt": "its KV depends on how the text falls into patches",
    "reformer xlnet xlm openai-gpt cpmant prophetnet git": "it has no ordinary KV cache",
    "musicgen musicgen_melody diffusion_gemma_text bert-generation blip_text_model bridgetower_text_model ultrabert "
    "pix2struct_text_model pp_formulanet_text t5gemma2_text": "it is not a causal language model",
    "gemma4_assistant gemma4_unified_assistant": "it is a draft model, which reads the KV of its target",
}

# In a model that transformers does not know, a field with such a name may change what is cached.
_TELLING_FIELD = re.compile(
    r"(^|_)(kv|swa|ssm|ssd|cla|yoco|mla|gqa|mqa|rwkv|lru|loops?|hybrid|conv|d_state|mb_per_layer)(_|$)|key_value"
    r"|window|sliding|mamba|linear_(att|num|key)|lightning|recurren|compress_rat|cross_att|layers?_(types?|pattern)"
    r"|(att(n|ention)|block|mixer)_(types?|layers?|pattern|interval|period|configs?)|(local|global|full)_att|head_dim"
    r"|attn_mode|expand_[kv]"
)
_HARMLESS_FIELD = re.compile(
    r"bias|norm|drop|scal|theta|[rn]ope|rotary|quant|dtype|gate|num_gqa_groups|^(vision|visual|audio|image|mm|mtp)_"
)
_RECURRENT_FIELD = re.compile(r"mamba|ssm|linear|lightning|conv")
_NO_KV = re.compile(r"MaskedLM|Bert|Encoder|ViT|(?i:rwkv|retnet|hyena|llada)")


def find_decoder(fields: dict[str, Any]) -> Config:
    facts = class_facts()
    model_type, nested = _model_type(fields), False
    inherited: dict[str, Any] = {}
    wrapper_is_known = model_type in facts["text_types"]
    while True:
        _refuse_by_type(model_type)
        if Config(model_type, fields, facts["decoders"].get(model_type, {})).flag("is_encoder_decoder"):
            raise UnsupportedModelError("it is an encoder-decoder model, whose KV depends on two lengths")
        nest = next((name for name in _NESTS if fields.get(name) is not None), None)
        text_type = facts["text_types"].get(model_type)
        if nest is None:
            model_type = text_type or model_type
            break
        shared = ("quantization_config", "tie_word_embeddings")
        inherited |= facts["text_defaults"].get(model_type, {}) | {key: fields[key] for key in shared if key in fields}
        fields, nested = as_object(nest, fields[nest]), True
        model_type = _model_type(fields) or text_type or ""
    _refuse_by_type(model_type)
    if model_type in facts["others"] and not nested:
        raise UnsupportedModelError(f"{model_type} is not a causal language model")

    defaults = dict(facts["decoders"].get(model_type, {}))
    for model_types, values in _UNDECLARED_DEFAULTS.items():
        if model_type in model_types.split():
            defaults |= values
    # MPT and DBRX keep some fields a level down.
    lifted = as_object("attn_config", fields.get("attn_config")) | as_object("ffn_config", fields.get("ffn_config"))
    config = Config(model_type, inherited | lifted | fields, defaults)
    if config.get("is_decoder") is not None and "is_decoder" in defaults and not config.flag("is_decoder"):
        raise UnsupportedModelError("it is an encoder, which keeps no KV")
    # PaliGemma's Gemma sets this too, but looks ahead only within the prompt and caches as usual.
    both_ways = config.get("use_bidirectional_attention") in (True, "all") and model_type not in ("gemma", "gemma2")
    if both_ways or config.flag("add_cross_attention"):
        raise UnsupportedModelError("it attends to more than the earlier tokens of its own sequence")
    # Only nested configs are saved without their default values, and a wrapper with its own code has its own.
    if not nested:
        _require_stated(config, "num_hidden_layers", "hidden_size", "num_attention_heads")
    elif not wrapper_is_known:
        _require_stated(config, "num_hidden_layers")
    return config


def _model_type(fields: dict[str, Any]) -> str:
    return str(fields.get("model_type") or "").strip().lower()


def _refuse_by_type(model_type: str) -> None:
    for model_types, reason in _REFUSED.items():
        if model_type in model_types.split():
            raise UnsupportedModelError(reason)


def _require_stated(config: Config, *names: str) -> None:
    stated = Config(config.model_type, config.given)
    lists_layers = any(stated.get(name) for name in ("layer_types", "hybrid_override_pattern", "num_blocks"))
    for name in names:
        if config.get(name) != stated.get(name) and not (name == "num_hidden_layers" and lists_layers):
            raise UnsupportedModelError(f"{name} is missing")


def is_known(config: Config) -> bool:
    return config.model_type in class_facts()["decoders"]


def refuse_unread_fields(config: Config, has_recurrent_layers: bool) -> None:
    """For a model with code of its own, once all that is understood has been read."""
    if _NO_KV.search(f"{config.model_type} {config.get('architectures')}"):
        raise UnsupportedModelError("it has no ordinary KV cache")
    unread = [
        name
        for name, value in config.given.items()
        if value and name not in config.asked and _TELLING_FIELD.search(name) and not _HARMLESS_FIELD.search(name)
    ]
    if has_recurrent_layers:  # they are placed, so what describes them cannot change the KV
        unread = [name for name in unread if not _RECURRENT_FIELD.search(name)]
    if unread:
        raise UnsupportedModelError(f"the meaning of these fields is not known: {', '.join(unread):.200}")
