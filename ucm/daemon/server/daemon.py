"""The daemon: starts its parts, keeps house, and drains."""

import contextlib
import logging
import os
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ucm.base.errors import DaemonError, InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.version import VERSION
from ucm.daemon.protocol.address import Address, grpc_target, parse_address
from ucm.daemon.protocol.messages import MAX_MESSAGE_BYTES
from ucm.daemon.protocol.tls import Tls
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import is_same_user
from ucm.daemon.server import preflight, sockets
from ucm.daemon.server.access import Access, Shares
from ucm.daemon.server.announcement import announcing
from ucm.daemon.server.idling import IdleTimer
from ucm.daemon.server.permissions import Permissions
from ucm.daemon.server.rpc import MAX_RPCS, STORE, StoreRpc
from ucm.daemon.server.service import Service
from ucm.daemon.server.session import GREETING_TIMEOUT_S, Session
from ucm.daemon.server.succession import Predecessor, succeeding
from ucm.store.books.index import HOST
from ucm.store.local.budgets import check_memory
from ucm.store.local.tiers import Sharing
from ucm.store.store import Store

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048

_DRAIN_S = 5
_HOUSEKEEPING_S = 0.1
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
]


def serve(
    settings: Settings, predecessor: Predecessor | None, stop: threading.Event, on_listening: Callable[[], None]
) -> None:
    """Returns, flushed, on `stop` or after `idle_exit_s`. It sets the process's umask and its limit of open files."""
    address = parse_address("listen", settings.listen)
    preflight.check_settings(settings, predecessor)
    access, permissions = Access(settings, address), Permissions(settings, address)
    tls = Tls(settings, is_server=True) if settings.tls_cert_file or settings.tls_key_file else None
    if tls and address.path:
        raise InvalidArgumentError("TLS is for a HOST:PORT address; a Unix socket is private without it")
    os.umask(0o077)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if address.path:
        with sockets.explained(address):
            permissions.make_folder(Path(address.path).parent)
    with contextlib.ExitStack() as parts:
        if not predecessor or predecessor.address != address:
            parts.enter_context(sockets.claimed(address))
        preflight.check_places(settings, address, predecessor)
        if predecessor:
            parts.enter_context(succeeding(predecessor, settings))
        _Daemon(settings, address, access, permissions, tls, parts).run(stop, on_listening)


