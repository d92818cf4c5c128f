"""Takes over from a running daemon, so that no engine can start another in between."""

import contextlib
import logging
import os
import re
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ucm.base.errors import DaemonError
from ucm.base.settings import Settings
from ucm.base.sizes import KIB
from ucm.daemon.protocol.address import Address, parse_address
from ucm.daemon.protocol.finding import find_daemon, is_claimed, listening_process
from ucm.daemon.server import sockets
from ucm.storage_backends.memory import available_bytes

_log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_S = 180
_UNMAP_TIMEOUT_S = 5
_POLL_S = 0.005


class Predecessor(NamedTuple):
    address: Address
    pid: int


def find_predecessor(settings: Settings) -> Predecessor | None:
    """The daemon that has these folders, or else this address."""
    address = find_daemon(settings.disk_path) or parse_address("listen", settings.listen)
    if not address.path:
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET) as probe,
        ):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address.host, address.port))
            return None
        raise DaemonError(f"only a daemon on a Unix socket can be replaced; stop the one at {address}, and start anew")
    deadline = time.monotonic() + _FLUSH_TIMEOUT_S
    while is_claimed(address):
        if process := listening_process(address):
            return Predecessor(address, process.pid)
        if sockets.is_listening(address.path) or time.monotonic() > deadline:
            raise DaemonError(f"cannot see the process of the daemon at {address} from here; stop it where it runs")
        time.sleep(_POLL_S)  # it is starting or ending
    return None


def arena_bytes_of(predecessor: Predecessor) -> int:
    """The shared memory that it has touched."""
    with contextlib.suppress(OSError):
        if found := re.search(r"RssShmem:\s*(\d+) kB", Path(f"/proc/{predecessor.pid}/status").read_text()):
            return int(found[1]) * KIB
    return 0


@contextlib.contextmanager
def succeeding(predecessor: Predecessor, settings: Settings) -> Iterator[None]:
    """Ends it, and holds the claim on its address."""
    address, pid = predecessor
    _log.info("replacing", extra={"fields": {"address": str(address), "pid": pid}})
    if _listening_pid(address) == pid:
        try:
            os.kill(pid, signal.SIGTERM)
        except OSError as error:
            raise DaemonError(f"cannot stop the daemon at {address}, process {pid}: {error.strerror}") from error
    with contextlib.ExitStack() as claim:
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        while True:
            try:
                claim.enter_context(sockets.claimed(address))
                break
            except sockets.AddressInUseError:
                if _listening_pid(address) not in (pid, None):
                    raise  # another successor was first
                if time.monotonic() > deadline:
                    raise DaemonError(f"the daemon at {address} did not end within {_FLUSH_TIMEOUT_S} s") from None
                time.sleep(_POLL_S)
        # Its arena takes memory until each client has noticed that it is gone.
        deadline = time.monotonic() + _UNMAP_TIMEOUT_S
        while available_bytes() < settings.host_size and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        yield


def _listening_pid(address: Address) -> int | None:
    return process.pid if (process := listening_process(address)) else None
