"""A model as the planner sees it: what each layer keeps, and what it costs to compute."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from ucm.base.checks import one_of, whole_number
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError

KV_DTYPE_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4, "int4": 4}
MAX_RANKS = 4096

_DTYPE_ALIASES = {"half": "fp16", "fp8_e4m3": "fp8", "fp8_e4m3fn": "fp8", "fp8_e5m2": "fp8"}

_Tokens = TypeVar("_Tokens", float, np.ndarray[Any, Any])


def kv_dtype_name(kv_dtype: str) -> str:
    """The short name of a dtype, from the spellings of torch and the engines too."""
    name = kv_dtype.strip().lower().removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
    return one_of("KV dtype", _DTYPE_ALIASES.get(name, name), KV_DTYPE_BITS)


def element_bytes(elements: int, kv_dtype: str) -> int:
    return -(-elements * KV_DTYPE_BITS[kv_dtype_name(kv_dtype)] // 8)


@dataclass(frozen=True)
class Attention:
    kind: str  # "full", "sliding", "chunked" or "pooled"
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    latent_dim: int = 0  # MLA keeps this many elements for all heads together, and no keys or values
    pool_tokens: int = 1  # that one entry stands for
    picked_entries: int = 0  # the most that a token attends to, where an indexer picks among pooled entries
    index_channels: int = 0  # of that indexer's query, which meets every entry

    def elements_per_token(self, tp: int = 1) -> int:
        """On one of `tp` ranks. Neither a latent nor a KV head can be split, so each rank may need a copy."""
        whole_number("tp", tp, 1, MAX_RANKS)
        if self.query_heads % tp or (not self.latent_dim and self.kv_heads % tp and tp % self.kv_heads):
            raise InvalidArgumentError(
                f"{self.query_heads} query heads and {self.kv_heads} KV heads cannot be split evenly over tp={tp}"
            )
        return self.latent_dim or max(1, self.kv_heads // tp) * (self.key_dim + self.value_dim)

    def held_entries(self, tokens: int) -> int:
        return min(tokens, self.window or tokens) // self.pool_tokens

    def flops(self, tokens: np.ndarray[Any, Any]) -> Any:
        """Of the scores and the weighted sums for the first `tokens` positions."""
        if self.window and self.kind == "chunked":
            pairs = tokens // self.window * _triangle(self.window) + _triangle(tokens % self.window)
        elif reach := self.window or self.picked_entries * self.pool_tokens:
            pairs = _triangle(np.minimum(tokens, reach)) + np.maximum(tokens - reach, 0) * reach
        else:
            pairs = _triangle(tokens)
        products = self.query_heads * (self.key_dim + self.value_dim) * pairs + self.index_channels * _triangle(tokens)
        return 2 * products / self.pool_tokens


def _triangle(side: Any) -> Any:
    return side * (side + 1) / 2


@dataclass(frozen=True)
class State:
    """What a recurrent layer keeps of one sequence."""

    conv_elements: int  # the inputs that a convolution still needs: one column fewer than its kernel has
    recurrent_elements: int
    is_float32: bool = False  # vLLM keeps the recurrent part so, and otherwise in the model's dtype
    groups: int = 0  # of Mamba-2's B and C. A group cannot be split, so each rank may need a copy.
    conv_elements_per_group: int = 0

    def bytes_on_rank(self, tp: int, model_dtype_bytes: int) -> int:
        copied_groups = max(0, tp - self.groups) if self.groups else 0
        conv_bytes = (self.conv_elements + copied_groups * self.conv_elements_per_group) * model_dtype_bytes
        return -(-(conv_bytes + self.recurrent_elements * (4 if self.is_float32 else model_dtype_bytes)) // tp)


@dataclass(frozen=True)
class Layer:
    attention: Attention | None = None
    passes: int = 1  # how often a token goes through it
    caches: int = 1  # 0 if it reads another layer's KV; more if each pass has its own
    state_bytes: int | None = 0  # recurrent state of one sequence; None if there is some, of unknown size
    index_elements: int | None = 0  # for each entry, in a sparse-attention indexer; None likewise
    state: State | None = None
    pooled: Attention | None = None  # a second cache, beside a window

    @property
    def attentions(self) -> list[Attention]:
        return [each for each in (self.attention, self.pooled) if each]


@dataclass(frozen=True)
class ModelShape:
    name: str
    model_type: str
    layers: tuple[Layer, ...]
    max_tokens: int | None = None
    parameters: int | None = None
    active_parameters: int | None = None
    prefill_parameters: int | None = None  # multiplied with each prompt token: no embedding and no output head
    weight_bytes: int | None = None
    weight_source: str = "unknown"  # or "safetensors", "index" or "estimate"
    notes: tuple[str, ...] = ()

    @cached_property
    def caches(self) -> Counter[Attention]:
        """How many caches there are of each shape."""
        return Counter(each for layer in self.layers for each in layer.attentions * layer.caches)

    @cached_property
    def _attention_passes(self) -> Counter[Attention]:
        return Counter(each for layer in self.layers for each in layer.attentions * layer.passes)

    def live_bytes(self, tokens: int, kv_dtype: str = "bf16", tp: int = 1) -> int:
        """The attention KV of one running sequence, over all ranks."""
        held = (n * cache.held_entries(tokens) * cache.elements_per_token(tp) for cache, n in self.caches.items())
        return element_bytes(tp * sum(held), kv_dtype)

    def stored_bytes_per_token(self, kv_dtype: str = "bf16", tp: int = 1) -> int:
        """The attention KV that a token makes, over all ranks. `stored_for` tells what the connector keeps."""
        made = (n * cache.elements_per_token(tp) // cache.pool_tokens for cache, n in self.caches.items())
        return element_bytes(tp * sum(made), kv_dtype)

    def prefill_flops(self, start_token: _Tokens | int, end_token: _Tokens | int) -> _Tokens:
        """To compute the positions from `start_token` up to `end_token`, when the KV before them is there."""
        if self.prefill_parameters is None:
            raise UnsupportedModelError(f"{self.name}: its config does not tell how much arithmetic a token takes")
        start, end = np.asarray(start_token, dtype=float), np.asarray(end_token, dtype=float)
        flops = 2.0 * self.prefill_parameters * (end - start)
        for attention, passes in self._attention_passes.items():
            flops = flops + passes * (attention.flops(end) - attention.flops(start))
        return cast(_Tokens, flops)
