"""Names a model by what it computes, not by what it is called."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import torch

from ucm.errors import UnsupportedModelError
from ucm.keys import digest_of
from ucm.sizes import MIB

_PIECE_BYTES = 32 * MIB  # copied from a GPU at a time, by each thread
_SAMPLE_BYTES = 64
_MAX_THREADS = 8

# These say where a model came from or what it returns, not what its KV is.
_IRRELEVANT_CONFIG = {
    *("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "pad_token_id", "bos_token_id", "eos_token_id"),
}


def digest(model: Any) -> str:
    """A hash of every weight and buffer, the configuration, and the state of adapters and autocast."""
    tensors = _tensors(model)
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        hashes = list(pool.map(_hash_tensor, tensors.values()))
    described = json.dumps([_behaviour(model), list(tensors)]).encode()
    return digest_of(described, *hashes).hex()


def signature(model: Any) -> tuple[Any, ...]:
    """Cheap, and differs after the changes to a model that would change its `digest`.

    Writes through `.data` leave no trace in torch, so a few bytes of each tensor are part of it.
    """
    tensors = _tensors(model).values()
    identities = tuple((t.data_ptr(), t.dtype, 0 if t.is_inference() else t._version) for t in tensors)
    samples = [_as_bytes(t.data.view(-1)[-_SAMPLE_BYTES:]) for t in tensors if t.is_contiguous()]
    return _behaviour(model), identities, torch.cat(samples).cpu().numpy().tobytes()


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    if len(devices := {tensor.device for tensor in tensors.values()}) != 1 or devices.pop().type == "meta":
        raise UnsupportedModelError("the model's weights must all be on one device, with none offloaded")
    return tensors


def _behaviour(model: Any) -> str:
    config = {name: value for name, value in model.config.to_dict().items() if name not in _IRRELEVANT_CONFIG}
    adapters = [  # PEFT switches adapters without touching a weight
        [
            name,
            *(getattr(module, field, None) for field in ("active_adapters", "disable_adapters", "scaling")),
        ]
        for name, module in model.named_modules()
        if hasattr(type(module), "adapter_layer_names")
    ]
    device_type = model.device.type
    autocast = torch.is_autocast_enabled(device_type) and str(torch.get_autocast_dtype(device_type))
    return json.dumps([config, adapters, autocast], sort_keys=True, default=str)


def _hash_tensor(tensor: torch.Tensor) -> bytes:
    hashed = sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    for piece in _as_bytes(tensor.detach().reshape(-1)).split(_PIECE_BYTES):  # type: ignore[no-untyped-call]
        hashed.update(piece.cpu().numpy())
    return hashed.digest()


def _as_bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.contiguous().view(torch.uint8)
