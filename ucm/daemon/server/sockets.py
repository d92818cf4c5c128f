"""The sockets that a daemon listens on."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator

from ucm.base.errors import DaemonError
from ucm.daemon.protocol.address import MAX_SOCKET_PATH_BYTES, Address, socket_name
from ucm.daemon.server.permissions import FAST_SUFFIX

_BACKLOG = 1024


class AddressInUseError(DaemonError):
    pass


@contextlib.contextmanager
def claimed(address: Address) -> Iterator[None]:
    """gRPC would take a Unix socket over from a running daemon, so a lock file keeps a second one out."""
    if not address.path:
        yield
        return
    with explained(address):
        _check_stale(address.path)
        lock = os.open(address.path + ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        with explained(address):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def local_listener(address: Address, instance: bytes) -> Iterator[tuple[socket.socket, str]]:
    """Beside a Unix socket where that fits, since containers share folders more often than networks."""
    name = address.path + FAST_SUFFIX
    if not address.path or len(os.fsencode(name)) > MAX_SOCKET_PATH_BYTES:
        name = f"@ucm-{instance.hex()}"
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as undo:
        with explained(name):
            if not name.startswith("@"):
                _check_stale(name)
                _remove(name)
                undo.callback(_remove, name)
            listener.bind(socket_name(name))
            listener.listen(_BACKLOG)
        yield listener, name


def tcp_listener(address: Address) -> socket.socket:
    with explained(address):
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        both = address.host == "::"
        return socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)


@contextlib.contextmanager
def explained(address: Address | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EAGAIN):
            raise AddressInUseError(f"cannot listen on {address}: it is in use, perhaps by another daemon") from error
        raise DaemonError(f"cannot listen on {address}: {error.strerror or error}") from error


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT)


def _check_stale(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "a file that is not a socket is there")
    if is_listening(path):
        raise OSError(errno.EADDRINUSE, "")


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
