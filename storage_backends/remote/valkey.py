"""Valkey or Redis, one node or a cluster. The server's `maxmemory` and eviction policy are the budget."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import valkey
from valkey.connection import parse_url

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import KIB, MIB
from ucm.storage_backends.remote import PAGE_NAMES, Limits, Pace, PartlyStoredError, Places, Remote
from ucm.storage_backends.remote.valkey_cluster import Cluster
from ucm.storage_backends.remote.valkey_node import Commands, Node


class ValkeyRemote(Remote):
    """It sends one command for each name, in one round trip to each node. A multi-key command would need one slot."""

    names_per_lookup = 4096
    pace = Pace(32 * KIB, 8 * MIB, 3)

    def __init__(self, url: str, limits: Limits) -> None:
        scheme, _, rest = url.partition("://")
        is_cluster = scheme.endswith("+cluster")
        # A silent node must be found before the caller gives up on the whole cluster.
        timeout_s = limits.silence_s / 2 if is_cluster else limits.timeout_s
        options: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
        options |= _options_of(f"{scheme.removesuffix('+cluster')}://{rest}")
        self._server = Cluster(options) if is_cluster else Node(options)
        self._ttl_ms = max(1, int(limits.ttl_s * 1000))

    @property
    def why_partly_down(self) -> str | None:
        return self._server.why_partly_down

    def ping(self) -> None:
        self._server.ping()

    def probe(self) -> None:
        self._server.probe()

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [bool(found) for found in self._run(Commands("EXISTS", names))]

    def read(self, names: Sequence[str], start: int, places: Places) -> list[int | None]:
        sizes = self._run(Commands("GETRANGE", names, (start, start + places.size_bytes - 1), places=places.views()))
        # No bytes come from a missing value, nor from one that is cut before `start`.
        empty = [at for at, size_bytes in enumerate(sizes) if size_bytes == 0]
        for at, exists in zip(empty, self.contains([names[at] for at in empty]), strict=True):
            length = self._run(Commands("STRLEN", [names[at]]))[0] if exists else None
            if length is None or length > start:
                sizes[at] = None
        return sizes

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        replies = self._run(Commands("SET", names, ("PX", self._ttl_ms), values))
        if None in replies:
            raise PartlyStoredError(self._why_no_reply(), [reply is not None for reply in replies])

    def delete(self, names: Sequence[str]) -> None:
        if None in self._run(Commands("UNLINK", names)):
            raise ConnectionError(self._why_no_reply())

    def pages_of_names(self, prefix: str) -> Iterator[list[str]]:
        for client in self._server.primaries():
            found = client.scan_iter(match=f"{prefix}*", count=PAGE_NAMES)
            names = (name.decode() for name in found if name.isascii())
            while page := list(itertools.islice(names, PAGE_NAMES)):
                yield page

    def close(self) -> None:
        self._server.close()

    def _run(self, commands: Commands) -> list[int | None]:
        numbers = []
        for reply in self._server.run(commands) if commands.names else []:
            if isinstance(reply, str):
                raise ConnectionError(reply)
            numbers.append(reply)
        return numbers

    def _why_no_reply(self) -> str:
        return self.why_partly_down or "a node did not answer"


def _options_of(url: str) -> dict[str, Any]:
    """Strict, because a password with a bare / ? or # would otherwise pass for a host, and show in errors."""
    parts, options = urlsplit(url), dict(parse_url(url))
    parse_qsl(parts.query, strict_parsing=True)
    if "#" in url or not re.fullmatch(r"/?\d*/?", parts.path):
        raise ValueError("more than a database's number follows the host")
    if not options.get("host"):
        raise InvalidArgumentError("it names no host")
    if parts.scheme in ("valkeys", "rediss") and options.get("ssl_cert_reqs") != "none":
        options.setdefault("ssl_check_hostname", True)
    options.pop("decode_responses", None)
    try:
        valkey.ConnectionPool(**options).make_connection()  # it does not connect yet
    except (TypeError, valkey.ValkeyError) as error:
        raise ValueError("the client refuses an option") from error
    return options


connect = ValkeyRemote
