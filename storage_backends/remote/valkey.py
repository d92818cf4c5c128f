"""Valkey or Redis, one node or a cluster. The server's `maxmemory` and eviction policy are the budget."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import valkey
from valkey.connection import parse_url

_SCAN_NAMES = 1000


class ValkeyRemote:
    names_per_lookup = 4096

    def __init__(self, url: str, timeout_s: float, ttl_s: float) -> None:
        scheme, _, rest = url.partition("://")
        self._is_cluster = scheme.endswith("+cluster")
        self._url = f"{scheme.removesuffix('+cluster')}://{rest}"
        if not parse_url(self._url).get("host"):
            raise ValueError("it names no host")
        self._timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
        self._ttl_ms = max(1, int(ttl_s * 1000))
        self._lock = threading.Lock()
        self._made: Any = None

    def ping(self) -> None:
        if not self._is_cluster:
            self._client().ping()
            return
        try:
            self._client().ping(target_nodes=valkey.ValkeyCluster.PRIMARIES)
        except valkey.ValkeyError:
            self._client().nodes_manager.initialize()  # after a failover, the slots have other owners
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
                self._made = valkey.ValkeyCluster.from_url(self._url, cluster_error_retry_attempts=1, **self._timeouts)  # type: ignore[no-untyped-call]
            elif self._made is None:
                self._made = valkey.Valkey.from_url(self._url, **self._timeouts)
            return self._made

    def _each(self, command: str, *columns: Sequence[Any], **options: Any) -> list[Any]:
        """One command for each name, in one round trip to each node. A multi-key command would need one slot."""
        pipeline = self._client().pipeline(transaction=False)
        for arguments in zip(*columns, strict=True):
            getattr(pipeline, command)(*arguments, **options)
        return list(pipeline.execute())


connect = ValkeyRemote
