"""Keeps in touch with a daemon: notices when it goes, and finds it again."""

import logging
import threading
import time
from collections.abc import Callable

from ucm.base.errors import DaemonError
from ucm.base.settings import Settings
from ucm.daemon.client.contact import FAULTS, Contact
from ucm.daemon.protocol.address import Address
from ucm.daemon.protocol.tls import Tls
from ucm.daemon.protocol.v1 import store_pb2 as pb

_log = logging.getLogger(__name__)

_HEARTBEAT_S = 0.2
_REVIVE_S = 5


class Link:
    """`contact` is None while the daemon is away, so calls skip it at once."""

    def __init__(self, address: Address, settings: Settings, revive: Callable[[], object] | None) -> None:
        self.address = address
        self.why_away = ""
        self.on_return: Callable[[], None] = lambda: None
        self.on_beat: Callable[[Contact], None] = lambda _: None
        self._settings = settings
        self._revive = revive
        self._revive_at = 0.0
        needs_tls = settings.tls_ca_file or settings.tls_cert_file or settings.tls_key_file or not address.is_private
        self._tls = Tls(settings, is_server=False) if needs_tls and not address.path else None
        self._closed = threading.Event()
        try:
            self._last = Contact(address, settings, self._tls)
        except FAULTS as error:
            raise DaemonError(f"cannot connect to the daemon at {address}: {error}") from error
        self._heart = threading.Thread(target=self._beat, name="ucm-heartbeat", daemon=True)
        self._heart.start()

    @property
    def contact(self) -> Contact | None:
        return last if (last := self._last).is_alive else None

    def close(self) -> None:
        self._closed.set()
        self._last.end()

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_S):
            try:
                if self._last.is_alive:
                    self._last.ask_on_own(ping=pb.Empty())
                    self._last.forget_idle_regions()
                    self.on_beat(self._last)
                else:
                    self._last.end()
                    self._last = Contact(self.address, self._settings, self._tls)
                    self.why_away = ""
                    _log.info("the daemon at %s is back", self.address)
                    self.on_return()
            except FAULTS as error:
                self._last.end()
                if not self.why_away and not self._closed.is_set():
                    _log.warning("the daemon at %s is skipped until it answers again: %s", self.address, error)
                self.why_away = str(error)
                self._try_to_revive()
        self._last.end()

    def _try_to_revive(self) -> None:
        if self._revive and time.monotonic() > self._revive_at and not self._closed.is_set():
            try:
                self._revive()
            except OSError as error:
                _log.warning("%s", error)
            self._revive_at = time.monotonic() + _REVIVE_S
