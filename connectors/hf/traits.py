"""Finds out by experiment what an algorithm that runs attention itself must know of a model."""

import torch
from transformers import DynamicCache

from ucm.compression.entries import LayerTraits
from ucm.compression.kv import CompressedKV
from ucm.compression.settings import Compress
from ucm.connectors.hf.model import KVLayout, Model, are_close
from ucm.connectors.hf.tap import TappedCache
from ucm.errors import UnsupportedModelError
from ucm.rope import Rope

_PROBE_POSITION = 37
_PLAIN_LAYERS = ("full_attention", "sliding_attention")


def read_traits(model: Model, layout: KVLayout) -> list[LayerTraits]:
    """Refuses a model whose attention is more than a softmax over its keys."""
    module, name = model.module, type(model.module).__name__
    config = module.config.get_text_config(decoder=True)
    if config._attn_implementation != "sdpa":
        raise UnsupportedModelError(f"load {name} with attn_implementation='sdpa', not {config._attn_implementation!r}")
    kinds = set(getattr(config, "layer_types", None) or ()) - set(_PLAIN_LAYERS)
    if kinds or getattr(config, "kv_lora_rank", None):
        raise UnsupportedModelError(
            f"{name} has {kinds.pop() if kinds else 'latent attention'}, which UCM cannot run itself"
        )
    windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=module.config).layers]
    outputs = [getattr(each.o_proj, "weight", None) for each in module.modules() if hasattr(each, "o_proj")]
    ropes, traits = _ropes(model, layout), []
    for number, shape in enumerate(layout.layers):
        weight, heads = outputs[number] if len(outputs) == len(layout.layers) else None, config.num_attention_heads
        is_plain = weight is not None and weight.is_floating_point() and weight.shape[1:] == (heads * shape.value_dim,)
        sizes = shape.kv_heads, heads, shape.key_dim, shape.value_dim
        output_weight = weight.detach() if weight is not None and is_plain else None
        traits.append(LayerTraits(*sizes, shape.dtype, windows[number], ropes[number], output_weight))
    _check_same_result(model, layout, traits)
    return traits


def _ropes(model: Model, layout: KVLayout) -> list[Rope | None]:
    """A token that is alone has the same keys at every position, but for their rotation."""

    def keys_at(position: int) -> list[torch.Tensor]:
        model.forward([[1]], cache := DynamicCache(), None, torch.tensor([[position]], device=layout.device))
        return [layer.keys[0] for layer in cache.layers]  # type: ignore[union-attr,index]

    named = model.module.named_buffers()
    tables = [torch.zeros(0, device=layout.device), *(each for name, each in named if name.endswith("inv_freq"))]
    position, ropes = torch.tensor([_PROBE_POSITION], device=layout.device), []
    for first, later in zip(keys_at(0), keys_at(_PROBE_POSITION), strict=True):
        width = first.shape[-1]
        choices = [Rope(each, width, pairing) for each in tables if 2 * len(each) <= width for pairing in (False, True)]
        nearest = min(choices, key=lambda rope: float((rope.rotate(first, position) - later).norm()))
        ropes.append(nearest if are_close(nearest.rotate(first, position).to(later.dtype), later) else None)
    return ropes


def _check_same_result(model: Model, layout: KVLayout, traits: list[LayerTraits]) -> None:
    kv, problem = CompressedKV(Compress(), traits, layout.device), "its results differ"
    tapped = TappedCache(len(traits), kv.attend, lambda: kv.seen_tokens)
    try:
        logits = [model.forward([tokens], tapped) for tokens in ([1, 2, 3], [4, 5], [6])][-1]
        if are_close(logits, model.forward([[1, 2, 3, 4, 5, 6]], DynamicCache())):
            return
    except (RuntimeError, AttributeError, UnsupportedModelError) as error:
        problem = str(error).partition("\n")[0]
    raise UnsupportedModelError(f"UCM cannot run the attention of {type(model.module).__name__} itself: {problem}")
