"""Finds out by experiment what an algorithm that runs attention itself must know of a model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from ucm.attention.plain import LayerTraits, are_close, fitting_rope
from ucm.attention.rope import Rope
from ucm.base.errors import UnsupportedModelError
from ucm.compression.kv import CompressedKV
from ucm.compression.settings import Compress
from ucm.connectors.hf.layout import KVLayout
from ucm.connectors.hf.model import Model
from ucm.connectors.hf.tap import TappedCache

_PROBE_POSITION = 37
_LONGEST_WINDOW = 1 << 20
_KNOWN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_ADVICE = "leave out compress, sparse and reuse, and its exact KV is still stored and loaded"


def read_traits(model: Model, layout: KVLayout) -> list[LayerTraits]:
    """Refuses a model whose attention is more than a softmax over its keys and a sink."""
    module = model.module
    config = module.config.get_text_config(decoder=True)
    kinds = getattr(config, "layer_types", None) or ()
    with refusing(model):
        _check_layers(config, kinds, layout)
    if config._attn_implementation not in ("sdpa", "eager"):
        known = "sdpa" if module._supports_sdpa else "eager"  # noqa: SLF001
        raise UnsupportedModelError(
            f"load {type(module).__name__} with attn_implementation={known!r}, not {config._attn_implementation!r}"
        )
    with refusing(model):
        model.forward([[1, 2]], probe := _Probe(layout), None, torch.arange(2, device=layout.device)[None])
        if len(probe.windows) != len(layout.layers):
            raise UnsupportedModelError("its attention is not torch's")
    outputs = [getattr(each.o_proj, "weight", None) for each in module.modules() if hasattr(each, "o_proj")]
    ropes, traits = _ropes(model, layout), []
    for number, shape in enumerate(layout.layers):
        weight, heads = outputs[number] if len(outputs) == len(layout.layers) else None, config.num_attention_heads
        is_plain = weight is not None and weight.is_floating_point() and weight.shape[1:] == (heads * shape.value_dim,)
        sizes = shape.kv_heads, heads, shape.key_dim, shape.value_dim
        output_weight = weight.detach() if weight is not None and is_plain else None
        is_chunked = bool(kinds) and kinds[number] == "chunked_attention"
        window = config.attention_chunk_size if is_chunked else probe.windows[number]
        traits.append(
            LayerTraits(*sizes, shape.dtype, window, ropes[number], output_weight, is_chunked, probe.sinks[number])
        )
    _check_same_result(model, layout, traits)
    return traits


def check_plain(model: Model, traits: list[LayerTraits], feature: str) -> None:
    """For the features that know only full and sliding attention, and give the model tokens out of their order."""
    config = model.module.config.get_text_config(decoder=True)
    for is_refused, what in (
        (any(layer.sink_logits is not None for layer in traits), "attention sinks"),
        (any(layer.is_chunked for layer in traits), "chunked attention"),
        (getattr(config, "attn_temperature_tuning", False), "queries that are scaled by their place"),
    ):
        if is_refused:
            name = type(model.module).__name__
            raise UnsupportedModelError(f"{feature} cannot run the {what} of {name}: give compress instead, or nothing")


def _check_layers(config: Any, kinds: Sequence[str], layout: KVLayout) -> None:
    unknown = sorted(set(kinds) - set(_KNOWN_LAYERS))
    for is_refused, what in (
        (layout.states, "recurrent layers"),
        (len(layout.layers) < len(layout.blank_layers), "layers with no KV of their own"),
        (getattr(config, "kv_lora_rank", None), "latent attention"),
        (unknown, ", ".join(unknown)),
    ):
        if is_refused:
            raise UnsupportedModelError(f"it has {what}")


class _Probe(TappedCache):
    """Claims to hold a very long sequence, and counts how much of it each layer's mask shows to the last token."""

    def __init__(self, layout: KVLayout) -> None:
        def attend(layer: int, queries: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
            return queries.new_zeros(*queries.shape[:2], layout.layers[layer].value_dim)

        super().__init__(len(layout.layers), attend, lambda: _LONGEST_WINDOW)
        self.windows: list[int | None] = []
        self.sinks: list[torch.Tensor | None] = []

    def get_mask_sizes(self, query_length: int, layer_idx: int | None = 0) -> tuple[int, int]:
        return _LONGEST_WINDOW + query_length, 0

    def _see(self, mask: torch.Tensor | None, sinks: torch.Tensor | None) -> None:
        """A configuration may name a window that the model ignores."""
        if mask is None or mask.ndim != 4 or mask.shape[-1] <= _LONGEST_WINDOW:
            raise UnsupportedModelError("it masks in a way of its own")
        is_seen = mask if mask.dtype == torch.bool else mask == 0
        if mask.dtype != torch.bool and not (is_seen | (mask <= torch.finfo(mask.dtype).min)).all():
            raise UnsupportedModelError("it adds a bias to the attention's logits")
        count = int(is_seen[0, 0, -1].sum())
        self.windows.append(count if count <= _LONGEST_WINDOW else None)
        self.sinks.append(None if sinks is None else sinks.float().clone())


def _ropes(model: Model, layout: KVLayout) -> list[Rope | None]:
    """A token that is alone has the same keys at every position, but for their rotation."""

    def keys_at(position: int) -> list[torch.Tensor]:
        model.forward([[1]], cache := DynamicCache(), None, torch.tensor([[position]], device=layout.device))
        return [layer.keys[0] for layer in cache.layers]  # type: ignore[union-attr,index]

    tables = [each for name, each in model.module.named_buffers() if name.endswith("inv_freq")]
    pairs = zip(keys_at(0), keys_at(_PROBE_POSITION), strict=True)
    return [fitting_rope(tables, first, later, _PROBE_POSITION) for first, later in pairs]


def _check_same_result(model: Model, layout: KVLayout, traits: list[LayerTraits]) -> None:
    kv = CompressedKV(Compress(), traits, layout.device)
    tapped = TappedCache(len(traits), kv.attend, lambda: kv.seen_tokens)
    with refusing(model):
        logits = [model.forward([tokens], tapped) for tokens in ([1, 2, 3], [4, 5], [6])][-1]
        if not are_close(logits, model.forward([[1, 2, 3, 4, 5, 6]], DynamicCache())):
            raise UnsupportedModelError("its results differ")


@contextlib.contextmanager
def refusing(model: Model) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, IndexError, ValueError, UnsupportedModelError) as error:
        name, problem = type(model.module).__name__, str(error).partition("\n")[0]
        problem = problem if isinstance(error, UnsupportedModelError) else f"a trial pass failed ({problem})"
        raise UnsupportedModelError(f"UCM cannot run the attention of {name} itself: {problem}; {_ADVICE}") from error
