"""From a file, a folder or a hub name to a model's shape."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.base.sizes import MIB
from ucm.base.text_files import read_text
from ucm.planner.models.checkpoint import measure_weights
from ucm.planner.models.decoder import find_decoder, is_known, refuse_unread_fields
from ucm.planner.models.json_files import parse_object
from ucm.planner.models.layers import layer_views, read_layer
from ucm.planner.models.parameters import estimate_parameters
from ucm.planner.models.shape import ModelShape

MAX_CONFIG_BYTES = 16 * MIB  # quantized models list their modules one by one

_CONFIG_NAMES = ("config.json", "params.json")
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


def read_model(name_or_path: str) -> ModelShape:
    path, name = _locate(name_or_path)
    fields = parse_object(read_text(path, MAX_CONFIG_BYTES), path)
    try:
        shape = shape_of(fields, name)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{path}: cannot work out the KV of this model: {error}") from error
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from error
    try:
        measured = measure_weights(path.parent) if path.name in _CONFIG_NAMES else None
    except (InvalidArgumentError, OSError) as error:
        return replace(shape, notes=(*shape.notes, f"The weights were not measured: {error}"))
    return replace(shape, weight_bytes=measured[0], weight_source=measured[1]) if measured else shape


def shape_of(fields: dict[str, Any], name: str) -> ModelShape:
    config = find_decoder(fields)
    views = layer_views(config)
    layers = [read_layer(view, kind, len(views)) for view, kind in views]
    notes = []
    if not is_known(config):
        refuse_unread_fields(config, any(kind.recurrent for _, kind in views))
        notes.append("This type of model has code of its own, so its fields were read by their usual meanings.")
    if config.get("cross_attention_layers"):
        notes.append("The KV of images, in the cross-attention layers, is not counted.")
    if any(layer.state_bytes is None or layer.index_elements is None for layer in layers):
        notes.append("A recurrent state or an indexer cache of unknown size takes memory too.")
    max_tokens = config.optional("max_position_embeddings") or None
    shape = ModelShape(name, config.model_type, tuple(layers), max_tokens, notes=tuple(notes))
    if (counted := estimate_parameters(config, views, layers)) is None:
        return shape
    return replace(
        shape,
        parameters=counted.total,
        active_parameters=counted.active,
        prefill_parameters=counted.prefill,
        weight_bytes=counted.size_bytes,
        weight_source="estimate" if counted.size_bytes else "unknown",
    )


def _locate(name_or_path: str) -> tuple[Path, str]:
    """The config's path and the model's name."""
    if not name_or_path.strip():
        raise InvalidArgumentError("name a config.json, a model's folder or a model on the hub")
    path = Path(os.path.expanduser(name_or_path))
    if os.path.isdir(path):
        path = next((path / name for name in _CONFIG_NAMES if (path / name).exists()), path / _CONFIG_NAMES[0])
    elif not os.path.exists(path) and _HUB_NAME.fullmatch(name_or_path) and path.suffix.lower() != ".json":
        return _download(name_or_path), name_or_path
    return path, path.absolute().parent.name if path.name in _CONFIG_NAMES else path.stem


def _download(hub_name: str) -> Path:
    missing = f"{hub_name} is not a file or a folder"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InvalidArgumentError(f"{missing}, and hub names need `pip install huggingface_hub`") from error
    try:
        return Path(hf_hub_download(hub_name, _CONFIG_NAMES[0]))
    except Exception as error:  # the errors of its HTTP library differ between versions
        reason = " ".join(str(error).split())
        raise InvalidArgumentError(f"{missing}, and the hub did not give its config: {reason:.300}") from error
