"""Finds out by experiment whether UCM can run a model's attention, turn its keys, and address its pages."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention

from ucm.attention.plain import LayerTraits, are_close, attend_at, fitting_rope
from ucm.attention.prompt_kv import PagedKV, RowsKV
from ucm.attention.readings import Reading
from ucm.attention.rope import Rope, frequencies_of
from ucm.base.errors import UCMError
from ucm.connectors.vllm.coded import PLAIN_BACKENDS
from ucm.connectors.vllm.documents.features import refusal
from ucm.connectors.vllm.documents.tapped import TappedModel
from ucm.reuse.passes import Fill

_PROBE_POSITION = 997


def read_traits(model: TappedModel, pages: list[torch.Tensor], most_positions: int) -> list[LayerTraits]:
    traits = [_plain_traits(layer, own) for layer, own in zip(model.attentions, pages, strict=True)]
    with _refusing():
        _check_pages(model.attentions[0], pages[0], traits[0])
        ropes = _ropes(model, pages[0].device, min(_PROBE_POSITION, most_positions - 1))
        traits = [replace(layer, rope=rope) for layer, rope in zip(traits, ropes, strict=True)]
        _check_narrowing(model, traits, pages[0].device)
    return traits


def rotary_tables(model: TappedModel) -> list[torch.Tensor]:
    """Each is [positions, cosines and then sines]."""
    return [each.cos_sin_cache for each in model.module.modules() if hasattr(each, "cos_sin_cache")]


def _plain_traits(layer: Any, pages: torch.Tensor) -> LayerTraits:
    obstacles = {
        "its attention is of a kind of its own": type(layer) is not Attention or layer.attn_type != "decoder",
        "its layers share KV": layer.kv_sharing_target_layer_name,
        "it caps the attention's logits": getattr(layer.impl, "logits_soft_cap", None),
        "it has ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
        "it has attention sinks": getattr(layer.impl, "sinks", None) is not None,
        "its pages are not K and then V": pages.shape[1::2]
        != (layer.num_kv_heads, layer.head_size + layer.head_size_v),
    }
    if obstacle := next((obstacle for obstacle, applies in obstacles.items() if applies), None):
        raise refusal(obstacle)
    return LayerTraits(layer.num_kv_heads, layer.num_heads, layer.head_size, layer.head_size_v, pages.dtype)


def _check_pages(layer: Any, pages: torch.Tensor, traits: LayerTraits) -> None:
    """The backend writes two tokens into the page that no request gets. Some shuffle a page for their kernels."""
    backend = layer.get_attn_backend().get_name()
    is_plain = backend in PLAIN_BACKENDS
    if hasattr(layer.impl, "do_kv_cache_update"):
        slots, before = torch.arange(2, device=pages.device), pages[0].clone()
        numbers = torch.arange(2 * traits.kv_heads * traits.width, device=pages.device) % 251  # exact in 16 bits
        written = numbers.view(2, traits.kv_heads, -1).to(pages.dtype)
        keys, values = (each.contiguous() for each in written.split_with_sizes([traits.key_dim, traits.value_dim], -1))
        layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots)
        is_plain = torch.equal(PagedKV([pages], [traits], [0], 2, 2).layer(0), written.transpose(0, 1))
        pages[0] = before
    if not is_plain:
        raise refusal(f"the backend {backend} has a layout of its own; use --attention-backend TRITON_ATTN")


def _ropes(model: TappedModel, device: torch.device, position: int) -> list[Rope]:
    """A token that is alone has the same keys at every position, but for their rotation."""

    def keys_at(place: int) -> list[torch.Tensor]:
        keys = []

        def attend(layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
            keys.append(fresh[..., : queries.shape[2]])
            return fresh[..., queries.shape[2] :].repeat_interleave(len(queries) // len(fresh), 0)

        model.run([Reading.of([1], place, attend, device)])
        return keys

    tables, ropes = [frequencies_of(each).to(device) for each in rotary_tables(model)], []
    for first, later in zip(keys_at(0), keys_at(position), strict=True):
        if (rope := fitting_rope(tables, first, later, position)) is None:
            raise refusal("it rotates its keys in a way of its own")
        ropes.append(rope)
    if len(ropes) != len(model.attentions) or not any(rope.turns for rope in ropes):
        raise refusal("it does not tell positions by rotating its keys")
    return ropes


def _check_narrowing(model: TappedModel, traits: list[LayerTraits], device: torch.device) -> None:
    """A pass that lets go of tokens between layers must give what a whole one does."""
    token_ids, kv = torch.arange(1, 7, device=device), RowsKV.empty(traits, 6, device)
    whole = Fill(kv, token_ids - 1)
    (expected,) = model.run([Reading(token_ids, whole.attend, lambda: whole.positions)])
    positions = torch.arange(1, 6, 2, device=device)

    def attend(layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        nonlocal positions
        own, positions = positions, positions[len(positions) > 1 :]
        kv.write(layer, rows := kv.layer(layer), own, fresh)
        return attend_at(queries, own, rows, scale, None)

    (narrowed,) = model.run([Reading(token_ids[positions], attend, lambda: positions)])
    if not are_close(narrowed[-1], expected[-1]):
        raise refusal("its results differ when only some tokens are computed")


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UCMError:
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise refusal(f"a trial pass failed ({cause})") from error
