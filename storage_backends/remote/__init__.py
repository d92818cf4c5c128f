"""Private. Stores that several hosts share: Valkey or Redis, Mooncake, S3 and a folder. One value holds one block."""

import abc
import importlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.storage_backends.memory import Mapping

ROOTS = FIRST_ROOT, ROOT = "ucm1", "ucm2"  # the first folder of a name is its format
ANY_FOLDER = "*"
PAGE_NAMES = 1000

# Each scheme's module, and the extra that installs its client.
_SCHEMES = {
    **dict.fromkeys(("valkey", "valkeys", "redis", "rediss"), ("valkey", "valkey")),
    **dict.fromkeys(("valkey+cluster", "valkeys+cluster", "redis+cluster", "rediss+cluster"), ("valkey", "valkey")),
    "mooncake": ("mooncake", "mooncake"),
    "s3": ("s3", "s3"),
    "file": ("shared_folder", ""),
}
_HOST_AND_PATH = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(/[^:#]*)?")
_MAX_REASON_CHARACTERS = 300


class Limits(NamedTuple):
    timeout_s: float
    ttl_s: float
    silence_s: float  # after which the caller skips the whole remote


class Pace(NamedTuple):
    """How a load asks. tools/remote_figures.py shows what a change does."""

    least_value_bytes: int  # below it, a request costs too much beside its bytes
    read_bytes: int  # of all values in one call
    reads_in_flight: int


class Places(NamedTuple):
    """Room for `size_bytes` of each value, at these offsets."""

    buffer: Mapping
    offsets: Sequence[int]
    size_bytes: int

    def views(self) -> list[memoryview]:
        whole = self.buffer.array.data
        return [whole[offset : offset + self.size_bytes] for offset in self.offsets]


class PartlyStoredError(ConnectionError):
    def __init__(self, reason: str, are_stored: list[bool]) -> None:
        super().__init__(reason)
        self.are_stored = are_stored


class Remote(abc.ABC):
    """Names are made of letters, digits and "/". Any number of threads call it, and any call may raise anything.

    A prefix is whole folders, of which one may be ANY_FOLDER.
    """

    names_per_lookup: int  # how many `contains` answers in about one round trip
    pace: Pace

    @property
    def why_partly_down(self) -> str | None:
        """While some of its nodes are skipped. Their names are then missing, and changes to them raise."""
        return None

    @abc.abstractmethod
    def ping(self) -> None: ...

    def probe(self) -> None:
        """A ping that also tries the nodes that are skipped."""
        self.ping()

    @abc.abstractmethod
    def contains(self, names: Sequence[str]) -> list[bool]: ...

    @abc.abstractmethod
    def read(self, names: Sequence[str], start: int, places: Places) -> list[int | None]:
        """Each value's bytes from `start` on. Returns how many came, or None where there is no value."""

    @abc.abstractmethod
    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None: ...

    @abc.abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    @abc.abstractmethod
    def pages_of_names(self, prefix: str) -> Iterator[list[str]]:
        """All that it has throughout, in lists of 1 to PAGE_NAMES. The caller may delete them on the way."""

    def clear(self, prefix: str) -> int:
        """Returns how many values it deleted."""
        deleted = 0
        for names in self.pages_of_names(prefix):
            self.delete(names)
            deleted += len(names)
        return deleted

    @abc.abstractmethod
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


def as_visitor(url: str) -> str:
    """For a command, which must lend Mooncake no memory: the values that it got would end with it."""
    return re.sub(r"(?<=[?&])lend=[^&]*", "lend=0", url) if url.lower().startswith("mooncake") else url


def reason_of(error: BaseException) -> str:
    """A pipeline's error quotes the value, and a server's answer to an unknown command may quote the password."""
    return str(error).rpartition("caused error: ")[2].partition(", with args beginning")[0][:_MAX_REASON_CHARACTERS]


def open_remote(url: str, timeout_s: float, ttl_s: float, silence_s: float | None = None) -> Remote:
    """Checks the URL, and does not reach the server yet: one that is down must not keep an engine from starting."""
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower()
    try:
        if not separator or scheme not in _SCHEMES:
            raise InvalidArgumentError(f"it must start with one of {', '.join(f'{each}://' for each in _SCHEMES)}")
        module, extra = _SCHEMES[scheme]
        connect = importlib.import_module(f"{__name__}.{module}").connect
        remote: Remote = connect(f"{scheme}://{rest}", Limits(timeout_s, ttl_s, silence_s or timeout_s))
        return remote
    except ModuleNotFoundError as error:
        raise InvalidArgumentError(
            f"a {scheme} remote needs {error.name}: install UCM with its {extra} extra"
        ) from error
    except (ImportError, InvalidArgumentError) as error:  # the first names a system library that the client lacks
        reason = str(error)
    except ValueError:  # a parser's own words quote the URL
        reason = "its host, port or options are malformed; in a password, write / ? # & as %2F %3F %23 %26"
    # Raised out here, so that no traceback holds the parser's error.
    raise InvalidArgumentError(f"cannot use the remote {without_secrets(url)}: {reason}")
