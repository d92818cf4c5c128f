"""A transformers model as the connector needs it: how to call it, and what KV it makes."""

import inspect
import logging
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.base.spec import KVSpec, LayerGroup
from ucm.connectors.hf import weights

_log = logging.getLogger(__name__)

_MAX_NAME_CHARACTERS = 128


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
class KVLayout:
    spec: KVSpec
    layers: list[LayerShape]
    device: torch.device


def cache_argument(module: Any) -> str:
    """Its name depends on the version of transformers."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


class Model:
    def __init__(self, model: Any, block_tokens: int) -> None:
        # PEFT and torch.compile wrap the model that does the work.
        modules = model.modules() if isinstance(model, torch.nn.Module) else []
        inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
        if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
            raise UnsupportedModelError(f"{type(model).__name__} is not a decoder-only causal language model")
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise UnsupportedModelError("prompt-learning adapters add tokens that the keys cannot cover")
        self.module: Any = inner
        self._arguments = set(inspect.signature(inner.forward).parameters)
        self.cache_argument = cache_argument(inner)
        self._config: Any = inner.config.get_text_config(decoder=True)
        self._block_tokens = block_tokens
        self._lock = threading.Lock()
        self._known: dict[tuple[Any, ...], KVLayout] = {}
        self._ignores_padding = False
        self.layout()

    @property
    def end_tokens(self) -> set[int]:
        ids = self.module.generation_config.eos_token_id
        return set(ids) if isinstance(ids, list | tuple) else {ids} - {None}

    @property
    def reusable_tokens(self) -> int:
        """In longer sequences, the model rotates even the first keys differently, so no prefix is shared."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        limits = [sys.maxsize]
        for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
            if settings.get("rope_type") == "dynamic":
                limits.append(self._config.max_position_embeddings - 1)
            elif settings.get("rope_type") == "longrope":
                limits.append(settings["original_max_position_embeddings"])
        return min(limits)

    @property
    def restarts_past_limit(self) -> bool:
        """Phi-3 and its kin compute everything again when a sequence grows past `reusable_tokens`."""
        is_longrope = "longrope" in str(getattr(self._config, "rope_parameters", None))
        return is_longrope and "prepare_inputs_for_generation" in vars(type(self.module))

    def can_pad(self, tokens: int) -> bool:
        """Whether rows of up to this length are computed in a padded batch as they are alone."""
        return self._ignores_padding and tokens <= self.reusable_tokens

    def layout(self) -> KVLayout:
        """For the model as it is now. After a change of weights or adapter, it has other keys."""
        with self._lock:
            self._check_deterministic()
            if (layout := self._known.get(weights.signature(self.module))) is None:
                layers = self._probe()  # it may reset buffers, so it comes before the hashes
                self._check_causal()
                self._ignores_padding = self._probe_padding()
                layout = KVLayout(self._spec_for(layers), layers, self.module.device)
                self._known = {weights.signature(self.module): layout}
            return layout

    def check_tokens(self, tokens: list[int], new_tokens: int) -> None:
        vocabulary = self.module.get_input_embeddings().weight.shape[0]
        if not tokens:
            raise InvalidArgumentError("the prompt is empty")
        if max(tokens) >= vocabulary:
            raise InvalidArgumentError(f"token id {max(tokens)} is not in the model's vocabulary of {vocabulary}")
        limit = getattr(self._config, "max_position_embeddings", None) or sys.maxsize
        if len(tokens) + new_tokens - 1 > limit:
            problem = f"{len(tokens)} prompt and {new_tokens} new tokens exceed the model's {limit} positions"
            if not getattr(self._config, "rope_parameters", None):  # there is no embedding for the others
                raise InvalidArgumentError(problem)
            _log.warning("%s", problem)

    def check_fixed_rotation(self, feature: str, tokens: int) -> None:
        if tokens > (limit := self.reusable_tokens):
            raise UnsupportedModelError(
                f"{feature} would take {tokens} positions, and past {limit} this model rotates all its keys anew"
            )

    def forward(
        self,
        token_ids: list[list[int]],
        cache: Cache,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The logits after each row's last token, [rows, vocabulary]."""
        return self.logits(token_ids, cache, 1, attention_mask, position_ids)[:, -1]

    def logits(
        self,
        token_ids: list[list[int]],
        cache: Cache,
        count: int,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """After each row's last `count` tokens, [rows, count, vocabulary]."""
        if position_ids is None:  # as generate() does: some models count differently by themselves
            start = cache.get_seq_length()
            position_ids = torch.arange(start, start + len(token_ids[0]), device=self.module.device)[None]
        optional = {"attention_mask": attention_mask, "position_ids": position_ids, "logits_to_keep": count}
        arguments = {name: value for name, value in optional.items() if name in self._arguments}
        with torch.inference_mode():
            inputs = torch.tensor(token_ids, device=self.module.device)
            output = self.module(input_ids=inputs, use_cache=True, **{self.cache_argument: cache}, **arguments)
        logits: torch.Tensor = output.logits[:, -count:]
        return logits

    def _check_deterministic(self) -> None:
        if self.module.training:
            rates = [module.p for module in self.module.modules() if isinstance(module, torch.nn.Dropout)]
            if any(rates) or getattr(self._config, "attention_dropout", None):
                raise UnsupportedModelError("the model is in training mode, with dropout; call model.eval()")

    def _probe(self) -> list[LayerShape]:
        """Runs one token. Configurations spell shapes in many ways; the cache shows them as they are."""
        name = type(self.module).__name__
        cache = DynamicCache(config=self.module.config)
        if kinds := {type(layer) for layer in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
            raise UnsupportedModelError(
                f"{name} has layers whose state is not plain keys and values ({kinds.pop().__name__})"
            )
        if self.cache_argument in self._arguments:
            self.forward([[0]], cache)
        shapes = []
        for layer in cache.layers:
            keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
            if keys is None or values is None or keys.ndim != 4 or keys.shape[2] != 1:
                break
            if keys.shape[:3] != values.shape[:3]:
                break
            # Under autocast, keys may be wider than values. Attention casts both to the same type.
            dtype = torch.promote_types(keys.dtype, values.dtype)
            shapes.append(LayerShape(keys.shape[1], keys.shape[3], values.shape[3], dtype))
        if not shapes or len(shapes) < len(cache.layers):
            raise UnsupportedModelError(f"{name} does not keep one key and value for each token in every layer")
        return shapes

    def _check_causal(self) -> None:
        if not are_close(self._last_values([1, 2])[:, 0], self._last_values([1, 3])[:, 0]):
            raise UnsupportedModelError(
                f"{type(self.module).__name__} lets tokens see later ones, so no prefix is shared"
            )

    def _probe_padding(self) -> bool:
        mask = torch.tensor([[0, 0, 0, 1, 1]], device=self.module.device)
        padded = self._last_values([3, 3, 3, 1, 2], mask, (mask.cumsum(1) - 1).clamp(min=0))
        return "position_ids" in self._arguments and are_close(padded[:, 3:], self._last_values([1, 2]))

    def _last_values(self, tokens: list[int], *mask_and_positions: torch.Tensor) -> torch.Tensor:
        """Of the last layer, [kv_heads, tokens, value_dim]."""
        self.forward([tokens], cache := DynamicCache(), *mask_and_positions)
        values: torch.Tensor = cache.layers[-1].values[0]  # type: ignore[union-attr,index]
        return values

    def _spec_for(self, layers: list[LayerShape]) -> KVSpec:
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
        name = str(self.module.config.name_or_path or self.module.config.model_type)[-_MAX_NAME_CHARACTERS:]
        first = layers[0]
        sizes = len(layers), first.kv_heads, first.key_dim
        return KVSpec(name, *sizes, first.dtype, self._block_tokens, groups=groups, weights=weights.digest(self.module))


def are_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Up to rounding, which differs with the shape of a batch."""
    tolerance = max(1e-3, 16 * torch.finfo(one.dtype).eps)
    return bool((one.float() - other.float()).norm() <= tolerance * other.float().norm())
