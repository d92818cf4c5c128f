"""All that decides what a model computes, short of its weights' bytes, and a quick way to see that it has changed."""

import enum
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ucm.connectors.hf.foreign import ClassCode, Libraries, has_global_hook, has_hook

KEPT_POSITIONS = "rope_deltas"  # where models that take images leave the offset of the last call's positions

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")
# These say where a module came from or how it is called, not what it computes.
_IRRELEVANT = {"training", "name_or_path", "generation_config", "hf_device_map", "kwargs", KEPT_POSITIONS}
_IRRELEVANT |= {"all_tied_weights_keys", "gradient_checkpointing", "loss_type", "warnings_issued"}


class State:
    """A model at one moment. Making one walks all its modules; `is_current` only compares what it found."""

    def __init__(self, model: Any) -> None:
        self.modules: dict[str, dict[str, Any]] = {}  # each one's class and settings, as plain values
        self.tensors: dict[str, torch.Tensor] = {}  # under all their names, since models tie and untie them as they run
        self.has_dropout = False
        self._model = model
        self._libraries = Libraries(model)
        self._code: dict[type, ClassCode] = {}
        self._configs: dict[int, Any] = {}
        self._obstacles: set[str] = set()
        self._watched: dict[int, tuple[Any, Any]] = {}  # containers and their copies, by id
        self._tensor_places: list[tuple[Mapping[str, Any], str]] = []
        named = dict(model.named_modules(remove_duplicate=False))
        self._objects = list(named.values())
        self._kinds = list(map(type, self._objects))
        for name, module in named.items():
            self._add(name, module)
        self._check_attention()
        self._live, self._copies = zip(*self._watched.values(), strict=True)
        self.stamps = self._read_stamps()

    @functools.cached_property
    def settings_digest(self) -> bytes:
        return hashlib.sha256(repr(self.modules).encode()).digest()

    def is_current(self) -> bool:
        try:
            is_alike = self.stamps == self._read_stamps() and self._kinds == list(map(type, self._objects))
            return is_alike and self._live == self._copies
        except (AttributeError, KeyError, RuntimeError, ValueError):  # a tensor is gone, or has no one truth value
            return False

    def obstacle(self) -> str | None:
        """Why no key can name what the model computes now, in this thread."""
        if has_global_hook() or has_hook(vars(self._model)["_forward_pre_hooks"]):
            return "hook"
        return min(self._obstacles, default=None)

    def _read_stamps(self) -> list[tuple[int, ...]]:
        """They show a tensor that was replaced, moved or written to, unless that went through `.data` or a view."""
        tensors = [owner[name] for owner, name in self._tensor_places]
        return [(id(t), t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]

    def _add(self, name: str, module: torch.nn.Module) -> None:
        own, code = self._watch(vars(module)), self._code_of(type(module))
        self._watch(own["_modules"])
        # The hooks around the whole model come and go with requests, and those behind it cannot change KV.
        if module is not self._model and any(has_hook(self._watch(own[kind])) for kind in _HOOKS):
            self._obstacles.add("hook")
        if "_hf_hook" in own and type(own["_hf_hook"]).__name__ != "AlignDevicesHook":  # accelerate's kind of hook
            self._obstacles.add("hook")
        if module.training:
            self.has_dropout |= isinstance(module, torch.nn.Dropout) and module.p > 0
            if "training" in code.names or isinstance(module, torch.nn.RReLU):
                self._obstacles.add("training")
        for owner in (vars(module)["_parameters"], vars(module)["_buffers"]):
            for field, tensor in self._watch(owner).items():
                if tensor is not None:
                    self._add_tensor(f"{name}.{field}", owner, field)
        settings = self.modules[name] = {"class": type(module).__qualname__}
        for field, value in own.items():
            if callable(value) and callable(getattr(type(module), field, None)):
                if field in code.names and not self._libraries.is_own_method(module, field):
                    self._obstacles.add("patch")
            elif field in _IRRELEVANT or (field.startswith("_") and field not in _ADAPTER_SWITCHES):
                continue
            elif isinstance(value, torch.Tensor):
                self._add_tensor(f"{name}.{field}", vars(module), field)
            else:
                settings[field] = self._describe(value)

    def _add_tensor(self, name: str, owner: Mapping[str, Any], field: str) -> None:
        self.tensors[name] = owner[field]
        self._tensor_places.append((owner, field))

    def _code_of(self, kind: type) -> ClassCode:
        if kind not in self._code:
            code = self._code[kind] = self._libraries.read(kind)
            for namespace in code.namespaces.values():
                self._watch(namespace)
            if code.is_patched:
                self._obstacles.add("patch")
        return self._code[kind]

    def _check_attention(self) -> None:
        """Models look their attention and its mask up by name, in tables that anyone may write to."""
        chosen = {config["_attn_implementation_internal"] for config in self._configs.values()}
        for table in (
            AttentionInterface,
            AttentionMaskInterface,
            ALL_ATTENTION_FUNCTIONS,
            ALL_MASK_ATTENTION_FUNCTIONS,
        ):
            for field in ("_global_mapping", "_local_mapping"):
                functions = self._watch(getattr(table, field, {}))
                if not all(self._libraries.cover(functions.get(name)) for name in chosen):
                    self._obstacles.add("patch")

    def _describe(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, PreTrainedConfig):
            if id(value) not in self._configs:
                self._configs[id(value)] = {"_attn_implementation_internal": None} | self._describe(vars(value))
            return self._configs[id(value)]
        if isinstance(value, dict):
            return {str(key): self._describe(each) for key, each in self._watch(value).items()}
        if isinstance(value, list | tuple):
            return [self._describe(each) for each in self._watch(value)]
        if isinstance(value, set):
            return sorted(map(str, self._watch(value)))
        if isinstance(value, enum.Enum | torch.dtype):
            return str(value)
        if isinstance(value, functools.partial):
            return [self._describe(each) for each in (value.func, value.args, value.keywords)]
        if not self._libraries.cover(value):
            self._obstacles.add("patch")
        return getattr(value, "__qualname__", type(value).__qualname__)

    def _watch(self, container: Any) -> Any:
        """Returns a copy, which other threads cannot change."""
        if isinstance(container, tuple):
            return container
        if id(container) not in self._watched:
            self._watched[id(container)] = container, container.copy()
        return self._watched[id(container)][1]


def autocast_of(model: Any) -> str | None:
    """This thread's, which changes the KV without touching the model."""
    device_type = model.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return str(torch.get_autocast_dtype(device_type))
    return None
