"""All tenants' memories, within one bound."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from ucm.base.errors import FolderError, InvalidArgumentError
from ucm.base.owners import owner_in
from ucm.base.sizes import format_size
from ucm.speculation import erasure
from ucm.speculation.index_file import IndexFile
from ucm.speculation.memory import EMPTY_BYTES
from ucm.speculation.sources import Source
from ucm.speculation.tenant import Tenant

_log = logging.getLogger(__name__)

_DOCUMENT_SHARE = 0.75  # the rest is kept for responses
_DROPPED_SHARE = 1 / 8  # of a tenant's responses at a time, since all that stays is indexed anew
_REQUEST_WAIT_S = 0.05  # for another process's lock
_COMMAND_WAIT_S = 60.0


class Tenants:
    """`lock` guards all their memories. A request never fails here: it goes on with less memory."""

    def __init__(self, folder: Path | None, max_bytes: int, remembers: bool) -> None:
        self.lock = threading.RLock()
        self._folder = folder
        self._max_bytes = max_bytes
        self._remembers = remembers
        self._open: dict[bytes, Tenant] = {}  # the least recently used first
        self._last_problem = ""

    @property
    def size_bytes(self) -> int:
        return self._lasting_bytes() + sum(tenant.memory.response_bytes for tenant in self._open.values())

    def for_request(self, identity: bytes) -> Tenant:
        with self.lock, self._surviving(identity):
            (tenant := self._tenant(identity)).catch_up(_REQUEST_WAIT_S)
            self._make_room(tenant)
            return tenant
        return Tenant(None, self._max_bytes)  # it has nothing, and is not kept

    def add_response(self, identity: bytes, tenant: Tenant, forgettings: int, response: Source) -> None:
        """Unless something was forgotten since its request began, which it may quote."""
        if not self._remembers or response.size_bytes > self._max_bytes * (1 - _DOCUMENT_SHARE):
            return
        with self.lock, self._surviving(identity):
            if self._open.get(identity) is tenant:
                with tenant.up_to_date(_REQUEST_WAIT_S):
                    if tenant.forgettings == forgettings:
                        tenant.add_response(response)
                self._make_room(tenant)

    @contextlib.contextmanager
    def for_command(self, identity: bytes) -> Iterator[Tenant]:
        with self.lock:
            try:
                with (tenant := self._tenant(identity)).up_to_date(_COMMAND_WAIT_S):
                    yield tenant
                self._make_room(tenant)
            except OSError as error:
                raise FolderError(f"cannot use {self._folder} for drafts: {error.strerror}") from error

    def erase(self, owner: int) -> None:
        """Requests that are running keep what they have, and their answers are not remembered."""
        with self.lock:
            self._open = {identity: tenant for identity, tenant in self._open.items() if owner_in([identity]) != owner}
        try:
            if self._folder:
                erasure.erase_owner(self._folder, owner)
        except FolderError as error:
            _log.error("%s", error)

    def check_room(self, tenant: Tenant, documents: list[Source]) -> None:
        names = {document.name for document in documents}
        kept = [source for source in tenant.memory.sources() if source.name is not None and source.name not in names]
        others = [] if self._folder else [other.memory for other in self._open.values() if other is not tenant]
        held_bytes = sum(other.document_bytes + EMPTY_BYTES for other in others if other.document_bytes)
        self._check_documents_fit(held_bytes + sum(source.size_bytes for source in kept + documents))

    def _check_documents_fit(self, size_bytes: int) -> None:
        if (needed_bytes := int((size_bytes + EMPTY_BYTES) / _DOCUMENT_SHARE)) > self._max_bytes:
            raise InvalidArgumentError(
                f"the documents need a max_bytes of {format_size(needed_bytes)}, and it is "
                f"{format_size(self._max_bytes)}: raise it, or forget some"
            )

    def _tenant(self, identity: bytes) -> Tenant:
        if not (tenant := self._open.pop(identity, None)):
            tenant = Tenant(
                IndexFile(self._folder, identity, owner_in([identity])) if self._folder else None, self._max_bytes
            )
        self._open[identity] = tenant
        return tenant

    def _lasting_bytes(self) -> int:
        return sum(EMPTY_BYTES + tenant.memory.document_bytes for tenant in self._open.values())

    def _make_room(self, current: Tenant) -> None:
        if (excess_bytes := self._lasting_bytes() - self._max_bytes * _DOCUMENT_SHARE) > 0:
            for identity, tenant in list(self._open.items()):
                if excess_bytes > 0 and tenant is not current and (self._folder or not tenant.memory.document_bytes):
                    excess_bytes -= EMPTY_BYTES + self._open.pop(identity).memory.document_bytes
            self._check_documents_fit(current.memory.document_bytes)  # a process with a larger bound added them
        while (excess_bytes := self.size_bytes - self._max_bytes) > 0:
            largest = max(self._open.values(), key=lambda tenant: tenant.memory.response_bytes)
            if not largest.memory.response_bytes:
                return
            with largest.up_to_date(_REQUEST_WAIT_S):
                largest.drop_responses(int(max(excess_bytes, largest.memory.response_bytes * _DROPPED_SHARE)))

    @contextlib.contextmanager
    def _surviving(self, identity: bytes) -> Iterator[None]:
        try:
            yield
        except (OSError, FolderError, InvalidArgumentError) as error:
            if self.size_bytes > self._max_bytes:
                self._open.pop(identity, None)
            if str(error) != self._last_problem:
                self._last_problem = str(error)
                _log.warning("drafting goes on without its index in %s: %s", self._folder, error)
