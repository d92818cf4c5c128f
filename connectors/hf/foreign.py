"""Finds code that runs in a model's forward pass, and that no key can name: hooks and patches."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Their modules compute from their tensors and attributes alone. The third holds the code that came with a checkpoint.
_MODEL_LIBRARIES = frozenset({"transformers", "peft", "transformers_modules"})
_KERNEL_LIBRARIES = frozenset({"torch", "accelerate", "einops", "flash_attn", "kernels"})
_QUANTIZERS = frozenset({"bitsandbytes", "compressed_tensors", "gptqmodel", "hqq", "torchao"})
_STANDARD_LIBRARY = sys.stdlib_module_names - {"unittest"}  # a mock is a patch
_ENTRY_POINTS = ("__call__", "forward")
_HOOKS_THAT_ONLY_WATCH = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")


@dataclass
class ClassCode:
    """What a call of one class's modules can reach."""

    is_patched: bool = False
    names: set[str] = field(default_factory=set)  # of the attributes and globals that it uses
    namespaces: dict[int, Mapping[str, Any]] = field(default_factory=dict)  # where a patch would land, by id


class Libraries:
    """The packages whose code a model's key stands for."""

    def __init__(self, model: Any) -> None:
        self._of_models = set(_MODEL_LIBRARIES)
        if (package := _package(type(model).__module__)) == _package(type(model.config).__module__):
            self._of_models.add(package)  # an architecture of the user's own
        self._known = self._of_models | _KERNEL_LIBRARIES | _QUANTIZERS | _STANDARD_LIBRARY

    def cover(self, value: Any) -> bool:
        return all(_home(function) in self._known for function in _functions_in(value))

    def read(self, kind: type) -> ClassCode:
        """Follows names from `forward` through the class's methods and their global functions."""
        shared: list[Mapping[str, Any]] = [*map(vars, kind.__mro__), vars(torch.nn.functional)]
        code = ClassCode(names=set(_ENTRY_POINTS), namespaces={id(each): each for each in shared})
        waiting, seen = _look_up(_ENTRY_POINTS, shared), set()
        if kind.__module__.startswith("transformers.models."):  # its kernel wrappers hide which of them they call
            waiting += filter(inspect.isfunction, list(vars(sys.modules[kind.__module__]).values()))
        while waiting:
            for function in _functions_in(waiting.pop()):
                if _home(function) not in self._known:
                    code.is_patched = True
                elif _home(function) in self._of_models and function not in seen:
                    seen.add(function)
                    code.names.update(names := function.__code__.co_names)
                    code.namespaces[id(function.__globals__)] = function.__globals__
                    waiting += _look_up(names, [*shared, function.__globals__])
        return code

    def is_own_method(self, module: torch.nn.Module, name: str) -> bool:
        """Whether what shadows this method is the method itself, as it is or compiled."""
        given = getattr(module, name)
        inner = inspect.unwrap(given, stop=inspect.ismethod)
        return self.cover(given) and inner == MethodType(getattr(type(module), name), module)


def has_hook(hooks: Mapping[int, Callable[..., Any]]) -> bool:
    """Apart from the connector's own, and those by which libraries only watch."""
    for hook in list(hooks.values()):
        home = getattr(hook, "__module__", None) or ""
        only_watches = _package(home) in _MODEL_LIBRARIES and getattr(hook, "__name__", "") in _HOOKS_THAT_ONLY_WATCH
        if not only_watches and not home.startswith(f"{__package__}."):
            return True
    return False


def has_global_hook() -> bool:
    """On all modules, or on this thread's operations."""
    everywhere = vars(torch.nn.modules.module)
    if everywhere["_global_forward_hooks"] or everywhere["_global_forward_pre_hooks"]:
        return True
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]  # type: ignore[no-untyped-call]
    return any(not isinstance(mode, DeviceContext) for mode in modes)


def _look_up(names: tuple[str, ...], namespaces: list[Mapping[str, Any]]) -> list[Any]:
    return [namespace[name] for namespace in namespaces for name in names if name in namespace]


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """With those that it wraps."""
    if isinstance(value, FunctionType):
        yield value
        yield from _functions_in(getattr(value, "__wrapped__", None))
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from _functions_in(value.__func__)
    elif isinstance(value, functools.partial | functools.partialmethod):
        yield from _functions_in(value.func)
    elif isinstance(value, property):
        yield from _functions_in(value.fget)
    elif callable(value) and not isinstance(value, type | torch.nn.Module):
        call = inspect.getattr_static(type(value), "__call__", None)
        if isinstance(call, FunctionType):
            yield call


def _home(function: FunctionType) -> str:
    """Its `__module__` may be copied from a function that it replaces."""
    return _package(function.__globals__.get("__name__", ""))


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
