"""Keeps in touch with a daemon: notices when it goes, and finds it again."""

import logging
import threading
from collections.abc import Callable

from ucm.base.errors import DaemonError
from ucm.base.settings import Settings
from ucm.base.version import VERSION
from ucm.daemon.client.channel import Caller, is_refusal
from ucm.daemon.client.contact import FAULTS, Contact
from ucm.daemon.client.launch import Keeper
from ucm.daemon.protocol.address import Address
from ucm.daemon.protocol.v1 import store_pb2 as pb

_log = logging.getLogger(__name__)

_HEARTBEAT_S = 0.2


class Link:
    """`contact` is None while the daemon is away, so calls skip it at once."""

    def __init__(self, address: Address, settings: Settings, may_be_absent: bool, keeper: Keeper | None) -> None:
        self.why_away = ""
        self.on_return: Callable[[], None] = lambda: None
        self.on_beat: Callable[[Contact], None] = lambda _: None
        self._caller = Caller(address, settings)
        self._keeper = keeper
        self._last: Contact | None = None
        self._is_refused = False
        self._closed = threading.Event()
        try:
            self._make_contact()
        except FAULTS as error:
            if not may_be_absent or is_refusal(error):
                raise DaemonError(f"cannot connect to the daemon at {address}: {error}") from error
            self._note_absence(error)
        self._heart = threading.Thread(target=self._beat, name="ucm-heartbeat", daemon=True)
        self._heart.start()

    @property
    def address(self) -> Address:
        return self._caller.address

    @property
    def contact(self) -> Contact | None:
        return last if (last := self._last) and last.is_alive else None

    def close(self) -> None:
        self._closed.set()
        self._end_contact()

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_S):
            try:
                if contact := self.contact:
                    contact.ask_on_own(ping=pb.Empty())
                    contact.forget_idle_regions()
                    self.on_beat(contact)
                else:
                    self._come_back()
            except FAULTS as error:
                self._end_contact()
                if self._closed.is_set():
                    break
                self._note_absence(error)
                if self._keeper and not self._is_refused:
                    self._keeper.revive()
        self._end_contact()

    def _come_back(self) -> None:
        self._end_contact()
        if self._keeper:
            self._caller = Caller(self._keeper.locate(), self._caller.settings)
            self._keeper.meet(self._caller)
        self._make_contact()
        self.why_away, self._is_refused = "", False
        _log.info("the daemon at %s is back", self.address)
        self.on_return()

    def _make_contact(self) -> None:
        known_release = self._last.release if self._last else VERSION
        self._last = contact = Contact(self._caller)
        if contact.release not in (VERSION, known_release):
            _log.warning("at %s, %s. Loads and saves work; upgrade the older one", self.address, contact.mismatch)

    def _end_contact(self) -> None:
        if self._last:
            self._last.end()

    def _note_absence(self, error: Exception) -> None:
        was_refused, self._is_refused = self._is_refused, is_refusal(error)
        if self._is_refused and not was_refused:
            _log.error("the daemon at %s refuses this client, and is skipped: %s", self.address, error)
        elif not self.why_away:
            _log.warning("the daemon at %s is skipped until it answers: %s", self.address, error)
        self.why_away = str(error)
