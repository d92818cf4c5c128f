"""Valkey or Redis, one node or a cluster. The server's `maxmemory` and eviction policy are the budget."""

import functools
import itertools
import re
import threading
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import valkey
from valkey.cluster import ClusterNode
from valkey.connection import parse_url

from ucm.base.errors import InvalidArgumentError

_DEFAULT_PORT = 6379
_SCAN_NAMES = 1000


class ValkeyRemote:
    names_per_lookup = 4096

    def __init__(self, url: str, timeout_s: float, ttl_s: float) -> None:
        scheme, _, rest = url.partition("://")
        self._is_cluster = scheme.endswith("+cluster")
        self._url = f"{scheme.removesuffix('+cluster')}://{rest}"
        self._options: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
        self._options |= _options_of(self._url)
        self._ttl_ms = max(1, int(ttl_s * 1000))
        self._lock = threading.Lock()
        self._made: Any = None
        self._known_nodes: list[tuple[str, int]] = []

    def ping(self) -> None:
        client = self._client()
        if not self._is_cluster:
            client.ping()
            return
        try:
            client.ping(target_nodes=valkey.ValkeyCluster.PRIMARIES)
        except Exception:
            self._find_nodes_again(client)
            raise

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [bool(found) for found in self._each("exists", names)]

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return self._each("get", names)

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        self._each("set", names, values, px=self._ttl_ms)

    def delete(self, names: Sequence[str]) -> None:
        self._each("unlink", names)

    def clear(self, prefix: str) -> int:
        names, deleted = self._client().scan_iter(match=f"{prefix}*", count=_SCAN_NAMES), 0
        while batch := list(itertools.islice(names, _SCAN_NAMES)):
            deleted += sum(self._each("unlink", batch))
        return deleted

    def close(self) -> None:
        if self._made:
            self._made.close()

    def _client(self) -> Any:
        with self._lock:  # a cluster's client reaches its server when it is made
            if self._made is None and self._is_cluster:
                self._made = self._join_cluster()
                self._remember_nodes(self._made)
            elif self._made is None:
                self._made = valkey.Valkey.from_pool(valkey.ConnectionPool(**self._options))
            return self._made

    def _join_cluster(self) -> Any:
        """Through the URL's node, or else any that the cluster had."""
        first = self._options["host"], self._options.get("port", _DEFAULT_PORT)
        nodes = [ClusterNode(host, port) for host, port in (first, *self._known_nodes)]  # type: ignore[no-untyped-call]
        # The cluster's client drops the options that it does not know, ssl_check_hostname among them.
        make_pool = functools.partial(valkey.ConnectionPool, **self._options)
        return valkey.ValkeyCluster(
            url=self._url, startup_nodes=nodes, cluster_error_retry_attempts=1, connection_pool_class=make_pool
        )

    def _remember_nodes(self, client: Any) -> None:
        self._known_nodes = [(node.host, node.port) for node in client.get_nodes()] or self._known_nodes

    def _find_nodes_again(self, client: Any) -> None:
        """After a failover, the slots have other owners."""
        try:
            client.nodes_manager.initialize()
            self._remember_nodes(client)
        except Exception:
            # A client forgets each node that fails, so after a full outage it has none left to ask.
            with self._lock:
                if self._made is client:
                    self._made = None

    def _each(self, command: str, *columns: Sequence[Any], **options: Any) -> list[Any]:
        """One command for each name, in one round trip to each node. A multi-key command would need one slot."""
        pipeline = self._client().pipeline(transaction=False)
        for arguments in zip(*columns, strict=True):
            getattr(pipeline, command)(*arguments, **options)
        return list(pipeline.execute())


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
    try:
        valkey.ConnectionPool(**options).make_connection()  # it does not connect yet
    except (TypeError, valkey.ValkeyError) as error:
        raise ValueError("the client refuses an option") from error
    return options


connect = ValkeyRemote
