"""The HiCache storage backend for SGLang. See docs/sglang.md."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ucm.connectors.sglang.backend import UCMStorage

__all__ = ["UCMStorage"]

VERSIONS = ("0.5.23",)


def __getattr__(name: str) -> Any:
    if name != "UCMStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucm.connectors.options import check_version

    check_version("sglang", VERSIONS)  # before the imports that another version would break
    from ucm.connectors.sglang.backend import UCMStorage

    return UCMStorage
