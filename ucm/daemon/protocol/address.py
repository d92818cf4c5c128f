"""Where a daemon listens."""

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import quote

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError

MAX_SOCKET_PATH_BYTES = 107

_HOST_AND_PORT = re.compile(r"(?:tcp://|grpc://)?(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})")


class Address(NamedTuple):
    path: str = ""  # of a Unix socket
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        if self.path:
            return f"unix://{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_private(self) -> bool:
        """Reachable from this host alone."""
        try:
            return bool(self.path) or self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def parse_address(name: str, text: object) -> Address:
    """With no text, a socket in a folder of the user's own."""
    text = checks.text(name, os.fspath(text) if isinstance(text, os.PathLike) else text).strip()
    if not text:
        home = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        text = os.path.join(home, "ucm", "ucm.sock")
    if text.startswith(("unix:", "/")) and "\0" not in text:
        path = os.path.abspath(re.sub("^unix:(//)?", "", text))
        if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
            raise InvalidArgumentError(
                f"{name}: a socket's path may have {MAX_SOCKET_PATH_BYTES} bytes, and {path} has more"
            )
        return Address(path=path)
    if (match := _HOST_AND_PORT.fullmatch(text)) and int(match[3]) < 65536:
        return Address(host=match[1] or match[2], port=int(match[3]))
    raise InvalidArgumentError(f"{name} must be unix:///PATH or HOST:PORT, not {text!r}")


def grpc_target(address: Address) -> str:
    """gRPC reads a path as part of a URL."""
    return f"unix://{quote(address.path)}" if address.path else str(address)


def socket_name(name: str) -> str:
    return "\0" + name[1:] if name.startswith("@") else name
