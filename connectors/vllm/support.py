"""What an engine's model and settings allow. What could not be restored exactly is refused at start."""

from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError

LOAD_MODES = ("auto", "layerwise", "async")

_RESTORABLE = (specs.FullAttentionSpec, specs.SlidingWindowSpec, specs.ChunkedLocalAttentionSpec, specs.MambaSpec)


class Traits(NamedTuple):
    load_mode: str | None  # None for an engine that only saves
    is_saving: bool
    saves_answers: bool
    state_groups: set[int]  # of recurrent layers
    misses_prompt_end: bool  # left alone, vLLM keeps those a block before a prompt's last, or within it
    is_beside_others: bool  # in a MultiConnector
    step_tokens: int

    @classmethod
    def of(cls, config: VllmConfig, cache: specs.KVCacheConfig, is_beside_others: bool) -> "Traits":
        transfer, state_groups = config.kv_transfer_config, _groups_of_kind(cache, specs.MambaSpec)
        block_tokens, hash_tokens = resolve_kv_cache_block_sizes(cache, config)
        return cls(
            load_mode=read_load_mode(config, cache) if transfer.is_kv_consumer else None,
            is_saving=transfer.is_kv_producer,
            # vLLM keeps no recurrent state at an answer's end. R-SWA gives a generated token other KV than a prompt's.
            saves_answers=not (state_groups or _groups_of_kind(cache, specs.RSWASpec)),
            state_groups=state_groups,
            misses_prompt_end=block_tokens != hash_tokens or config.num_prefill_lookahead_tokens > 0,
            is_beside_others=is_beside_others,
            step_tokens=config.scheduler_config.max_num_batched_tokens,
        )


def check_engine(config: VllmConfig, cache: specs.KVCacheConfig) -> None:
    parallel, model = config.parallel_config, config.model_config.model
    has_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size > 1
    if parallel.distributed_executor_backend == "external_launcher" and has_ranks:
        raise InvalidArgumentError("UCM needs one scheduler for all ranks: use --distributed-executor-backend mp")
    if config.model_config.enable_sleep_mode and not hasattr(KVConnectorBase_V1, "unregister_kv_caches"):
        raise InvalidArgumentError("this vLLM does not tell UCM when it sleeps: drop --enable-sleep-mode, or use 0.33")
    if any(group.host_resident or not group.enable_kv_transfer for group in cache.kv_cache_groups):
        raise InvalidArgumentError("with HiSparse, vLLM keeps part of its cache from connectors: turn it or UCM off")
    if not cache.prefix_cacheable_groups:
        raise UnsupportedModelError(f"{model} has no KV that prompts could share: run it without UCM")
    for group in cache.prefix_cacheable_groups:
        for spec in specs.iter_layer_specs(group.kv_cache_spec):
            if isinstance(spec, specs.MambaSpec) and spec.mamba_cache_mode != "align":
                raise InvalidArgumentError("vLLM keeps a recurrent state for UCM only with --enable-prefix-caching")
            if reason := _why_not_restorable(spec):
                raise UnsupportedModelError(
                    f"UCM cannot restore the state of {model}: {reason} ({type(spec).__name__}). "
                    "Run this model without UCM"
                )
    read_load_mode(config, cache)


def may_reuse_prefixes(config: VllmConfig) -> bool:
    """False where vLLM turns its own prefix cache off because a hit would change the result."""
    model = config.model_config
    if envs.VLLM_BATCH_INVARIANT and not config.cache_config.enable_prefix_caching:  # as it does for some backends
        return False
    if model.is_attention_free and not model.pooler_config:  # for those it is only not the default
        return True
    return bool(model.is_prefix_caching_supported)  # mean pooling, say, needs every hidden state


def may_write_before_cancelling(cache: specs.KVCacheConfig, hash_tokens: int) -> bool:
    """The V2 runner zeroes new blocks, and copies partly shared ones into them, before it calls a connector."""
    shares_parts = any(group.kv_cache_spec.block_size != hash_tokens for group in cache.kv_cache_groups)
    return bool(cache.needs_kv_cache_zeroing or shares_parts)


def read_load_mode(config: VllmConfig, cache: specs.KVCacheConfig) -> str:
    transfer = config.kv_transfer_config
    mode = checks.one_of("load_mode", transfer.get_from_extra_config("load_mode", "auto"), LOAD_MODES)
    if cache.has_mamba_layers:
        obstacle = "vLLM reads a recurrent state before it starts a step's loads"
    elif config.aux_output_config.enabled:
        obstacle = "auxiliary outputs let vLLM shorten a hit after its blocks are held"
    elif mode == "auto" and transfer.get_from_extra_config("codec", None):
        return "async"  # decoding needs GPU memory, so it may fail
    else:
        return mode
    if mode == "layerwise":
        raise InvalidArgumentError(f"UCM cannot load layer by layer, since {obstacle}: use load_mode 'auto'")
    return "async"


def can_keep_part_of_load(cache: specs.KVCacheConfig) -> bool:
    """Otherwise vLLM must be told to start the request again: an earlier end needs a window that it has no room for."""
    first, *others = cache.kv_cache_groups
    return not others and bool(specs.is_full_attention_spec(first.kv_cache_spec))


def window_tokens(spec: specs.KVCacheSpec) -> int | None:
    """How many tokens before its end a hit needs, at most. None for all of them."""
    if isinstance(spec, specs.MambaSpec):
        return 1
    if isinstance(spec, specs.SlidingWindowSpec):
        return max(1, int(spec.sliding_window - 1 + getattr(spec, "extra_retained_tokens", 0)))
    return int(spec.attention_chunk_size) if isinstance(spec, specs.ChunkedLocalAttentionSpec) else None


def _groups_of_kind(cache: specs.KVCacheConfig, kind: type) -> set[int]:
    return {
        number
        for number, group in enumerate(cache.kv_cache_groups)
        if any(isinstance(spec, kind) for spec in specs.iter_layer_specs(group.kv_cache_spec))
    }


def _why_not_restorable(spec: Any) -> str | None:
    if not isinstance(spec, _RESTORABLE):
        return "some layers keep something that is not known to depend on the prompt's prefix alone"
    if getattr(spec, "non_causal", False):
        return "its tokens see later ones, so prompts share no prefix"
    return None
