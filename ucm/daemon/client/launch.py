"""Starts a daemon for engines that were given sizes and no address. It ends by itself after the last of them."""

import json
import logging
import os
import subprocess
import sys
import time
from dataclasses import asdict, replace

from grpc import StatusCode

from ucm.base.errors import DaemonError, InvalidArgumentError
from ucm.base.keys import digest_of
from ucm.base.settings import Settings
from ucm.base.sizes import format_size
from ucm.daemon.client.connect import connect_with
from ucm.daemon.protocol.address import Address, parse_address
from ucm.daemon.protocol.messages import RefusalError
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_IDLE_EXIT_S = 2.0
_JOIN_TIMEOUT_S = 600  # another engine's daemon may be reading a large disk, or flushing before it ends
_RETRY_S = 0.2


def address_for(settings: Settings) -> Address:
    """Engines that name the same folders meet at the same socket."""
    address = parse_address("listen", settings.listen)
    if not address.path:
        raise InvalidArgumentError(
            "an engine starts a daemon on a Unix socket only; run `ucm serve`, and give `address`"
        )
    if settings.listen or not settings.disk_size:
        return address
    name = digest_of(*sorted(map(os.fsencode, settings.disk_path))).hex()[:12]
    return parse_address("listen", os.path.join(os.path.dirname(address.path), f"{name}.sock"))


def join_or_start(settings: Settings) -> Store:
    """The store of the daemon for these tiers. If that dies, it is started again."""
    address = str(address_for(settings))
    own = replace(settings, listen=address, gpu_size=0, idle_exit_s=settings.idle_exit_s or _IDLE_EXIT_S)
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while True:
        try:
            store = connect_with(settings, address, revive=lambda: _start(own))
        except DaemonError as error:
            if time.monotonic() > deadline or _is_refusal(error.__cause__):
                raise
            if not _start(own):
                time.sleep(_RETRY_S)
        else:
            _warn_of_other_sizes(store, settings, address)
            return store


def _is_refusal(cause: BaseException | None) -> bool:
    return isinstance(cause, RefusalError) and cause.code in (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)


def _start(settings: Settings) -> bool:
    """Returns when the daemon listens, or False if another one has its address."""
    # The settings hold secrets, so they go through a pipe.
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ucm.daemon.server.detached"],
        input=json.dumps(asdict(settings), default=str),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    outcome = done.stdout.strip().rpartition("\n")[2]
    if outcome == "listening":
        _log.info("started a daemon at %s; its log is beside the socket", settings.listen)
    elif outcome != "taken":
        raise DaemonError(f"cannot start a daemon at {settings.listen}: {outcome or 'it ended with no word'}")
    return outcome == "listening"


def _warn_of_other_sizes(store: Store, settings: Settings, address: str) -> None:
    tiers = store.stats().tiers
    for name, wanted_bytes in (("host", settings.host_size), ("disk", settings.disk_size)):
        size_bytes = tiers[name].capacity_bytes if name in tiers else 0
        if "quota" not in tiers and abs(size_bytes - wanted_bytes) > wanted_bytes / 8:
            _log.warning("the daemon at %s runs already, with %s_size %s", address, name, format_size(size_bytes))
