"""A model on a machine: what its KV weighs, and how long it takes to compute or to load."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import GIB
from ucm.planner.accelerators import find_accelerator
from ucm.planner.hardware import Hardware
from ucm.planner.models import ModelShape
from ucm.planner.models.source import shape_of
from ucm.planner.traces.trace import Counts, Floats, Trace

_USABLE_MEMORY = 0.9  # of a GPU, as engines set it by default
_MOST_FOR_WEIGHTS = 0.75
_CACHED_SHARE = 0.5  # of the room for KV; running requests take the rest
_LINK_EFFICIENCY = 0.8
_TABLE_POINTS = 600  # of prefill time by length; between them, the error is under 0.02%


def assumed_model() -> ModelShape:
    """For a simulation that names none. It has the shape of Llama 3.1 8B."""
    config = {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "dtype": "bfloat16",
    }
    return shape_of(config, "Llama 3.1 8B (assumed)")


class Deployment:
    def __init__(self, model: ModelShape, kv_dtype: str, hardware: Hardware, trace: Trace) -> None:
        self.model, self.kv_dtype, self.trace = model, kv_dtype, trace
        self.accelerator = find_accelerator(hardware.accelerator)
        self.tp = hardware.tp or self._gpus_for_weights()
        self.bytes_per_token = model.stored_bytes_per_token(kv_dtype, tp=self.tp)
        self.block_bytes = self.bytes_per_token * trace.block_tokens
        if not self.block_bytes:
            raise InvalidArgumentError(f"{model.name} has no KV that grows with the prompt, so there is none to store")

        self.free_gpu_bytes = int(self.tp * self.accelerator.memory_bytes * _USABLE_MEMORY) - (model.weight_bytes or 0)
        spare_bytes = max(0, int(self.free_gpu_bytes * _CACHED_SHARE)) // GIB * GIB if model.weight_bytes else 0
        self.max_gpu_size = spare_bytes if hardware.max_gpu_size is None else hardware.max_gpu_size
        link = self.tp * self.accelerator.link_bytes_per_s
        host_rate = int(min(link, hardware.host_read_bytes_per_s or link * _LINK_EFFICIENCY))
        self.read_bytes_per_s = {"host": host_rate, "disk": min(int(link), hardware.disk_read_bytes_per_s)}
        self._latency_s = {"host": hardware.host_latency_s, "disk": hardware.disk_latency_s}

        longest = int(trace.input_tokens.max())
        self._lengths = np.unique(np.geomspace(1, longest + 1, _TABLE_POINTS).round().astype(np.int64) - 1)
        if hardware.prefill_tokens_per_s:
            self._seconds = self._lengths / hardware.prefill_tokens_per_s
        elif model.prefill_parameters is None:
            raise InvalidArgumentError(f"{model.name}'s config does not tell its speed; give --prefill-tokens-per-s")
        else:
            flops = model.prefill_flops(0, self._lengths)
            self._seconds = flops / (self.tp * self.accelerator.flops * hardware.compute_efficiency)
        self.cold_s = self.prefill_s(trace.input_tokens)
        self.prefill_tokens_per_s = hardware.prefill_tokens_per_s or float(trace.input_tokens.sum() / self.cold_s.sum())
        self.hardware = replace(
            hardware,
            tp=self.tp,
            max_gpu_size=self.max_gpu_size,
            host_read_bytes_per_s=host_rate,
            disk_read_bytes_per_s=self.read_bytes_per_s["disk"],
            prefill_tokens_per_s=self.prefill_tokens_per_s,
        )
        self.derived = {name for name, value in asdict(hardware).items() if value != getattr(self.hardware, name)}

    def _gpus_for_weights(self) -> int:
        gpus = 1
        while (self.model.weight_bytes or 0) > gpus * self.accelerator.memory_bytes * _MOST_FOR_WEIGHTS:
            gpus *= 2
        return gpus

    def prefill_s(self, tokens: Counts) -> Floats:
        """To compute this many tokens from a prompt's start. No length may exceed the trace's longest."""
        return np.interp(tokens, self._lengths, self._seconds)

    def load_s(self, tier: str, tokens: Counts) -> Floats:
        if tier == "gpu":
            return np.zeros(len(tokens))
        copying_s = tokens * (self.bytes_per_token / self.read_bytes_per_s[tier])
        return np.where(tokens > 0, self._latency_s[tier] + copying_s, 0.0)

    def first_token_s(self, reach_blocks: Mapping[str, Counts]) -> tuple[Floats, Floats]:
        """Each request's TTFT, and the part of it that is prefill, given its longest hit down to each tier.

        As with the setting `load_when = "faster"`, a request leaves out the slow tiers if computing is quicker.
        """
        best_s, computing_s = self.cold_s, self.cold_s
        loaded, loading_s = np.zeros_like(self.trace.input_tokens), np.zeros_like(self.cold_s)
        for tier, blocks in reach_blocks.items():
            # The last token is always computed, for its logits.
            tokens = np.minimum(blocks * self.trace.block_tokens, np.maximum(self.trace.input_tokens - 1, 0))
            loading_s, loaded = loading_s + self.load_s(tier, tokens - loaded), tokens
            rest_s = self.cold_s - self.prefill_s(loaded)
            computing_s = np.where(loading_s + rest_s < best_s, rest_s, computing_s)
            best_s = np.minimum(best_s, loading_s + rest_s)
        return best_s + self.hardware.overhead_s, computing_s

    def break_even_tokens(self, tier: str) -> int | None:
        """The shortest prefix that loads faster than it is computed, if one in this trace does."""
        wins = self.load_s(tier, self._lengths) < self._seconds
        return int(self._lengths[wins.argmax()]) if wins.any() else None

    @property
    def break_even_bytes_per_s(self) -> float:
        """The pace at which prefill makes KV. A slower tier loses to it."""
        return self.bytes_per_token * self.prefill_tokens_per_s
