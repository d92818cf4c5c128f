"""A forward pass that lets go of tokens between layers, with no change to the model."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from ucm.attention.plain import LayerTraits, are_close, attend_at
from ucm.attention.prompt_kv import Attend
from ucm.base.errors import UnsupportedModelError
from ucm.connectors.hf.model import Model
from ucm.connectors.hf.tap import TappedCache
from ucm.connectors.hf.traits import refusing

_BY_TOKEN = ("position_embeddings", "position_ids")  # arguments of a layer that are [1, tokens, ...]


def narrowing_forward(
    model: Model, tokens: list[int], attend: Attend, going_on: Callable[[], torch.Tensor]
) -> torch.Tensor:
    """The logits behind the last token. Before each layer, `going_on` gives the positions that still take part."""
    layers, positions = _decoder_layers(model), going_on()
    cache, current = TappedCache(len(layers), attend, lambda: 0), positions

    def narrow(_: Any, positional: tuple[Any, ...], named: Any = None) -> Any:
        nonlocal current
        # Other threads may be running the model. They get no `named` while this hook is being added or removed.
        if not named or not any(each is cache for each in named.values()):
            return None
        if len(wanted := going_on()) == len(positions):
            return None
        hidden, current = positional[0][:, torch.searchsorted(current, wanted)], wanted
        among_all = torch.searchsorted(positions, wanted)
        narrowed = {name: _columns(named[name], among_all) for name in _BY_TOKEN if named.get(name) is not None}
        return (hidden, *positional[1:]), named | narrowed

    hooks = [layer.register_forward_pre_hook(narrow, with_kwargs=True) for layer in layers]
    try:
        return model.forward([[tokens[at] for at in positions.tolist()]], cache, None, positions[None])
    finally:
        for hook in hooks:
            hook.remove()


@torch.inference_mode()
def check_can_reuse(model: Model, traits: list[LayerTraits]) -> None:
    """Chunk reuse turns keys, and needs a narrowed pass to give what a whole one does."""
    if not all(layer.rope for layer in traits) or not any(layer.rope and layer.rope.turns for layer in traits):
        name = type(model.module).__name__
        raise UnsupportedModelError(f"{name} does not tell positions by rotating its keys, so its chunks cannot move")
    tokens, known = [1, 2, 3, 4, 5, 6], DynamicCache()
    expected, positions = model.forward([tokens], known), torch.tensor([1, 3, 5], device=model.module.device)

    def attend(number: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        nonlocal positions
        layer: Any = known.layers[number]
        rows, own = torch.cat([layer.keys[0], layer.values[0]], -1), positions
        rows[:, own], positions = fresh, own[len(own) > 1 :]
        return attend_at(queries, own, rows, scale, traits[number].window_tokens)

    with refusing(model):
        if not are_close(narrowing_forward(model, tokens, attend, lambda: positions), expected):
            raise UnsupportedModelError("its results differ when only some tokens are computed")


def _decoder_layers(model: Model) -> torch.nn.ModuleList:
    count = model.module.config.get_text_config(decoder=True).num_hidden_layers
    for module in model.module.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise UnsupportedModelError("it has no list of decoder layers")


def _columns(value: Any, columns: torch.Tensor) -> Any:
    return tuple(each[:, columns] for each in value) if isinstance(value, tuple) else value[:, columns]
