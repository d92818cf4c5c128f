"""Mooncake Store, through its makers' client. The memory that its nodes lend is the budget."""

import fnmatch
import http.client
import itertools
import re
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from mooncake.store import MooncakeDistributedStore, ReplicateConfig

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import KIB, MIB, parse_size
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.remote import ANY_FOLDER, PAGE_NAMES, Limits, Pace, Places, Remote

_DEFAULT_PORT = 50051
_OPTIONS = {
    "protocol": "tcp",
    "devices": "",
    "local_host": "",
    "metadata": "P2PHANDSHAKE",
    "lend": "0",
    "replicas": "1",
    "metrics_port": "9003",
}
_SCRATCH_BYTES = 16 * MIB  # the client's own
_KEPT_FAILED_BUFFERS = 64

_NO_ROOM, _BAD_RANGE, _NOT_READY, _NOT_FOUND, _NO_MASTER = -200, -600, -703, -704, -900
_ABSENT = _NOT_READY, _NOT_FOUND
_REASONS = {_NO_ROOM: "it has no room, or no node lends it memory", _NO_MASTER: "its master does not answer"}


class MooncakeRemote(Remote):
    names_per_lookup = 4096
    pace = Pace(512 * KIB, 8 * MIB, 3)  # the client spreads each read over its own connections

    def __init__(self, url: str, limits: Limits) -> None:
        parts = urlsplit(url)
        if not parts.hostname or "@" in url or parts.path.strip("/") or parts.fragment:
            raise InvalidArgumentError("it must be mooncake://HOST:PORT, with the address of the master")
        self._master = parts.hostname, parts.port or _DEFAULT_PORT
        self._options = dict(_OPTIONS)
        for name, value in parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True):
            self._options[checks.one_of("option", name, _OPTIONS)] = value
        checks.one_of("protocol", self._options["protocol"], ("tcp", "rdma", "efa"))
        self._lent_bytes = parse_size("lend", self._options["lend"])
        self._metrics_port = self._number("metrics_port", 65535)
        self._replication = ReplicateConfig()
        self._replication.replica_num = self._number("replicas", 16)
        self._timeout_s = limits.timeout_s
        self._lock = threading.Lock()
        self._joined: Any = None
        self._registered = weakref.WeakKeyDictionary[Mapping, Callable[[], object]]()  # each with what undoes that
        self._failed_buffers = deque[Mapping](maxlen=_KEPT_FAILED_BUFFERS)  # a failed transfer may still write

    def ping(self) -> None:
        self.contains(["ucm"])

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [code == 1 for code in _checked(self._client().batch_is_exist(list(names)))]

    def read(self, names: Sequence[str], start: int, places: Places) -> list[int | None]:
        self._register(places.buffer)
        try:
            codes = self._read_in_a_session(names, start, places)
            for at, code in enumerate(codes):
                if code == _BAD_RANGE:  # also where another thread has ended the name's session
                    code = self._read_alone(names[at], start, places._replace(offsets=[places.offsets[at]]))
                    codes[at] = 0 if code == _BAD_RANGE else code
            return [code if code >= 0 else None for code in _checked(codes, *_ABSENT)]
        except ConnectionError:
            self._failed_buffers.append(places.buffer)
            raise

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        client, sizes = self._client(), [len(value) for value in values]
        addresses = [np.frombuffer(value, np.uint8).ctypes.data for value in values]
        regions = dict(zip(addresses, sizes, strict=True))
        try:
            _checked([client.register_buffer(*region) for region in regions.items()])
            _checked(client.batch_put_from(list(names), addresses, sizes, self._replication))
        finally:
            for address in regions:
                client.unregister_buffer(address)

    def delete(self, names: Sequence[str]) -> None:
        _checked(self._client().batch_remove(list(names), force=True), _NOT_FOUND)

    def clear(self, prefix: str) -> int:
        pattern = "^" + prefix.replace(ANY_FOLDER, "[^/]+")
        return _checked([self._client().remove_by_regex(pattern, force=True)])[0]

    def pages_of_names(self, prefix: str) -> Iterator[list[str]]:
        """The client cannot list names, so this asks the master's HTTP server."""
        host, port, is_wanted = self._master[0], self._metrics_port, re.compile(fnmatch.translate(f"{prefix}*")).match
        try:
            with closing(http.client.HTTPConnection(host, port, self._timeout_s)) as connection:
                connection.request("GET", "/get_all_keys")
                if (response := connection.getresponse()).status != http.HTTPStatus.OK:
                    raise ConnectionError(f"it answers {response.status}")
                listed = response.read().decode(errors="replace").splitlines()
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError(f"its master lists no names on the metrics_port {port}: {error}") from error
        names = filter(is_wanted, listed)
        while page := list(itertools.islice(names, PAGE_NAMES)):
            yield page

    def close(self) -> None:
        if self._joined:
            for unregister in list(self._registered.values()):
                unregister()
            self._joined.close()

    def _read_in_a_session(self, names: Sequence[str], start: int, places: Places) -> list[int]:
        """That asks the master once for all names, and not once for each."""
        client = self._client()
        codes: list[int] = client.batch_get_session_start(list(names))
        found = [at for at, code in enumerate(codes) if code == 0]
        if found:
            keys, addresses = (
                [names[at] for at in found],
                [[places.buffer.address + places.offsets[at]] for at in found],
            )
            sizes, starts = [[places.size_bytes]] * len(found), [[start]] * len(found)
            results = client.batch_get_into_multi_buffer_ranges(keys, addresses, sizes, starts)
            client.batch_get_session_end(keys)
            for at, code in zip(found, results, strict=True):
                codes[at] = code
        return codes

    def _read_alone(self, name: str, start: int, places: Places) -> int:
        ranges = [[places.offsets]], [[[start]]], [[[places.size_bytes]]]  # by buffer, by name and by range
        return int(self._client().get_into_ranges([places.buffer.address], [[name]], *ranges)[0][0][0])

    def _number(self, name: str, most: int) -> int:
        text = self._options[name]
        return checks.whole_number(name, int(text) if text.isdecimal() else text, 1, most)

    def _client(self) -> Any:
        with self._lock:
            if self._joined is None:
                self._joined = self._join()
            return self._joined

    def _join(self) -> Any:
        """Set-up holds the GIL, for long if the master is away or frozen. So the master must first hang up here."""
        with socket.create_connection(self._master, self._timeout_s) as line:
            local_host = self._options["local_host"] or line.getsockname()[0]
            line.shutdown(socket.SHUT_WR)
            line.recv(1)
        client, (host, port) = MooncakeDistributedStore(), self._master
        code = client.setup(
            local_hostname=local_host,
            metadata_server=self._options["metadata"],
            global_segment_size=self._lent_bytes,
            local_buffer_size=_SCRATCH_BYTES,
            protocol=self._options["protocol"],
            rdma_devices=self._options["devices"],
            master_server_addr=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        )
        _checked([code])
        return client

    def _register(self, buffer: Mapping) -> None:
        """RDMA reaches only registered memory. Buffers are reused, and registering one is slow."""
        client = self._client()
        with self._lock:
            if buffer not in self._registered:
                _checked([client.register_buffer(buffer.address, buffer.array.nbytes)])
                self._registered[buffer] = weakref.finalize(buffer, _unregister, client, buffer.array)


def _unregister(client: Any, memory: np.ndarray) -> None:
    client.unregister_buffer(memory.ctypes.data)


def _checked(codes: list[int], *harmless: int) -> list[int]:
    for code in codes:
        if code < 0 and code not in harmless:
            raise ConnectionError(_REASONS.get(code, f"Mooncake's error {code}"))
    return codes


connect = MooncakeRemote
