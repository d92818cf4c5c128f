"""Lets a cache run attention itself, with no change to the model.

transformers shows a cache keys and values, but no queries. So the cache hands back keys of a tensor subclass, and
torch then passes it the model's call of scaled_dot_product_attention, or under eager attention their product with the
queries.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from ucm.attention.prompt_kv import Attend
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.connectors.hf.eager import PRODUCTS, AttendAs, PendingLogits

_SDPA = torch.nn.functional.scaled_dot_product_attention


class _TappedKeys(torch.Tensor):
    attend: AttendAs

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        source = next((each for each in (*args, *kwargs.values()) if isinstance(each, cls)), None)
        if func is _SDPA and source is not None:
            queries = args[0] if args else kwargs["query"]
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            return source.attend(queries, kwargs.get("scale") or queries.shape[-1] ** -0.5, mask, None)
        if func.__name__ in PRODUCTS and source is not None and source is args[1]:
            return PendingLogits.of(args[0], source.attend)
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, cls) and source is not None:  # such as the keys repeated for each query head
            result.attend = source.attend
        return result


class _EmptyLayer(CacheLayerMixin):
    """Tells the model that only the new tokens are there, so that it builds no mask over the others."""

    is_sliding = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized = True
        self.seen_tokens = 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """It holds nothing."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, self.seen_tokens

    def get_seq_length(self) -> int:
        return self.seen_tokens

    def get_max_length(self) -> int:
        return -1


class TappedCache(Cache):
    """For one row. `attend` does its own masking."""

    def __init__(self, layers: int, attend: Attend, count_seen: Callable[[], int]) -> None:
        self._empty = _EmptyLayer()
        self._attend = attend
        self._count_seen = count_seen
        self._next_layer = 0
        super().__init__(layers=[self._empty] * layers)

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        self._empty.seen_tokens = self._count_seen()
        return self._empty.seen_tokens

    def get_query_offset(self, layer_idx: int | None = 0) -> int:
        return self.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int | None = 0) -> tuple[int, int]:
        return query_length, self.get_seq_length()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if len(key_states) != 1:
            raise InvalidArgumentError("this cache has one row: it takes no batch and no beam search")
        if layer_idx != self._next_layer:
            raise UnsupportedModelError("an earlier pass failed half way, or the model's attention is not torch's")
        rows = torch.cat([key_states[0], value_states[0]], -1).detach()

        def attend(queries: torch.Tensor, scale: float, mask: Any, sinks: Any) -> torch.Tensor:
            self._next_layer = -1
            self._see(mask, sinks)
            # Under a mask, transformers passes a single token's group of heads as so many queries of one head.
            unpacked = queries[0].detach().reshape(-1, rows.shape[1], queries.shape[-1])
            output = self._attend(layer_idx, unpacked, rows, scale)
            self._next_layer = (layer_idx + 1) % len(self.layers)
            return output[None]

        keys = key_states.as_subclass(_TappedKeys)
        keys.attend = attend
        return keys, value_states

    def _see(self, mask: torch.Tensor | None, sinks: torch.Tensor | None) -> None:
        """The model's own, for each layer in turn."""
