"""Finds the fastest way to one run of a daemon, and pools the connections to it."""

import contextlib
import errno
import math
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from ucm.base.errors import UCMError
from ucm.base.version import VERSION
from ucm.daemon.client.channel import Caller
from ucm.daemon.protocol.address import socket_name
from ucm.daemon.protocol.loopback import peer_user
from ucm.daemon.protocol.messages import RefusalError
from ucm.daemon.protocol.releases import release_of
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.wire import Wire, is_same_user
from ucm.storage_backends.memory import SharedMapping
from ucm.storage_backends.nvme.folder import identify
from ucm.storage_backends.nvme.region import Region, region_at

FAULTS = (OSError, RefusalError)

_MAX_CONNECTIONS = 256  # the engine needs descriptors too
_MAX_IDLE_CONNECTIONS = 16
_MAX_ANSWER_BYTES = 64 << 20
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Connection:
    """One thread at a time uses it. It waits for as long as the daemon answers heartbeats, up to `patience_s`."""

    def __init__(self, connected: socket.socket, contact: "Contact") -> None:
        self.contact = contact
        self.on_free: Callable[[], None] = lambda: None  # a second call does nothing
        self._unread_answers = 0
        self.patience_s = contact.settings.network_timeout_s
        self.wire = Wire(connected, lambda silent_s: contact.is_alive and silent_s < self.patience_s)

    def ask(self, **call: Any) -> fast.Answer:
        self.wire.send(fast.Call(**call))
        return self.answer()

    def tell(self, **call: Any) -> None:
        """The answer is skipped before the next one is read."""
        self.wire.send(fast.Call(**call))
        self._unread_answers += 1

    def answer(self) -> fast.Answer:
        while self._unread_answers:
            self.wire.receive(fast.Answer)
            self._unread_answers -= 1
        answer = self.wire.receive(fast.Answer, _MAX_ANSWER_BYTES)
        if answer.code:
            code = _CODES.get(answer.code, grpc.StatusCode.UNKNOWN)
            raise RefusalError(code, "; ".join(filter(None, [answer.error, self.contact.mismatch])))
        return answer

    def close(self) -> None:
        """The daemon then frees all that the connection held, so nothing may be copying any more."""
        self.wire.close()
        self.on_free()


