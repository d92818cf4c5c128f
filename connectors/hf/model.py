"""A transformers model as the connector needs it: how to call it, and what KV it makes."""

import functools
import inspect
import logging
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.connectors import wording
from ucm.connectors.hf import weights
from ucm.connectors.hf.layout import KVLayout
from ucm.connectors.hf.probes import Probes
from ucm.connectors.hf.state import KEPT_POSITIONS, State, autocast_of

_log = logging.getLogger(__name__)

_REMEMBERED_LAYOUTS = 32  # so that going back to an adapter needs no probes and no hashes
_MOST_OVERRUN = 4  # times the model's positions, that a prompt may have
# PEFT runs these from its wrapper, so the model within computes something else.
_STEERED_ADAPTERS = ("XLORA", "POLY", "SHADOW")


@dataclass(frozen=True)
class Sighting:
    """The model as a request found it."""

    state: State
    fingerprint: bytes
    autocast: str | None
    obstacle: str | None  # why no key names what it computes

    @property
    def key(self) -> tuple[object, ...]:
        devices = {tensor.device for tensor in self.state.tensors.values()}
        return self.fingerprint, self.state.settings_digest, frozenset(devices), self.autocast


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
        self.passes = 0
        self._wrapper = model
        self.module: Any = inner
        self._arguments = set(inspect.signature(inner.forward).parameters)
        self.cache_argument = cache_argument(inner)
        self._config: Any = inner.config.get_text_config(decoder=True)
        self._block_tokens = block_tokens
        self._lock = threading.Lock()
        self._known: dict[tuple[object, ...], KVLayout] = {}
        self._state = State(inner)
        self.probes = Probes(inner, self.logits, self._arguments)
        self._check_plain_attention()
        self.latest_layout = self.layout()  # for checks of size, which are not worth a reading of the weights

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
        return min(*limits, getattr(self._config, "keep_window_size", sys.maxsize))

    @property
    def most_prompt_tokens(self) -> int:
        """A model that rotates its keys can run somewhat past its positions. Far past them, it only uses up memory."""
        limit = getattr(self._config, "max_position_embeddings", None) or sys.maxsize
        rope = getattr(self._config, "rope_parameters", None) or {}
        stretched = rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)
        return _MOST_OVERRUN * max(limit, int(stretched))

    @property
    def restarts_past_limit(self) -> bool:
        """Phi-3 and its kin compute everything again when a sequence grows past `reusable_tokens`."""
        is_longrope = "longrope" in str(getattr(self._config, "rope_parameters", None))
        return is_longrope and "prepare_inputs_for_generation" in vars(type(self.module))

    def can_pad(self, layout: KVLayout, tokens: int) -> bool:
        """Whether rows of up to this length are computed in a padded batch as they are alone."""
        limit = self.reusable_tokens
        if getattr(self._config, "attn_temperature_tuning", False):  # Llama 4 scales queries by their column
            limit = min(limit, self._config.floor_scale - 1)
        return layout.ignores_padding and tokens <= limit

    @property
    def tokenizer(self) -> Any:
        """The one beside its weights, or None."""
        return wording.own_tokenizer(self.module.config.name_or_path, len(self.module.get_input_embeddings().weight))

    @functools.cached_property
    def lead_in(self) -> tuple[int, ...]:
        return wording.lead_in(self.tokenizer)

    def takes(self, argument: str) -> bool:
        return argument in self._arguments

    def state(self) -> State:
        if not (state := self._state).is_current():
            state = self._state = State(self.module)
        return state

    def layout(self) -> KVLayout:
        return self.look()[0]

    def look(self) -> tuple[KVLayout, Sighting]:
        """Reads all the weights. After a change of them, of a setting or of the adapter, the layout has other keys."""
        with self._lock:
            self._check_adapters()
            seen = self._sight()
            if (layout := self._recall(seen)) is None:
                probed = self.probes.one_token()
                seen = self._sight()  # a short pass resets buffers that a long one has left scaled
                layout = self._recall(seen) or self._learn(seen, probed)
            self.latest_layout = layout
            return layout, seen

    def forget_earlier_calls(self) -> None:
        """A model forgets an image's positions by itself only when its cache is empty, and a hit's is not."""
        for module in (self.module, self.module.base_model):
            if getattr(module, KEPT_POSITIONS, None) is not None:
                setattr(module, KEPT_POSITIONS, None)

    @property
    def has_output_hook(self) -> bool:
        """One that may change the logits, but no KV."""
        return bool(vars(self.module)["_forward_hooks"])

    def check_tokens(self, tokens: list[int], new_tokens: int) -> None:
        vocabulary = self.module.get_input_embeddings().weight.shape[0]
        if not tokens:
            raise InvalidArgumentError("the prompt is empty")
        if max(tokens) >= vocabulary:
            raise InvalidArgumentError(f"token id {max(tokens)} is not in the model's vocabulary of {vocabulary}")
        window = self.latest_layout.unmasked_window_tokens
        if window and new_tokens > 1 and len(tokens) + new_tokens - 1 > window:  # only decoding steps differ
            raise UnsupportedModelError(
                f"past {window} tokens, transformers cuts the cache of {type(self.module).__name__} to a window that "
                "its prefill ignores, so a hit would change the answer: set sliding_window=None in its config"
            )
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
        **others: Any,
    ) -> torch.Tensor:
        """After each row's last `count` tokens, [rows, count, vocabulary]."""
        if position_ids is None:  # as generate() does: some models count differently by themselves
            start = int(cache.get_seq_length())
            position_ids = torch.arange(start, start + len(token_ids[0]), device=self.module.device)[None]
        optional = {"attention_mask": attention_mask, "position_ids": position_ids, "logits_to_keep": count}
        arguments = {name: value for name, value in optional.items() if name in self._arguments} | others
        self.passes += 1
        with torch.inference_mode():
            inputs = torch.tensor(token_ids, device=self.module.device)
            output = self.module(input_ids=inputs, use_cache=True, **{self.cache_argument: cache}, **arguments)
        logits: torch.Tensor = output.logits[:, -count:]
        return logits

    def _sight(self) -> Sighting:
        if (state := self.state()).has_dropout or (self.module.training and self._has_attention_dropout):
            raise UnsupportedModelError("the model is in training mode, with dropout; call model.eval()")
        return Sighting(state, weights.read(state), autocast_of(self.module), state.obstacle())

    @property
    def _has_attention_dropout(self) -> bool:
        return bool(getattr(self._config, "attention_dropout", None))

    def _recall(self, seen: Sighting) -> KVLayout | None:
        """What was found out under a hook says nothing of the model without it."""
        return self._known.get((*seen.key, None)) or self._known.get((*seen.key, seen.obstacle))

    def _learn(self, seen: Sighting, probed: Cache) -> KVLayout:
        weights.check_on_one_device(self.module)
        layout = self.probes.layout(probed, weights.identify(self.module, seen.state), self._block_tokens)
        if len(self._known) == _REMEMBERED_LAYOUTS:
            del self._known[next(iter(self._known))]
        self._known[*seen.key, seen.obstacle] = layout
        return layout

    def _check_adapters(self) -> None:
        if not hasattr(self._wrapper, "active_peft_config"):
            return
        for name in self._wrapper.active_adapters:
            config = self._wrapper.peft_config[name]
            if config.is_prompt_learning:
                raise UnsupportedModelError("prompt-learning adapters add tokens that the keys cannot cover")
            if getattr(config, "alora_invocation_tokens", None) or config.peft_type in _STEERED_ADAPTERS:
                raise UnsupportedModelError(
                    f"the adapter {name!r} acts differently from call to call, so no key can name its KV"
                )

    def _check_plain_attention(self) -> None:
        """Past its window, Doge keeps the best of all keys and breaks ties by the shape of the pass."""
        window = getattr(self._config, "keep_window_size", None)
        if window and window < self._config.max_position_embeddings:
            name = type(self.module).__name__
            raise UnsupportedModelError(f"past {window} tokens, the KV of {name} depends on padding and on passes")
