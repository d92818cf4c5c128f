"""The options `reuse`, `compress` and `guard`, and the engines that can serve them."""

import inspect
import pkgutil
from dataclasses import replace
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.compression import Compress, Guard
from ucm.connectors.vllm.support import may_reuse_prefixes
from ucm.reuse import ChunkReuse

OPTIONS = ("reuse", "compress", "guard")

_GUARD_OPTIONS = [name for name in inspect.signature(Guard).parameters if name != "on_alert"]


class Features(NamedTuple):
    reuse: ChunkReuse | None
    compress: Compress | None
    guard: Guard | None

    @classmethod
    def read(cls, config: VllmConfig, cache: KVCacheConfig) -> "Features | None":
        """None if they are off."""
        reuse, compress, guard = (config.kv_transfer_config.get_from_extra_config(name, None) for name in OPTIONS)
        if guard is not None and compress is None:
            raise InvalidArgumentError("the option `guard` watches compression: give `compress` too")
        if reuse is None and compress is None:
            return None
        features = cls(
            None if reuse is None else ChunkReuse.parse(checks.text("reuse", reuse)),
            None if compress is None else _read_compress(checks.text("compress", compress)),
            None if guard is None else _read_guard(guard),
        )
        if obstacle := _obstacle(config, cache):
            raise refusal(obstacle)
        return features


def refusal(obstacle: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"UCM's `reuse` and `compress` cannot serve this engine: {obstacle}. Without them, its exact KV is still stored"
    )


def _read_compress(text: str) -> Compress:
    setting = Compress.parse(text)
    if setting.quantize:
        raise InvalidArgumentError(
            f"vLLM's pages hold no {setting.quantize}: give `compress` a method and a ratio, and that as `codec`"
        )
    if setting.is_capped or not setting.removed_share:
        raise InvalidArgumentError(
            "in vLLM, `compress` takes a method and a ratio, as in 'kvzip,ratio=0.7', and no cap"
        )
    if {setting.heads, setting.layers} - {None, "uniform"}:
        raise InvalidArgumentError("in vLLM, all heads and layers keep as many entries: leave out `heads` and `layers`")
    if setting.method == "kvzip":
        return replace(setting, options={"consensus": True, **setting.options})
    return setting


def _read_guard(given: Any) -> Guard:
    if not isinstance(given, dict):
        raise InvalidArgumentError(f'guard must be an object such as {{"sample": 0.01}}, not {given!r}')
    options = {checks.one_of("guard option", name, _GUARD_OPTIONS): value for name, value in given.items()}
    if "score" in options:
        try:
            options["score"] = pkgutil.resolve_name(checks.text("score", options["score"]))
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidArgumentError(f"the guard's score must name a function, as 'module:name': {error}") from error
    return Guard(**options)


def _obstacle(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    model, parallel, speculation = config.model_config, config.parallel_config, config.speculative_config
    first, *others = (group.kv_cache_spec for group in cache.kv_cache_groups)
    is_plain = type(first) is FullAttentionSpec and not (others or first.sliding_window or first.attention_chunk_size)
    splits_tokens = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
    obstacles = {
        "its kv_role is not kv_both": config.kv_transfer_config.kv_role != "kv_both",
        "it does not generate text": model.runner_type != "generate" or not may_reuse_prefixes(config),
        "it has windows, latent attention or recurrent layers": not is_plain,
        "its KV is quantized; use --kv-cache-dtype auto": is_plain and first.kv_quant_mode.name != "NONE",
        "its positions have several axes": model.uses_mrope,
        "it has pipeline or context parallelism": parallel.pipeline_parallel_size > 1 or splits_tokens,
        "its experts are spread over several engines": parallel.data_parallel_size > 1 and model.is_moe,
        "its drafter has layers of its own": speculation
        and (speculation.use_eagle() or speculation.uses_draft_model()),
        "it gives auxiliary outputs": config.aux_output_config.enabled,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)
