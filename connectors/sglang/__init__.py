"""The two ways into SGLang: a linker, and a storage backend for HiCache. See docs/sglang.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ucm.connectors.sglang.backend import UCMStorage
    from ucm.connectors.sglang.linker import UCMLinker

__all__ = ["UCMLinker", "UCMStorage"]

VERSIONS = ("0.5.23",)

_MODULES = {"UCMLinker": "linker", "UCMStorage": "backend"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucm.connectors.options import check_version

    check_version("sglang", VERSIONS)  # before the imports that another version would break
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
