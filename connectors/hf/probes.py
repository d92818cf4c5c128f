"""Finds out by experiment what a model keeps, and whether a stored prefix can stand for computing it."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import Cache, DynamicCache

from ucm.attention.plain import are_close
from ucm.base.errors import UCMError, UnsupportedModelError
from ucm.connectors.hf.buffers import Allocator, BufferCache
from ucm.connectors.hf.layout import KVLayout, check_layer_kinds, read_layers, read_states, spec_for
from ucm.connectors.hf.weights import Identity

_STATE_TOLERANCE = 0.125  # that of bfloat16, in which a model may compute states that it keeps in float32
_LONGEST_TRIED_WINDOW = 1 << 15  # tokens
_LOUD_VALUE = 1e4  # it shows through one weight in that many, and fits float16


class _RecordingCache(DynamicCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.written: list[int] = []

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.written.append(layer_idx)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


class Probes:
    """`logits` is `Model.logits`, and `arguments` are those of the model's forward pass."""

    def __init__(self, module: Any, logits: Callable[..., torch.Tensor], arguments: Collection[str]) -> None:
        self._module = module
        self._logits = logits
        self._arguments = arguments
        self._name = type(module).__name__

    def one_token(self) -> Cache:
        """Configurations spell shapes in many ways; the cache shows them as they are."""
        takes_cache = "cache" in self._arguments or "past_key_values" in self._arguments
        if not takes_cache or not self._module._supports_default_dynamic_cache():  # noqa: SLF001
            raise UnsupportedModelError(f"{self._name} keeps no keys and values in a cache of transformers")
        with self._refusing("fails on token ids and a plain cache"):
            check_layer_kinds(cache := _RecordingCache(self._module.config), self._name)
            layers = len(cache.layers)
            self._logits([[0]], cache, 1)
        if len(cache.layers) != layers or cache.written != sorted(set(cache.written)):
            raise UnsupportedModelError(f"{self._name} does not write its cache's layers once each, in their order")
        return cache

    def layout(self, one_token: Cache, identity: Identity, block_tokens: int) -> KVLayout:
        shapes, states = read_layers(one_token, self._name), read_states(one_token)
        layers, blanks = list(shapes.values()), DynamicCache(config=self._module.config).layers
        if not are_close(self._values([1, 2])[-1][:, 0], self._values([1, 3])[-1][:, 0]):
            raise UnsupportedModelError(f"{self._name} lets tokens see later ones, so no prefix is shared")
        spec = spec_for(identity, layers, states, block_tokens)
        layout = KVLayout(spec, layers, list(shapes), states, blanks, self._module.device)
        with self._refusing("cannot go on with a prompt from what its cache holds"):
            self._check_resumes(layout)
        return replace(layout, ignores_padding=self._ignores_padding(), unmasked_window_tokens=self._unmasked(layout))

    def ignores_zeros_in(self, argument: str, layout: KVLayout) -> bool:
        """Of token types. To most models 0 is plain text, but GPT-2 adds an embedding for it."""
        if argument not in layout.ignores_zeros_in:
            zeros = torch.zeros(1, 3, dtype=torch.long, device=layout.device)
            typed, plain = self._values([1, 2, 3], **{argument: zeros}), self._values([1, 2, 3])
            layout.ignores_zeros_in[argument] = torch.equal(typed[0], plain[0]) and are_close(typed[-1], plain[-1])
        return layout.ignores_zeros_in[argument]

    def _check_resumes(self, layout: KVLayout) -> None:
        """A layer with no KV may keep its past elsewhere, or use it only in a pass of one token."""
        tokens, cut = list(range(1, 10)), 6
        buffers = Allocator().allocate(layout, 1, len(tokens))

        def read(start: int, stop: int, states: list[torch.Tensor]) -> list[torch.Tensor]:
            """The logits, and then the states."""
            cache = BufferCache(layout, buffers, start, states)
            return [self._logits([tokens[start:stop]], cache, 1), *cache.states()]

        _, *states = read(0, cut, [])
        if not states and len(layout.layers) == len(layout.blank_layers):
            read(cut, len(tokens), [])  # it is enough that this runs
            return
        whole, resumed = read(0, len(tokens), []), read(cut, len(tokens), states)
        goes_on = are_close(resumed[0], whole[0])
        goes_on &= all(are_close(*pair, _STATE_TOLERANCE) for pair in zip(resumed, whole, strict=True))
        if not all(shape.is_convolution for shape in layout.states):  # in 16 bits, ignoring a state may look close
            others = [state + (not shape.is_convolution) for state, shape in zip(states, layout.states, strict=True)]
            goes_on &= not all(map(torch.equal, read(cut, len(tokens), others), resumed))
        if not goes_on:
            raise ValueError("in two passes it gives other results than in one")

    def _ignores_padding(self) -> bool:
        """In a prompt, and in a step behind it."""
        if "position_ids" not in self._arguments:
            return False
        mask = torch.tensor([[0, 0, 0, 1, 1, 1]], device=self._module.device)
        positions, cache = (mask.cumsum(1) - 1).clamp(min=0), self._whole_cache()
        self._logits([[3, 3, 3, 1, 2]], cache, 1, mask[:, :-1], positions[:, :-1])
        self._logits([[4]], cache, 1, mask, positions[:, -1:])
        return are_close(_values_in(cache)[-1][:, 3:], self._values([1, 2, 4])[-1])

    def _unmasked(self, layout: KVLayout) -> int | None:
        """The window of transformers' cache, if the model's mask shows a token that has left it."""
        windows = [getattr(layout.blank_layers[number], "sliding_window", 0) for number in layout.model_layers]
        positions = getattr(self._module.config.get_text_config(decoder=True), "max_position_embeddings", None)
        if not 0 < (window := max(windows)) < min(positions or sys.maxsize, _LONGEST_TRIED_WINDOW):
            return None
        kinds = list(zip(layout.layers, map(bool, windows), strict=True))
        shared = {  # one buffer for all layers of a kind, since only its first token matters
            (shape, slides): torch.zeros(
                1, shape.kv_heads, window + 1, shape.key_dim + shape.value_dim, dtype=shape.dtype, device=layout.device
            )
            for shape, slides in set(kinds)
        }
        buffers, position = [shared[kind] for kind in kinds], torch.zeros(1, 1, dtype=torch.long, device=layout.device)
        quiet = self._logits([[1]], BufferCache(layout, buffers, window), 1, None, position)
        for (shape, slides), buffer in shared.items():
            buffer[:, :, 0, shape.key_dim :] = _LOUD_VALUE * slides
        loud = self._logits([[1]], BufferCache(layout, buffers, window), 1, None, position)
        return None if are_close(loud, quiet) else min(filter(None, windows))

    def _values(self, tokens: list[int], **others: Any) -> list[torch.Tensor]:
        self._logits([tokens], cache := self._whole_cache(), 1, **others)
        return _values_in(cache)

    def _whole_cache(self) -> Cache:
        """Its sliding layers drop no token."""
        cache = DynamicCache(config=self._module.config)
        for layer in cache.layers:
            if hasattr(layer, "sliding_window"):
                layer.sliding_window = _LONGEST_TRIED_WINDOW
        return cache

    @contextlib.contextmanager
    def _refusing(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (UCMError, torch.OutOfMemoryError):
            raise
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UnsupportedModelError(f"{self._name} {problem}: {cause}") from error


def _values_in(cache: Cache) -> list[torch.Tensor]:
    """Of each layer that has any, [kv_heads, tokens, value_dim]."""
    return [values[0] for layer in cache.layers if (values := getattr(layer, "values", None)) is not None]
