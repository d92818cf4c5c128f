"""Names a model by what it computes, not by what it is called or by the release that loaded it."""

import contextlib
import copy
import functools
import inspect
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ucm.base.errors import UnsupportedModelError
from ucm.base.keys import digest_of
from ucm.connectors.fingerprint import fingerprint, pieces, plain_parts
from ucm.connectors.hf.state import State, autocast_of

_FORMAT = b"transformers-2"  # another one makes every stored block miss
_MAX_THREADS = 8
_NAME_DIGITS = 8

# These say where a model came from or what it returns, not what its KV is.
_IRRELEVANT_CONFIG = {
    *("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "pad_token_id", "bos_token_id", "eos_token_id"),
}


class Identity(NamedTuple):
    name: str  # for listing and clearing; a model keeps it under all its adapters
    digest: str


def check_on_one_device(model: Any) -> None:
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) != 1 or devices.pop().type == "meta":
        raise UnsupportedModelError("the model's weights must all be on one device, with none offloaded")


def read(state: State) -> bytes:
    """Shows any change of the weights, in a fraction of the time that `identify` takes."""
    distinct = {id(tensor): (name, tensor) for name, tensor in state.tensors.items()}
    return fingerprint(distinct.values())


def identify(model: Any, state: State) -> Identity:
    """From a hash of every tensor, which is the same on all devices, and from the settings that are no defaults."""
    distinct = {id(tensor): tensor for tensor in state.tensors.values()}
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        hash_of = dict(zip(distinct, pool.map(_hash_tensor, distinct.values()), strict=True))
    hashes = {name: hash_of[id(tensor)] for name, tensor in state.tensors.items()}
    config = model.config
    described = [config.model_type, _chosen_fields(config), _edits(model, state), _own_source(model), hashes]
    described.append(autocast_of(model))
    if getattr(text_config := config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        described.append(text_config._attn_implementation)  # only some of them apply the cap
    digest = digest_of(_FORMAT, json.dumps(described, sort_keys=True, default=str).encode())
    embeddings = hash_of.get(id(model.get_input_embeddings().weight), digest.hex())
    return Identity(f"{config.model_type}-{embeddings[:_NAME_DIGITS]}", digest.hex())


def _chosen_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Without those at their defaults, so that a release may add more."""
    defaults, chosen = _default_fields(type(config)), {}
    for name, value in config.to_dict().items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            chosen[name] = [part.model_type, _chosen_fields(part)]
        elif name not in _IRRELEVANT_CONFIG and value != defaults.get(name):
            chosen[name] = value
    return chosen


def _default_fields(kind: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # a class with no defaults says so in a way of its own
        return dict(kind().to_dict())
    return {}


def _edits(model: Any, state: State) -> dict[str, Any]:
    """How the modules differ from those that the configuration builds: adapters, and settings changed by hand."""
    built: dict[str, dict[str, Any]] = {}
    # A model that cannot be built like this is described in full.
    with contextlib.suppress(Exception), torch.device("meta"):
        built = State(type(model)(copy.deepcopy(model.config))).modules
    edits: dict[str, Any] = dict.fromkeys(built.keys() - state.modules.keys())
    for name, settings in state.modules.items():
        given, usual = _relevant(settings), _relevant(built.get(name, {}))
        if changed := {field: value for field, value in given.items() if value != usual.get(field)}:
            edits[name] = changed
    return edits


def _relevant(settings: dict[str, Any]) -> dict[str, Any]:
    """Also within a module's configuration."""
    kept = {field: value for field, value in settings.items() if field not in _IRRELEVANT_CONFIG}
    if isinstance(config := kept.get("config"), dict):
        kept["config"] = {field: value for field, value in _relevant(config).items() if not field.startswith("_")}
    return kept


def _own_source(model: Any) -> str | None:
    """Of an architecture that is not part of transformers."""
    home = inspect.unwrap(type(model).forward).__module__
    if home.startswith("transformers."):
        return None
    try:
        return inspect.getsource(sys.modules[home])
    except (KeyError, OSError, TypeError):  # typed in, as in a notebook
        return _unrepeatable_name(type(model).forward)


@functools.cache
def _unrepeatable_name(forward: object) -> str:
    """Code that cannot be read shares its blocks with no other process."""
    return os.urandom(16).hex()


def _hash_tensor(tensor: torch.Tensor) -> str:
    hashed = sha256()
    for name, part in plain_parts("", tensor):
        hashed.update(f"{name} {part.dtype} {tuple(part.shape)}".encode())
        for piece in pieces(part):
            hashed.update(piece.cpu().numpy().data)
    return hashed.hexdigest()
