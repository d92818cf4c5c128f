"""Follows a model's eager attention without running it, to learn what `scaled_dot_product_attention` is told."""

from collections.abc import Callable
from typing import Any

import torch

from ucm.base.errors import UnsupportedModelError

PRODUCTS = ("matmul", "__matmul__")

_CHANGE_NO_WEIGHT = ("softmax", "dropout", "to", "type", "type_as", "float", "contiguous")

# From [1, query_heads, tokens, key_dim], the scale, the mask and each head's sink logit.
AttendAs = Callable[[torch.Tensor, float, torch.Tensor | None, torch.Tensor | None], torch.Tensor]


class PendingLogits(torch.Tensor):
    """Stands for the product of queries and keys. Its product with the values runs `attend`."""

    queries: torch.Tensor
    attend: AttendAs
    scale = 1.0
    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    shift: torch.Tensor | None = None

    @classmethod
    def of(cls, queries: torch.Tensor, attend: AttendAs) -> "PendingLogits":
        logits = queries.new_zeros(()).expand(*queries.shape[:-1], queries.shape[-2]).as_subclass(cls)  # no memory
        logits.queries, logits.attend = queries, attend
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in ("__get__", "size", "dim"):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        logits, *others = args[0] if name == "cat" else args
        if not isinstance(logits, cls):
            raise UnsupportedModelError(f"it applies {name} to the attention's logits")
        return logits.follow(name, others[0] if others else None)

    def follow(self, name: str, other: Any) -> Any:
        if name in PRODUCTS:
            return self.attend(self.queries, self.scale, self.mask, self.sinks)
        if name == "max":  # it is taken from all of a query's logits, which changes no weight
            largest = self.queries.new_zeros(*self.queries.shape[:-1], 1).max(dim=-1, keepdim=True)
            self.shift = largest.values
            return largest
        if (name == "sub" and other is self.shift) or (name == "__getitem__" and self.sinks is not None):
            return self
        if name in ("mul", "div") and torch.as_tensor(other).numel() == 1:
            self.scale *= float(other) if name == "mul" else 1 / float(other)
        elif name == "add" and self.mask is None:
            self.mask = other
        elif name == "cat" and other.shape[-1] == 1:
            self.sinks = other[0, :, 0, 0]
        elif name == "tanh":
            raise UnsupportedModelError("it caps the attention's logits")
        elif name not in _CHANGE_NO_WEIGHT:
            raise UnsupportedModelError(f"it applies {name} to the attention's logits")
        return self
