"""Private. Stores that several hosts share: Valkey or Redis, S3, and a shared folder. One value holds one block."""

import importlib
import re
from collections.abc import Sequence
from typing import Protocol

from ucm.base.errors import InvalidArgumentError

ANY_FOLDER = "*"

# Each scheme's module, and the extra that installs its client.
_SCHEMES = {
    **dict.fromkeys(("valkey", "valkeys", "redis", "rediss"), ("valkey", "valkey")),
    **dict.fromkeys(("valkey+cluster", "valkeys+cluster", "redis+cluster", "rediss+cluster"), ("valkey", "valkey")),
    "s3": ("s3", "s3"),
    "file": ("shared_folder", ""),
}
_HOST_AND_PATH = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(/[^:#]*)?")
_MAX_REASON_CHARACTERS = 300


class Remote(Protocol):
    """Names are made of letters, digits and "/". Any number of threads call it, and any call may raise anything."""

    names_per_lookup: int  # how many `contains` answers in about one round trip

    def ping(self) -> None: ...

    def contains(self, names: Sequence[str]) -> list[bool]: ...

    def get(self, names: Sequence[str]) -> list[bytes | None]: ...

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None: ...

    def delete(self, names: Sequence[str]) -> None: ...

    def clear(self, prefix: str) -> int:
        """The prefix is whole folders, of which one may be ANY_FOLDER. Returns how many values it deleted."""

    def close(self) -> None: ...


def without_secrets(url: str) -> str:
    """The scheme, host and path. The URL may be mistyped, so whatever could be part of a password is left out."""
    if url.startswith("file:///"):
        return url
    found = re.match(r"[\w+]+://", url)
    scheme = found[0] if found else ""
    rest = re.sub(r"(?i)\W(username|\w*password)=.*", "", url.removeprefix(scheme), flags=re.DOTALL)
    before, _, after = rest.rpartition("@")
    place = after.partition("?")[0]
    if "?" in before or not _HOST_AND_PATH.fullmatch(place):
        place = "..."
    return scheme + place


def reason_of(error: BaseException) -> str:
    """A pipeline's error quotes the value, and a server's answer to an unknown command may quote the password."""
    return str(error).rpartition("caused error: ")[2].partition(", with args beginning")[0][:_MAX_REASON_CHARACTERS]


def open_remote(url: str, timeout_s: float, ttl_s: float) -> Remote:
    """Checks the URL, and does not reach the server yet: one that is down must not keep an engine from starting."""
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower()
    try:
        if not separator or scheme not in _SCHEMES:
            raise InvalidArgumentError(f"it must start with one of {', '.join(f'{each}://' for each in _SCHEMES)}")
        module, extra = _SCHEMES[scheme]
        connect = importlib.import_module(f"{__name__}.{module}").connect
        remote: Remote = connect(f"{scheme}://{rest}", timeout_s, ttl_s)
        return remote
    except ImportError as error:
        raise InvalidArgumentError(
            f"a {scheme} remote needs {error.name}: install UCM with its {extra} extra"
        ) from error
    except InvalidArgumentError as error:
        reason = str(error)
    except ValueError:  # a parser's own words quote the URL
        reason = "its host, port or options are malformed; in a password, write / ? # & as %2F %3F %23 %26"
    # Raised out here, so that no traceback holds the parser's error.
    raise InvalidArgumentError(f"cannot use the remote {without_secrets(url)}: {reason}")