class _Daemon:
    def __init__(
        self,
        settings: Settings,
        address: Address,
        access: Access,
        permissions: Permissions,
        tls: Tls | None,
        parts: contextlib.ExitStack,
    ) -> None:
        self._access = access
        self._tls = tls
        self._idle_exit_s = settings.idle_exit_s
        self._sessions: set[Session] = set()
        self._free_connections = threading.Semaphore(MAX_CONNECTIONS)
        self._shares = Shares("connections", MAX_CONNECTIONS)
        self._hello = pb.HelloReply(instance=secrets.token_bytes(16), version=VERSION)
        # Clients' addresses are taken before the store is opened, which may evict.
        local, self._hello.local_socket = parts.enter_context(sockets.local_listener(address, self._hello.instance))
        self._listeners = [local]
        self._server = grpc.server(ThreadPoolExecutor(MAX_RPCS, "ucm-rpc"), None, None, _GRPC_OPTIONS, MAX_RPCS)
        self._address = self._bind(address)
        if address.path:
            with sockets.explained(address):
                permissions.apply([address.path, self._hello.local_socket])
        else:
            self._listeners.append(parts.enter_context(sockets.tcp_listener(address._replace(port=settings.bulk_port))))
            self._hello.bulk_port = self._listeners[-1].getsockname()[1]
        check_memory(settings)
        announce = parts.enter_context(announcing(self._address, settings.disk_path if settings.disk_size else ()))
        quotas = {name: each.quota_bytes for name, each in access.tenants.items() if each.quota_bytes is not None}
        self._service = Service(parts.enter_context(Store(settings, sharing=Sharing(quotas))))
        announce()
        self._rpc = StoreRpc(self._service, access, self._address, self._hello)
        self._health = health.HealthServicer()
        self._fields: dict[str, object] = {"address": str(self._address), "bulk_port": self._hello.bulk_port}
        self._fields |= {"version": VERSION, "pid": os.getpid()}
        if settings.metrics_listen:
            metrics_at = parse_address("metrics_listen", settings.metrics_listen)
            with sockets.explained(metrics_at):
                http, _ = prometheus_client.start_http_server(
                    metrics_at.port, metrics_at.host, self._service.metrics.registry
                )
            parts.callback(http.server_close)
            parts.callback(http.shutdown)
            self._fields["metrics_port"] = http.server_port

    def run(self, stop: threading.Event, on_listening: Callable[[], None]) -> None:
        self._server.add_generic_rpc_handlers([self._rpc.handler()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._health.set(STORE.full_name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            [STORE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=[listener], name="ucm-accept", daemon=True).start()
        self._server.start()
        try:
            on_listening()
            _log.info("listening", extra={"fields": self._fields})
            idle = IdleTimer(self._idle_exit_s)
            while not (stop.wait(_HOUSEKEEPING_S) or idle.has_run_out(bool(self._sessions)) or self._is_cut_off()):
                self._service.pins.sweep()
                self._service.runtime.tiers.keep_house()
                self._rpc.cancel_stalled()
                self._count_stalled_slots()
        finally:
            self._drain()

    def _count_stalled_slots(self) -> None:
        tiers = self._service.runtime.tiers
        slots = sum(session.stalled_slots for session in list(self._sessions))
        if slots != tiers.memory[HOST].stalled_slots:
            tiers.memory[HOST].stalled_slots = slots
            tiers.wake_savers()

    def _is_cut_off(self) -> bool:
        """A logout deletes XDG_RUNTIME_DIR. A daemon that comes and goes then ends, so that another can start."""
        if not (self._idle_exit_s and self._address.path) or os.path.exists(self._address.path):
            return False
        _log.warning("the socket was deleted")
        return True

    def _bind(self, address: Address) -> Address:
        try:
            if self._tls:
                port = self._server.add_secure_port(grpc_target(address), self._tls.credentials)
            else:
                port = self._server.add_insecure_port(grpc_target(address))
        except RuntimeError as error:
            raise DaemonError(f"cannot listen on {address}: {error}") from error
        return address if address.path else address._replace(port=port)

    def _accept(self, listener: socket.socket) -> None:
        while not self._service.is_draining:
            try:
                connected, _ = listener.accept()
            except OSError:
                time.sleep(_HOUSEKEEPING_S)  # out of descriptors, or shutting down
                continue
            # An abstract socket has no permissions, and another user's way in is the TCP port.
            is_stranger = (
                self._hello.local_socket.startswith("@")
                and listener is self._listeners[0]
                and not is_same_user(connected)
            )
            if not is_stranger and self._free_connections.acquire(blocking=False):
                threading.Thread(target=self._converse, args=[connected], name="ucm-session", daemon=True).start()
            else:
                connected.close()

    def _converse(self, connected: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            undo.callback(self._free_connections.release)
            undo.enter_context(connected)
            if self._tls and connected.family != socket.AF_UNIX:
                connected.settimeout(GREETING_TIMEOUT_S)
                connected = self._tls.context.wrap_socket(connected, server_side=True)
            session = Session(connected, self._service, self._access, self._hello.instance)
            undo.callback(session.wire.close)
            self._sessions.add(session)
            undo.callback(self._sessions.remove, session)
            with self._service.metrics.connections.track_inprogress():
                session.run(self._shares)

    def _drain(self) -> None:
        _log.info("draining")
        self._service.is_draining, deadline = True, time.monotonic() + _DRAIN_S
        self._health.enter_graceful_shutdown()
        while any(session.is_busy for session in list(self._sessions)) and time.monotonic() < deadline:
            time.sleep(0.01)
        for session in list(self._sessions):
            session.wire.interrupt()
        self._server.stop(max(0, deadline - time.monotonic())).wait()
