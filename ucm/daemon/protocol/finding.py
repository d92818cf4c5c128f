"""Finds the daemon that holds a folder, and the process behind a socket."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of
from ucm.daemon.protocol.address import Address, parse_address
from ucm.storage_backends.nvme.folder import ADDRESS_NAME

DETACHED_MODULE = "ucm.daemon.server.detached"

_MAX_ADDRESS_BYTES = 4096
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid


class Process(NamedTuple):
    pid: int
    is_started_by_engine: bool


def find_daemon(folders: Sequence[Path]) -> Address | None:
    """The daemon that holds one of these folders. It may not answer yet, or any more."""
    if announced := announced_address(folders):
        return announced
    if folders and is_claimed(usual := usual_address(folders)):  # 0.1.0 leaves no address in its folders
        return usual
    return None


def announced_address(folders: Sequence[Path]) -> Address | None:
    for path in (folder / ADDRESS_NAME for folder in folders):
        with contextlib.suppress(OSError, InvalidArgumentError), path.open("rb") as file:
            if _is_locked(file.fileno()) and (text := file.read(_MAX_ADDRESS_BYTES).strip()):
                return parse_address(str(path), os.fsdecode(text))
    return None


def usual_address(folders: Sequence[Path]) -> Address:
    """Where an engine starts the daemon for these folders, unless `listen` says otherwise."""
    name = digest_of(*sorted(map(os.fsencode, folders))).hex()[:12]
    return parse_address("listen", os.path.join(os.path.dirname(parse_address("listen", "").path), f"{name}.sock"))


def mark(folder_descriptor: int) -> None:
    """As wanted by a daemon, until the descriptor is closed. This kind of lock does not meet the store's own."""
    fcntl.fcntl(folder_descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))


def is_marked(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    finally:
        os.close(descriptor)
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def is_claimed(address: Address) -> bool:
    """Whether a daemon holds the lock of this Unix socket."""
    try:
        with open(address.path + ".lock", "rb") as file:
            return _is_locked(file.fileno())
    except OSError:
        return False


def listening_process(address: Address) -> Process | None:
    """None if nobody listens, or if the process cannot be seen from here, as in another container."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(address.path)
        pid, _, _ = struct.unpack("iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        return Process(pid, DETACHED_MODULE.encode() in arguments)
    return None


def _is_locked(descriptor: int) -> bool:
    """If not, the caller holds a shared lock until it closes the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
