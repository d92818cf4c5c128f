"""Names a model by what it computes, not by what it is called."""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import torch

from ucm.base.errors import UnsupportedModelError
from ucm.base.keys import digest_of
from ucm.base.sizes import MIB

_PIECE_BYTES = 32 * MIB  # copied from a GPU at a time, by each thread
_SAMPLE_BYTES = 64
_MAX_THREADS = 8
_ADAPTER_FIELDS = ("active_adapters", "disable_adapters", "scaling")

# These say where a model came from or what it returns, not what its KV is.
_IRRELEVANT_CONFIG = {
    *("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "pad_token_id", "bos_token_id", "eos_token_id"),
}


def digest(model: Any) -> str:
    """A hash of every weight and buffer, the configuration, and the state of adapters and autocast."""
    # Under all its names, since models tie and untie tensors as they run.
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    if len(devices := {tensor.device for tensor in tensors.values()}) != 1 or devices.pop().type == "meta":
        raise UnsupportedModelError("the model's weights must all be on one device, with none offloaded")
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        distinct = list(dict.fromkeys(tensors.values()))
        hash_of = dict(zip(distinct, pool.map(_hash_tensor, distinct), strict=True))
    hashes = [hash_of[tensor] for tensor in tensors.values()]
    config = {name: value for name, value in model.config.to_dict().items() if name not in _IRRELEVANT_CONFIG}
    described = [config, _switches(model, list(model.modules())), list(tensors)]
    return digest_of(json.dumps(described, sort_keys=True, default=str).encode(), *hashes).hex()


def signature(model: Any) -> tuple[Any, ...]:
    """Cheap, since every request waits for it, and different after the changes that would change `digest`.

    Writes through `.data` leave no trace in torch, so a few bytes of each tensor are part of it.
    """
    modules = list(model.modules())
    owned = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
    tensors = [tensor for tensor in owned if tensor is not None]
    identities = tuple((t.data_ptr(), t.dtype, 0 if t.is_inference() else t._version) for t in tensors)
    samples = _last_bytes([tensor for tensor in tensors if tensor.is_contiguous() and not tensor.is_meta])
    return repr([vars(model.config), _switches(model, modules)]), identities, samples


def _switches(model: Any, modules: list[Any]) -> list[object]:
    """PEFT's adapters and autocast change the KV without touching a weight."""
    adapters = [
        [number, *(getattr(module, field, None) for field in _ADAPTER_FIELDS)]
        for number, module in enumerate(modules)
        if hasattr(type(module), "adapter_layer_names")
    ]
    device_type = model.device.type
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return [adapters, autocast and str(torch.get_autocast_dtype(device_type))]


def _last_bytes(tensors: list[torch.Tensor]) -> bytes:
    on_cpu = [(t.data_ptr() + t.nbytes, min(t.nbytes, _SAMPLE_BYTES)) for t in tensors if _is_in_host_memory(t)]
    elsewhere = [_as_bytes(t.data.view(-1)[-_SAMPLE_BYTES:]) for t in tensors if not _is_in_host_memory(t)]
    sampled = b"".join(ctypes.string_at(end - length, length) for end, length in on_cpu)
    return sampled + (torch.cat(elsewhere).cpu().numpy().tobytes() if elsewhere else b"")


def _is_in_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter)  # subclasses may have no bytes


def _hash_tensor(tensor: torch.Tensor) -> bytes:
    hashed = sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    for piece in _as_bytes(tensor.detach().reshape(-1)).split(_PIECE_BYTES):  # type: ignore[no-untyped-call]
        hashed.update(piece.cpu().numpy())
    return hashed.digest()


def _as_bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.contiguous().view(torch.uint8)
