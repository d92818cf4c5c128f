"""What SGLang's page hashes leave out: the weights, and the settings that change what they compute."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context as context

from ucm.base.keys import digest_of
from ucm.connectors import whole
from ucm.connectors.fingerprint import fingerprint
from ucm.connectors.sglang import layers

_SETTINGS = (
    *("device", "dtype", "quantization", "model_impl", "is_embedding", "forward_hooks"),
    *("kv_cache_dtype", "prefill_kv_cache_dequant_dtype", "qsa_indexer_dtype", "enable_deepseek_v4_fp4_indexer"),
    *("dsa_prefill_backend", "dsa_decode_backend", "dsv4_prefill_backend", "dsv4_attn_backend"),
    *("mamba_ssm_dtype", "mamba_backend", "enable_int8_mamba_checkpoint"),
    *("linear_attn_backend", "linear_attn_prefill_backend", "linear_attn_decode_backend"),
    *("enable_deterministic_inference", "rl_on_policy_target", "enable_tf32_matmul", "enable_quant_communications"),
    *("mm_process_config", "image_processor_backend", "enable_precise_embedding_interpolation"),
    *("dllm_algorithm", "enable_mis"),
    *("speculative_algorithm", "speculative_draft_attention_backend", "speculative_draft_kv_cache_dtype"),
    *("speculative_draft_model_revision", "speculative_draft_model_quantization", "speculative_draft_window_size"),
)
_VARIABLES = ("SGLANG_USE_HND_KVCACHE", "SGLANG_MAMBA_SSM_DTYPE")
# Scales from --quantization-param-path, and numbers whose defaults another release of transformers could change.
_NUMBERS = ("k_scale", "v_scale", "k_scale_float", "v_scale_float", "variance_epsilon", "scaling", "base", "logit_cap")
_PLACES_AND_RELEASES = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")


def digest_of_settings() -> bytes:
    published = context.get_context()
    if not published.is_config_namespace_published("model"):
        return b""
    described = [published.config_leaf(name) for name in _SETTINGS]
    described += [context.attention_backends(), [os.environ.get(name) for name in _VARIABLES]]
    scales = b""
    if path := context.get_model().quantization_param_path:
        with contextlib.suppress(OSError):  # the scales in use count as weights too
            scales = Path(path).read_bytes()
    return digest_of(_as_json(described), scales)


def shown_settings() -> dict[str, str]:
    """Those that are set, for people."""
    published = context.get_context()
    return {name: str(value)[:100] for name in _SETTINGS if (value := published.config_leaf(name))}


def has_hidden_weights() -> bool:
    """KTransformers and expert packs keep experts outside the model's tensors."""
    published = context.get_context()
    if not published.is_config_namespace_published("model"):
        return False
    return bool(published.config_leaf("kt_weight_path")) or published.config_leaf("load_format") == "expert_pack"


def digest_of_config(runner: Any) -> bytes:
    return digest_of(_as_json([type(runner.model).__name__, _changed_fields(runner.model_config.hf_config)]))


def digest_of_adapters(runner: Any) -> bytes:
    """Those of the command line, whose ids are made of a name and a path. Any other gets a random id."""
    parts = []
    for adapter_id in sorted(each.lora_id for each in context.get_lora().lora_paths or []):
        if adapter := runner.lora_manager.loras.get(adapter_id):
            tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
            for layer in adapter.layers:
                tensors |= layer.weights
            parts += [_as_json([adapter_id, adapter.scaling]), fingerprint(sorted(tensors.items()))]
    return digest_of(*parts)


def digest_of_weights(model: Any) -> bytes:
    held = [vars(module).get(name) for module in model.modules() for name in _NUMBERS]
    numbers = [number for number in held if isinstance(number, int | float)]
    tensors = [(name, value) for name, value in model.state_dict().items() if hasattr(value, "data_ptr")]
    return digest_of(_as_json(numbers), fingerprint(tensors))


def reading_of_weights(models: list[Any], constants: list[bytes]) -> bytes:
    """This rank's part of a name that does not depend on how the weights are split."""
    facts = {f"config {constant.hex()}": b"" for constant in constants}  # not every rank has a draft's
    for number, model in enumerate(models):
        for path, module in model.named_modules(remove_duplicate=False):
            if numbers := {
                name: value for name in _NUMBERS if isinstance(value := vars(module).get(name), int | float)
            }:
                facts[f"the numbers of {path} in model {number}"] = _as_json(numbers)
    return whole.read(models, layers.place, facts)


def digest_of_sample(model: Any) -> bytes:
    """Of one small weight, which is enough to notice that all have been lost."""
    vectors = (weight for weight in model.parameters() if weight.ndim == 1 and weight.is_floating_point())
    sample = next(vectors, None)
    return b"" if sample is None else fingerprint([("", sample)])


def _changed_fields(config: Any) -> dict[str, Any]:
    """Without those at their defaults, so that a release of transformers may add some."""
    defaults = {}
    with contextlib.suppress(Exception):  # a class with no defaults may raise anything
        defaults = vars(type(config)())
    changed = {}
    for name, value in vars(config).items():
        if name in _PLACES_AND_RELEASES:
            continue
        if hasattr(value, "to_diff_dict"):
            if inner := _changed_fields(value):
                changed[name] = inner
        elif value != defaults.get(name):
            changed[name] = value
    return changed


def _as_json(described: object) -> bytes:
    return json.dumps(described, sort_keys=True, default=str).encode()