class Contact:
    """One spell of contact with one run of the daemon. Nothing from an earlier one is used in it."""

    def __init__(self, caller: Caller) -> None:
        address, settings = caller.address, caller.settings
        self.settings = settings
        self.is_alive = True
        self.arena: SharedMapping | None = None
        self.why_no_arena = "transport is 'stream'"
        self._address = address
        self._tls = caller.tls
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)
        self.folders: list[Path] = []
        self._regions: dict[str, Region] = {}  # by path: those that were read since the last heartbeat but one
        self._older_regions: dict[str, Region] = {}
        self._idle: list[Connection] = []
        self._lock = threading.Lock()
        self._hello = caller.hello()
        self.release = release_of(self._hello.version)  # the daemon's
        self._is_local = bool(address.path) or (settings.transport == "auto" and self._can_reach_locally())
        self._own, welcome = self._connect(wants_arena=self._is_local and settings.transport == "auto")
        self.instance = self._hello.instance
        self.max_block_bytes = welcome.max_block_bytes
        self.has_disk = welcome.has_disk
        self.has_remotes = welcome.has_remotes
        if settings.transport == "auto":
            self.arena = self._map_arena(welcome)

    @property
    def mismatch(self) -> str:
        return "" if self.release == VERSION else f"the daemon is UCM {self.release}, and this client is {VERSION}"

    def describe(self) -> str:
        kind = "a Unix socket" if self._is_local else "TLS" if self._tls else "TCP"
        streaming = f"streaming over {kind}, because {self.why_no_arena}"
        return "; ".join(
            filter(None, ["shared memory, and its disk files" if self.arena else streaming, self.mismatch])
        )

    def current_arena(self, known: SharedMapping, told: fast.Arena) -> SharedMapping:
        """A mapping that covers the offsets which came with `told`. Transfers in flight keep their older ones.

        After any resize it is a new one: a GPU would otherwise go on using the pages that it had pinned.
        """
        if told.resizes == known.version[1]:
            return known
        with self._lock:
            if (arena := self.arena) is None or arena.version[1] < told.resizes:
                arena = SharedMapping(told.size_bytes, os.dup(known.descriptor), told.resizes)
                self.arena, self.max_block_bytes = arena if self.is_alive else None, told.size_bytes
            return arena

    def region_at(self, path: str, direct: bool) -> Region:
        """Its descriptor stays open while loads keep coming."""
        region = self._regions.get(path) or self._older_regions.get(path) or region_at(Path(path), direct, os.O_RDONLY)
        assert region is not None
        self._regions[path] = region
        return region

    def forget_idle_regions(self) -> None:
        """The daemon may have deleted them, and an open file keeps its space."""
        self._older_regions, self._regions = self._regions, {}

    def take(self, patience_s: float = math.inf) -> Connection:
        """Raises if all connections stay busy for a timeout."""
        if not self._free_connections.acquire(timeout=self.settings.network_timeout_s):
            raise OSError(errno.EMFILE, f"{_MAX_CONNECTIONS} transfers are in flight")
        with contextlib.ExitStack() as undo:
            undo.callback(self._free_connections.release)
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect(wants_arena=False)[0]
            connection.patience_s, connection.on_free = patience_s, undo.pop_all().close
        return connection

    def give_back(self, connection: Connection) -> None:
        connection.on_free()
        self._idle.append(connection)
        self._shed(_MAX_IDLE_CONNECTIONS * self.is_alive)

    def ask_on_own(self, **call: Any) -> fast.Answer:
        """On the connection that lasts as long as the contact, and so owns its pins."""
        with self._lock:
            try:
                return self._own.ask(**call)
            except OSError:
                self.is_alive = False  # a late answer would be taken for the next call's
                self._own.close()
                raise

    def end(self) -> None:
        self.is_alive = False
        self._regions, self._older_regions = {}, {}
        self.arena = None  # transfers in flight have their own references; the next daemon needs the memory
        with self._lock:
            self._own.close()
        self._shed(0)

    def _shed(self, keep: int) -> None:
        with contextlib.suppress(IndexError):
            while len(self._idle) > keep:
                self._idle.pop(0).close()

    def _local_name(self) -> str:
        name = self._hello.local_socket
        is_beside = self._address.path and not name.startswith("@")  # its folder may have another path here
        return os.path.join(os.path.dirname(self._address.path), os.path.basename(name)) if is_beside else name

    def _can_reach_locally(self) -> bool:
        if self.settings.tls_cert_file and not self.settings.token:
            self.why_no_arena = "the client's certificate can only be shown over TLS"
            return False
        self.why_no_arena = "the daemon is on another host, or is another user's"
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(socket_name(self._local_name())) == 0 and is_same_user(probe)

    def _connect(self, wants_arena: bool) -> tuple[Connection, fast.Welcome]:
        timeout_s = self.settings.network_timeout_s
        with contextlib.ExitStack() as undo:
            if self._is_local:
                connected = undo.enter_context(socket.socket(socket.AF_UNIX))
                connected.settimeout(timeout_s)
                connected.connect(socket_name(self._local_name()))
                # Anyone can take an abstract name once the daemon has gone.
                if self._local_name().startswith("@") and not is_same_user(connected):
                    raise PermissionError("another user listens there")
            else:
                connected = undo.enter_context(
                    socket.create_connection((self._address.host, self._hello.bulk_port), timeout_s)
                )
                if self._tls:
                    connected = self._tls.context.wrap_socket(connected, server_hostname=self._address.host)
            undo.callback((connection := Connection(connected, self)).close)
            greeting = fast.Greeting(token=self.settings.token, instance=self._hello.instance, version=VERSION)
            greeting.wants_arena = wants_arena
            welcome = connection.ask(greet=greeting).welcome
            # And a loopback port. A real daemon of another user would have asked for a token.
            if not (self._is_local or self._tls or self.settings.token) and peer_user(connected) != os.geteuid():
                raise PermissionError("another user listens there")
            is_in_the_clear = (welcome.has_disk or welcome.has_remotes) and not welcome.is_encrypted
            if self.settings.encryption_key_file and is_in_the_clear:
                raise PermissionError(
                    "encryption_key_file is set here, but the daemon runs already with no key, and would write blocks "
                    "in the clear; stop it, or the engines that use it"
                )
            undo.pop_all()
        return connection, welcome

    def _map_arena(self, welcome: fast.Welcome) -> SharedMapping | None:
        if not welcome.arena_bytes:
            self.why_no_arena = "the daemon is another user's" if self._is_local else self.why_no_arena
            return None
        self._own.wire.socket.settimeout(self.settings.network_timeout_s)
        descriptors = socket.recv_fds(self._own.wire.socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
        self._own.wire.socket.settimeout(None)
        if not descriptors:
            raise ConnectionResetError("the arena did not come")
        os.set_inheritable(descriptors[0], False)
        arena = SharedMapping(welcome.arena_bytes, descriptors[0], welcome.arena_resizes)
        for path, store_id in welcome.folders.items():
            if not _shows(Path(path), store_id):
                self.why_no_arena = f"this process cannot read the daemon's folder {path}"
                return None
        self.folders = [Path(path) for path in welcome.folders]
        return arena


def _shows(folder: Path, store_id: bytes) -> bool:
    try:
        identity = identify(folder)
    except (OSError, UCMError):
        return False
    return identity is not None and identity.store_id == store_id
