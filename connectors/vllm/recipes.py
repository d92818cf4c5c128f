"""Tells the store how this engine makes its keys, for `ucm explain`."""

import json
import os
from typing import Any

from vllm.config import VllmConfig

from ucm.base.recipe import Recipe
from ucm.base.spec import KVSpec
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.tracked import Tracked

_DIGITS = 12


class Recipes:
    def __init__(self, config: VllmConfig, chain_spec: KVSpec, shards: Shards) -> None:
        self._config = config
        self._chain_spec = chain_spec
        self._shards = shards
        self._last_digest = b""

    def note(self, tracked: Tracked) -> None:
        """There is one for each set of weights, and each adapter."""
        if tracked.chain is None or (digest := tracked.chain.origin.digest) == self._last_digest:
            return
        self._last_digest = digest
        config, origin, lora = self._config, tracked.chain.origin, tracked.request.lora_request
        model = config.model_config
        parts = self._settings() | {"weights": b"".join(origin.base).hex()[:_DIGITS]}
        if lora:
            parts["adapter"] = f"{lora.lora_name} {b''.join(origin.adapter).hex()[:_DIGITS]}"
        tokenizer = os.path.abspath(model.tokenizer) if os.path.exists(model.tokenizer) else model.tokenizer
        self._shards.runtime.announce(
            Recipe(
                engine="vLLM",
                names=[lora.lora_name] if lora else [model.served_model_name, model.model],
                tokenizer=tokenizer,
                seed=self._chain_spec.namespace.hex(),
                adapter=digest.hex(),
                key_tokens=self._chain_spec.block_tokens,
                lookahead_tokens=int(config.num_prefill_lookahead_tokens),
                parts=parts,
                shards=[shard for _, view in self._shards.views for shard in view.shards()],
            )
        )

    def _settings(self) -> dict[str, str]:
        described: dict[str, Any] = json.loads(self._chain_spec.variant)
        model, parallel, first = self._config.model_config, self._config.parallel_config, self._shards.specs[0]
        parts = {
            "vLLM version": described["vllm"],
            "model config": first.model,
            "dtype": model.dtype,
            "quantization": model.quantization,
            "KV cache dtype": described["cache_dtype"],
            "block size": self._shards.hit_tokens,
            "tensor-parallel size": parallel.tensor_parallel_size,
            "pipeline-parallel size": parallel.pipeline_parallel_size,
            "attention backend and layout": first.variant[:200],
            "codec": first.codec,
            "the option weights": self._chain_spec.weights or None,
            "batch invariance": described["batch_invariant"],
            "LoRA settings": described["lora"],
            "media settings": described["media"],
            "draft model": described.get("draft", [None])[0],
        }
        return {name: str(value).removeprefix("torch.") for name, value in parts.items()}
