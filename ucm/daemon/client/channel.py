"""A client's gRPC calls, and which of their failures mean that the daemon is only absent."""

import contextlib
import errno
import os
import re
import socket
import stat
from typing import Any

import grpc
from grpc import StatusCode

from ucm.base.settings import Settings
from ucm.daemon.protocol.address import Address, grpc_target
from ucm.daemon.protocol.messages import RefusalError
from ucm.daemon.protocol.tls import Tls
from ucm.daemon.protocol.v1 import store_pb2 as pb

_WRONG_SETTINGS = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED, StatusCode.UNIMPLEMENTED)
_TLS_FAILURE = re.compile(r"SSL routines|certificate|hostname verification", re.IGNORECASE)


class Caller:
    """Each call has a channel of its own, since gRPC would back off from a daemon that was down."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.settings = settings
        needs_tls = settings.tls_ca_file or settings.tls_cert_file or settings.tls_key_file or not address.is_private
        self.tls = Tls(settings, is_server=False) if needs_tls and not address.path else None

    def hello(self) -> pb.HelloReply:
        reply: pb.HelloReply = self._call("Hello", pb.HelloReply, self.settings.network_timeout_s)
        return reply

    def stats(self) -> pb.StatsReply:
        reply: pb.StatsReply = self._call("Stats", pb.StatsReply, self.settings.load_timeout_s)
        return reply

    def _call(self, method: str, reply_type: Any, timeout_s: float) -> Any:
        if self.address.path:
            _probe(self.address.path)
        metadata = [("authorization", f"Bearer {self.settings.token}")] if self.settings.token else []
        with self._channel() as channel:
            call = channel.unary_unary(f"/ucm.v1.Store/{method}", None, reply_type.FromString)
            try:
                return call(b"", timeout_s, metadata)
            except grpc.RpcError as error:
                raise RefusalError(error.code(), error.details() or error.code().name) from None

    def _channel(self) -> Any:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        if self.tls:
            return grpc.secure_channel(grpc_target(self.address), self.tls.credentials, options)
        return grpc.insecure_channel(grpc_target(self.address), options)


def is_refusal(error: Exception) -> bool:
    """Whether a setting on one side is wrong, so that waiting will not help."""
    if isinstance(error, RefusalError):
        return error.code in _WRONG_SETTINGS or bool(_TLS_FAILURE.search(str(error)))
    is_no_socket = isinstance(error, OSError) and error.errno in (errno.ENOTSOCK, errno.ENOTDIR)
    return is_no_socket or isinstance(error, PermissionError)


def _probe(path: str) -> None:
    """gRPC gives one code for a daemon that is absent, a wrong path and a lack of rights."""
    try:
        if not stat.S_ISSOCK(os.stat(path).st_mode):
            raise OSError(errno.ENOTSOCK, "a file that is not a socket is there")
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(BlockingIOError):
            probe.setblocking(False)
            probe.connect(path)
    except PermissionError:
        raise PermissionError(
            "this user may not open its socket; see the daemon's socket_group and socket_mode, and the socket's folder"
        ) from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise ConnectionRefusedError("nothing listens there") from None
