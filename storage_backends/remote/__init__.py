"""Private. Stores that several hosts share: Valkey or Redis, S3, and a shared folder. One value holds one block."""

import importlib
from collections.abc import Sequence
from typing import Protocol
from urllib.parse import urlsplit

from ucm.base.errors import InvalidArgumentError

# Each scheme's module, and the extra that installs its client.
_SCHEMES = {
    **dict.fromkeys(("valkey", "valkeys", "redis", "rediss"), ("valkey", "valkey")),
    **dict.fromkeys(("valkey+cluster", "valkeys+cluster", "redis+cluster", "rediss+cluster"), ("valkey", "valkey")),
    "s3": ("s3", "s3"),
    "file": ("shared_folder", ""),
}


class Remote(Protocol):
    """Names are made of letters, digits and "/". Any number of threads call it, and any call may raise anything."""

    names_per_lookup: int  # how many `contains` answers in about one round trip

    def ping(self) -> None: ...

    def contains(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, names: Sequence[str]) -> list[bytes | None]: ...

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None: ...

    def delete(self, names: Sequence[str]) -> None: ...

    def clear(self, prefix: str) -> int: ...

    def close(self) -> None: ...


def without_secrets(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def open_remote(url: str, timeout_s: float, ttl_s: float) -> Remote:
    """Checks the URL, and does not reach the server yet: one that is down must not keep an engine from starting."""
    try:
        if (scheme := urlsplit(url).scheme) not in _SCHEMES:
            raise ValueError(f"it must start with one of {', '.join(f'{each}://' for each in _SCHEMES)}")
        module, extra = _SCHEMES[scheme]
        remote: Remote = importlib.import_module(f"{__name__}.{module}").connect(url, timeout_s, ttl_s)
    except ImportError as error:
        raise InvalidArgumentError(
            f"a {scheme} remote needs {error.name}: install UCM with its {extra} extra"
        ) from error
    except ValueError as error:
        raise InvalidArgumentError(f"cannot use the remote {without_secrets(url)}: {error}") from error
    return remote
