"""Who holds a TCP socket of this host, as the kernel tells it."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

_TCP_LISTEN = 10
_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")

# From sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_QUESTION = struct.Struct("=BB2xI")  # inet_diag_req_v2: family, protocol, states
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # inet_diag_sockid: ports, addresses, cookie
_ANSWER = struct.Struct("=xB62xII")  # inet_diag_msg: state, user, inode


class Endpoint(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int


class _Socket(NamedTuple):
    state: int
    user_id: int
    inode: int


def endpoint(host: str | bytes, port: int) -> Endpoint:
    address = ip_address(host)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return Endpoint(address, port)


def peer_user(connected: socket.socket) -> int | None:
    return user_at(endpoint(*connected.getpeername()[:2]), endpoint(*connected.getsockname()[:2]))


def user_at(theirs: Endpoint, ours: Endpoint) -> int | None:
    """None if no process of this host holds a socket at `theirs` that is connected to `ours`."""
    if theirs.host.version != ours.host.version:
        return None
    found = _ask_kernel(theirs, ours) or next(_search_tables(theirs, ours), None)
    # With no such connection the kernel gives a listener on that port. A closed socket has no inode, and user 0.
    if found is None or found.state == _TCP_LISTEN or not found.inode:
        return None
    return found.user_id


def listening_inodes(port: int) -> set[int]:
    return {each.inode for _, _, each in _sockets_at(port) if each.state == _TCP_LISTEN}


def _ask_kernel(theirs: Endpoint, ours: Endpoint) -> _Socket | None:
    """It finds one socket without listing them all."""
    family = socket.AF_INET if theirs.host.version == 4 else socket.AF_INET6
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ALL_STATES)
    question += _SOCKET_ID.pack(theirs.port, ours.port, theirs.host.packed, ours.host.packed, _NO_COOKIE)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + question)
            reply = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    return _Socket(*_ANSWER.unpack_from(reply, _HEADER.size))


def _search_tables(theirs: Endpoint, ours: Endpoint) -> Iterator[_Socket]:
    """Slower, but a sandbox may forbid netlink, and a kernel may lack sock_diag."""
    return (each for local, remote, each in _sockets_at(theirs.port) if (local, remote) == (theirs, ours))


def _sockets_at(port: int) -> Iterator[tuple[Endpoint, Endpoint, _Socket]]:
    """Each with its own end and the other."""
    ending = f":{port:04X}"
    for path in _TABLES:
        with contextlib.suppress(FileNotFoundError), open(path) as table:
            for line in table:
                _, local, remote, state, _, _, _, user_id, _, inode, *_ = line.split()
                if local.endswith(ending):
                    yield _parse(local), _parse(remote), _Socket(int(state, 16), int(user_id), int(inode))


def _parse(text: str) -> Endpoint:
    """The tables print an address as 32-bit numbers in the machine's byte order."""
    host, port = text.split(":")
    words = [struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8)]
    return endpoint(b"".join(words), int(port, 16))
