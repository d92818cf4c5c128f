"""Keeps a daemon running for engines that were given sizes and no address. It ends by itself after the last of them."""

import json
import logging
import math
import os
import subprocess
import sys
import time
from dataclasses import asdict, replace

from ucm.base.errors import DaemonError, InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.version import VERSION
from ucm.daemon.client.channel import Caller, is_refusal
from ucm.daemon.client.contact import FAULTS
from ucm.daemon.protocol import finding
from ucm.daemon.protocol.address import Address, parse_address
from ucm.daemon.protocol.releases import is_older, release_of
from ucm.storage_backends.remote import without_secrets

_log = logging.getLogger(__name__)

_IDLE_EXIT_S = 2.0
_JOIN_WAIT_S = 30  # for another engine's daemon, which may be reading a large disk or flushing before it ends
_RETRY_S = 0.2
_REVIVE_S = 5
_DEFER_S = 60  # to a newer engine, or to whoever runs a daemon that cannot be seen from here
# The daemon outlives the engine, and so the files that these name. Its settings come whole, with no UCM_ variable.
_ENGINES_VARIABLES = ("PROMETHEUS_", "prometheus_", "TMPDIR", "VLLM_", "SGLANG_", "UCM_")


def address_for(settings: Settings) -> Address:
    """Where the daemon with these tiers is, or else where an engine would start it."""
    address = parse_address("listen", settings.listen)
    if not address.path:
        raise InvalidArgumentError(
            "an engine starts a daemon on a Unix socket only; run `ucm serve`, and give `address`"
        )
    if not settings.disk_size:
        return address
    if holder := finding.announced_address(settings.disk_path):
        return holder
    return address if settings.listen else finding.usual_address(settings.disk_path)


class Keeper:
    """Starts the daemon whenever it is missing, and replaces one that an older engine started."""

    def __init__(self, settings: Settings) -> None:
        self._address = address_for(settings)
        self._settings = settings
        self._patience_s = 0.0  # how long the last daemon may stay away before this engine starts one
        self._revive_at: float | None = None
        self._last_failure = ""

    def locate(self) -> Address:
        """A new daemon takes the last one's place, where engines that were given its address look for it."""
        self._address = finding.announced_address(self._settings.disk_path) or self._address
        return self._address

    def prepare(self) -> None:
        """Returns when a daemon answers or refuses, or after waiting in vain for another engine's."""
        deadline = time.monotonic() + _JOIN_WAIT_S
        while True:
            try:
                self.meet(Caller(self.locate(), self._settings))
                return
            except FAULTS as error:
                if is_refusal(error) or time.monotonic() > deadline:
                    return
            if not self._are_folders_taken():
                self._address = address_for(self._settings)
                self._start()
            time.sleep(_RETRY_S)

    def meet(self, caller: Caller) -> None:
        """Before each contact. Raises if no daemon answers."""
        release, process = release_of(caller.hello().version), finding.listening_process(caller.address)
        self._revive_at = None
        if process and not process.is_started_by_engine:
            self._patience_s = math.inf  # `ucm serve` must find its folders free when it comes back
        elif not process or is_older(VERSION, than=release):
            self._patience_s = _DEFER_S
        else:
            self._patience_s = 0
            if is_older(release) and self._would_lose_nothing(caller):
                _log.warning("replacing the daemon at %s, which is UCM %s, by UCM %s", caller.address, release, VERSION)
                self._try_to_start(str(process.pid), release)

    def revive(self) -> None:
        """After each failure to reach the daemon."""
        if self._revive_at is None:
            self._revive_at = time.monotonic() + self._patience_s
        if time.monotonic() < self._revive_at or self._are_folders_taken():
            return
        if not (self._address.path and self._try_to_start()):
            self._address = address_for(self._settings)  # the last one's place is closed to this engine
        self._revive_at = time.monotonic() + _REVIVE_S

    def _would_lose_nothing(self, caller: Caller) -> bool:
        """If a daemon with this engine's settings took the place of that one, which may be another engine's."""
        stats, own = caller.stats(), self._settings
        sizes = {"host": own.host_size, "disk": own.disk_size, "staging": math.inf}
        are_kept = all(tier.capacity_bytes <= sizes.get(name, -1) for name, tier in stats.tiers.items())
        return are_kept and {path for path in stats.io_paths if "://" in path} <= set(map(without_secrets, own.remote))

    def _are_folders_taken(self) -> bool:
        """By a daemon that does not answer: it is opening them, flushing or frozen."""
        return any(map(finding.is_marked, self._settings.disk_path))

    def _try_to_start(self, *predecessor: str) -> bool:
        try:
            self._start(*predecessor)
        except OSError as error:
            if str(error) != self._last_failure:
                _log.warning("%s", error)
            self._last_failure = str(error)
            return False
        self._last_failure = ""
        return True

    def _start(self, *predecessor: str) -> None:
        """Returns when the daemon listens, or has found another in its place. `detached` reads the arguments."""
        address, idle_exit_s = self._address, self._settings.idle_exit_s or _IDLE_EXIT_S
        own = replace(self._settings, listen=str(address), gpu_size=0, idle_exit_s=idle_exit_s)
        # The settings hold secrets, so they go through a pipe.
        done = subprocess.run(
            [sys.executable, "-P", "-m", finding.DETACHED_MODULE, *predecessor],
            input=json.dumps(asdict(own), default=str),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            env={name: value for name, value in os.environ.items() if not name.startswith(_ENGINES_VARIABLES)},
        )
        outcome = done.stdout.strip().rpartition("\n")[2]
        if outcome == "listening":
            _log.info("started a daemon at %s; its log is beside the socket", address)
        elif outcome != "taken":
            raise DaemonError(f"cannot start a daemon at {address}: {outcome or 'it ended with no word'}")
