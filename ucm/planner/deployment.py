"""A model on a machine, serving a trace: what its KV weighs, and how long it takes to compute or to load."""

import math
from dataclasses import asdict, dataclass, replace

import numpy as np

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import GIB
from ucm.planner.accelerators import find_accelerator
from ucm.planner.hardware import Hardware
from ucm.planner.models import ModelShape
from ucm.planner.models.source import shape_of
from ucm.planner.models.stored import DEFAULT_BLOCK_TOKENS, stored_for
from ucm.planner.speeds import Speeds
from ucm.planner.traces.trace import Counts, Floats, Trace
from ucm.planner.traffic import Traffic

DAY_S = 86_400

_USABLE_MEMORY = 0.9  # of a GPU, as engines set it by default
_MOST_FOR_WEIGHTS = 0.75
_LINK_EFFICIENCY = 0.8
_GPUS_PER_HOST = 8


@dataclass(frozen=True)
class Engine:
    """The engine's and the connector's choices that shape what is stored."""

    kv_dtype: str = "bf16"
    codec: str | None = None
    draft_layers: int = 0
    answers_return: bool = False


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
    def __init__(self, model: ModelShape, engine: Engine, hardware: Hardware, trace: Trace) -> None:
        self.model, self.engine, self.trace = model, engine, trace
        self.has_pace = trace.duration_s >= 1e-3  # requests that all come at once tell no load
        self.accelerator = find_accelerator(hardware.accelerator)
        self.tp = hardware.tp or self._gpus_for_weights()
        self._weigh_blocks()
        longest_tokens = int((trace.input_tokens + trace.output_tokens).max())
        self.speeds = speeds = Speeds(model, self.accelerator, self.tp, hardware, self.live_bytes, longest_tokens)
        self.cold_s = speeds.prefill_s(trace.input_tokens)
        self.prefill_tokens_per_s = float(trace.input_tokens.sum() / self.cold_s.sum())
        if hardware.prefill_tokens_per_s and not hardware.prefill_times:
            self.prefill_tokens_per_s = hardware.prefill_tokens_per_s
        context = trace.input_tokens + trace.output_tokens // 2
        self.attend_s = self.live_bytes(context) / speeds.memory_bytes_per_s  # to read a request's KV once
        self.decode_s = self.attend_s + speeds.prefill_s(context + 1, context)  # a token, in a batch

        self.free_gpu_bytes = int(self.tp * self.accelerator.memory_bytes * _USABLE_MEMORY) - (model.weight_bytes or 0)
        spare_bytes = max(0, self.free_gpu_bytes) // GIB * GIB if model.weight_bytes else 0
        self.max_gpu_size = spare_bytes if hardware.max_gpu_size is None else hardware.max_gpu_size
        self.replicas_per_host = hardware.replicas_per_host or (
            1 if hardware.replicas else max(1, _GPUS_PER_HOST // self.tp)
        )
        link = self.tp * self.accelerator.link_bytes_per_s
        self.read_bytes_per_s = {
            "host": int(min(link, hardware.host_read_bytes_per_s or link * _LINK_EFFICIENCY)),
            "disk": hardware.disk_read_bytes_per_s,
            "remote": hardware.remote_read_bytes_per_s,
        }
        self.latency_s = {
            "host": hardware.host_latency_s,
            "disk": hardware.disk_latency_s,
            "remote": hardware.remote_latency_s,
        }
        self.hardware = replace(
            hardware,
            tp=self.tp,
            replicas_per_host=self.replicas_per_host,
            max_gpu_size=self.max_gpu_size,
            host_read_bytes_per_s=self.read_bytes_per_s["host"],
            prefill_tokens_per_s=self.prefill_tokens_per_s,
            memory_bytes_per_s=speeds.memory_bytes_per_s,
            overhead_s=speeds.overhead_s,
        )
        self.derived = {name for name, value in asdict(hardware).items() if value != getattr(self.hardware, name)}

    def _gpus_for_weights(self) -> int:
        gpus = 1
        while (self.model.weight_bytes or 0) > gpus * self.accelerator.memory_bytes * _MOST_FOR_WEIGHTS:
            gpus *= 2
        return gpus

    def _weigh_blocks(self) -> None:
        """A block bears its share of the recurrent states. In the GPUs, every rank has its own copy, with no codec."""
        engine, block_tokens = self.engine, self.trace.block_tokens
        self.stored, self._live = (
            stored_for(
                self.model,
                tp=self.tp,
                kv_dtype=engine.kv_dtype,
                codec=codec,
                block_tokens=math.gcd(DEFAULT_BLOCK_TOKENS, block_tokens),
                draft_layers=engine.draft_layers,
            )
            for codec in (engine.codec, None)
        )
        if not self.stored.bytes_per_token:
            raise InvalidArgumentError(f"{self.model.name} has no KV that grows with the prompt, so none is stored")
        has_states = bool(self.stored.bytes_per_prompt_end)
        self.traffic = Traffic(self.trace, answers_return=engine.answers_return, has_states=has_states)
        states = self.traffic.states / max(1, self.traffic.in_store.footprint_blocks) if has_states else 0
        self.block_bytes, live_block_bytes = (
            math.ceil(each.bytes_per_token * block_tokens + each.bytes_per_prompt_end * states)
            for each in (self.stored, self._live)
        )
        self.gpu_block_bytes = live_block_bytes * self.tp // self._live.copies
        lasting = (pages for pages in self._live.pages if not pages.window_blocks)  # a running request keeps them all
        self.lasting_bytes_per_token = self.tp * sum(pages.block_bytes / pages.block_tokens for pages in lasting)
        self.bytes_per_token = round(self.block_bytes / block_tokens)

    def per_day(self, amount: float) -> float:
        return float(amount) * DAY_S / self.trace.duration_s if self.has_pace else 0.0

    def live_bytes(self, tokens: Counts) -> Floats:
        """Of a running request, in all its replica's GPUs."""
        return np.asarray(self._live.link_bytes(tokens + self._live.block_tokens - 1), np.float64) * self.tp

    def read_s(self, tier: str, tokens: Counts) -> Floats:
        """How long a hit keeps a tier busy. Host memory stands for the GPUs' links, which every load crosses."""
        nearest_tokens = tokens + self.stored.block_tokens // 2  # whole blocks are read
        link_bytes = np.asarray(self.stored.link_bytes(nearest_tokens), np.float64)
        return link_bytes * ((self.tp if tier == "host" else self.stored.copies) / self.read_bytes_per_s[tier])

    def load_s(self, tier: str, tokens: Counts) -> Floats:
        """With no other load running."""
        copying_s = np.maximum(self.read_s(tier, tokens), self.read_s("host", tokens))
        return np.where(tokens > 0, self.latency_s[tier] + copying_s, 0.0)

    def break_even_tokens(self, tier: str) -> int | None:
        """The shortest prefix that loads faster than it is computed, if one in this trace does."""
        lengths, step = self.speeds.lengths, self.stored.block_tokens
        lengths = lengths[lengths <= self.trace.input_tokens.max()] // step * step
        wins = self.load_s(tier, lengths) < self.speeds.prefill_s(lengths)
        return int(lengths[wins.argmax()]) if wins.any() else None

    @property
    def break_even_bytes_per_s(self) -> float:
        """The pace at which prefill makes KV. A slower tier loses to it."""
        return self.bytes_per_token * self.prefill_tokens_per_s
