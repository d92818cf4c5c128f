"""What a model keeps from pass to pass, as its cache shows it after one token."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from ucm.base.errors import UnsupportedModelError
from ucm.base.spec import KVSpec, LayerGroup
from ucm.connectors.hf.weights import Identity

# By their exact types, since a subclass keeps something more.
_KNOWN_LAYERS = {
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
}


@dataclass(frozen=True)
class LayerShape:
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize


@dataclass(frozen=True)
class StateShape:
    """One tensor of a recurrent layer, whose size does not grow with the sequence."""

    model_layer: int
    is_convolution: bool  # the last inputs of one, and not a recurrence's state
    index: int  # among the layer's states of that kind
    shape: torch.Size  # of one row
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


@dataclass(frozen=True)
class KVLayout:
    spec: KVSpec  # its layers are `layers`, and then `states`
    layers: list[LayerShape]  # those that make keys and values
    model_layers: list[int]  # the model's number for each of them
    states: list[StateShape]
    blank_layers: list[Any]  # of transformers' own cache, unused: one for each of the model's layers
    device: torch.device
    ignores_padding: bool = False
    unmasked_window_tokens: int | None = None  # transformers' cache has this window, and the model's mask has none
    ignores_zeros_in: dict[str, bool] = field(default_factory=dict)  # by the argument's name, once it was tried

    @property
    def token_bytes(self) -> int:
        return sum(layer.token_bytes for layer in self.layers)

    @property
    def state_bytes(self) -> int:
        return sum(state.size_bytes for state in self.states)

    def sequence_bytes(self, tokens: int) -> int:
        return tokens * self.token_bytes + self.state_bytes


def check_layer_kinds(cache: Cache, name: str) -> None:
    for layer in cache.layers:
        holds_something = isinstance(layer, CacheLayerMixin | LinearAttentionLayer)
        if holds_something and type(layer) not in _KNOWN_LAYERS:
            raise UnsupportedModelError(
                f"{name} has layers that keep more than keys, values and recurrent state ({type(layer).__name__})"
            )


def read_layers(cache: Cache, name: str) -> dict[int, LayerShape]:
    """By the model's number. A layer with no KV reads that of another, is recurrent, or has no attention."""
    shapes = {}
    for number, layer in enumerate(cache.layers):
        keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
        if keys is None or values is None:
            continue
        if keys.ndim != 4 or keys.shape[2] != 1 or keys.shape[:3] != values.shape[:3]:
            raise UnsupportedModelError(f"{name} does not keep one key and one value for each token")
        # Under autocast, keys may be wider than values. Attention casts both to the same type.
        dtype = torch.promote_types(keys.dtype, values.dtype)
        shapes[number] = LayerShape(keys.shape[1], keys.shape[3], values.shape[3], dtype)
    if not shapes:
        raise UnsupportedModelError(f"{name} keeps no keys and values in a cache of transformers")
    return shapes


def read_states(cache: Cache) -> list[StateShape]:
    return [
        StateShape(number, is_convolution, index, state.shape[1:], state.dtype)
        for number, layer in enumerate(cache.layers)
        if isinstance(layer, LinearAttentionLayer)
        for is_convolution, states in ((True, layer.conv_states), (False, layer.recurrent_states))
        for index, state in states.items()
        if state is not None
    ]


def spec_for(identity: Identity, layers: list[LayerShape], states: list[StateShape], block_tokens: int) -> KVSpec:
    groups = [
        LayerGroup(
            [number for number, layer in enumerate(layers) if layer == shape],
            kv_heads=shape.kv_heads,
            head_dim=shape.key_dim,
            value_dim=shape.value_dim,
            dtype=shape.dtype,
        )
        for shape in dict.fromkeys(layers)
    ]
    pages = [(state.shape, state.dtype) for state in states]
    for shape, dtype in dict.fromkeys(pages):
        numbers = [number for number, page in enumerate(pages, len(layers)) if page == (shape, dtype)]
        groups.append(LayerGroup(numbers, page_shape=shape, dtype=dtype, window_tokens=1))
    first = layers[0]
    sizes = len(layers) + len(states), first.kv_heads, first.key_dim
    return KVSpec(identity.name, *sizes, first.dtype, block_tokens, groups=groups, weights=identity.digest)
