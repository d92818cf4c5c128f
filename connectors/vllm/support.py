"""Refuses at start the models and settings whose state could not be restored exactly."""

from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1 import kv_cache_interface as specs

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError

LOAD_MODES = ("auto", "layerwise", "async")

_FULL = (specs.FullAttentionSpec, specs.MLAAttentionSpec)
_SLIDING = (specs.SlidingWindowSpec, specs.SlidingWindowMLASpec)


def check_engine(config: VllmConfig, cache: specs.KVCacheConfig) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise InvalidArgumentError(
            "UCM cannot store blocks that are split over ranks by token: set --decode-context-parallel-size and "
            "--prefill-context-parallel-size to 1"
        )
    has_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size > 1
    if parallel.distributed_executor_backend == "external_launcher" and has_ranks:
        raise InvalidArgumentError("UCM needs one scheduler for all ranks: use --distributed-executor-backend mp")
    if config.model_config.enable_sleep_mode and not hasattr(KVConnectorBase_V1, "unregister_kv_caches"):
        raise InvalidArgumentError("this vLLM does not tell UCM when it sleeps: drop --enable-sleep-mode, or use 0.33")
    if not cache.kv_cache_groups:
        raise UnsupportedModelError(f"{config.model_config.model} has no KV cache: run it without UCM")
    for group in cache.kv_cache_groups:
        for spec in specs.iter_layer_specs(group.kv_cache_spec):
            if reason := _why_not_restorable(group, spec):
                raise UnsupportedModelError(
                    f"UCM cannot restore the state of {config.model_config.model}: {reason} "
                    f"({type(spec).__name__}). Run this model without UCM"
                )
    read_load_mode(config, cache)


def may_reuse_prefixes(config: VllmConfig) -> bool:
    """False where vLLM turns its own prefix cache off because a hit would change the result."""
    if envs.VLLM_BATCH_INVARIANT and not config.cache_config.enable_prefix_caching:  # as it does for some backends
        return False
    return bool(config.model_config.is_prefix_caching_supported)  # mean pooling, say, needs every hidden state


def may_write_before_cancelling(cache: specs.KVCacheConfig, hash_tokens: int) -> bool:
    """The V2 runner zeroes new blocks, and copies partly shared ones into them, before it calls a connector."""
    shares_parts = any(group.kv_cache_spec.block_size != hash_tokens for group in cache.kv_cache_groups)
    return bool(cache.needs_kv_cache_zeroing or shares_parts)


def read_load_mode(config: VllmConfig, cache: specs.KVCacheConfig) -> str:
    """`auto` becomes `async` where vLLM could not recover from a layer-wise load that fails."""
    mode = checks.one_of("load_mode", config.kv_transfer_config.get_from_extra_config("load_mode", "auto"), LOAD_MODES)
    if not can_keep_part_of_load(cache):
        obstacle = "the model has sliding windows or several KV cache groups; use load_mode 'async'"
    elif config.max_concurrent_batches > 1:  # the next step would be running on the bad KV already
        obstacle = "steps overlap; add --no-async-scheduling and drop pipeline parallelism, or use load_mode 'async'"
    elif config.use_v2_model_runner:  # it would go on from where the failed step ended
        obstacle = "it uses the V2 model runner; set VLLM_USE_V2_MODEL_RUNNER=0, or use load_mode 'async'"
    else:
        return mode
    if mode == "layerwise":
        raise InvalidArgumentError(f"vLLM cannot recompute a failed layer-wise load when {obstacle}")
    return "async"


def can_keep_part_of_load(cache: specs.KVCacheConfig) -> bool:
    """Otherwise vLLM must be told to start the request again: an earlier end needs a window that it has no room for."""
    first, *others = cache.kv_cache_groups
    return not others and all(type(spec) in _FULL for spec in specs.iter_layer_specs(first.kv_cache_spec))


def window_tokens(spec: specs.KVCacheSpec) -> int | None:
    """How many tokens before its end a hit needs, at most. None for all of them."""
    if type(spec) in _SLIDING:
        return max(1, int(spec.sliding_window - 1 + getattr(spec, "extra_retained_tokens", 0)))
    return int(spec.attention_chunk_size) if type(spec) is specs.ChunkedLocalAttentionSpec else None


def _why_not_restorable(group: specs.KVCacheGroupSpec, spec: Any) -> str | None:
    if isinstance(spec, specs.MambaSpec):
        return "it has recurrent layers, whose state vLLM overwrites in place"
    if type(spec) not in (*_FULL, *_SLIDING, specs.ChunkedLocalAttentionSpec):
        return "some layers keep something other than one entry for each token"
    if spec.tokens_per_state != 1 or not spec.prefix_cacheable:
        return "some layers keep a running summary of several tokens"
    if getattr(spec, "non_causal", False):
        return "its tokens see later ones, so prompts share no prefix"
    if group.host_resident or not group.enable_kv_transfer:
        return "vLLM keeps part of its cache from connectors"
    return None
