"""A few bytes that a client keeps with each stored block, and can list later. Keys alone cannot be read back."""

import logging
import threading

import numpy as np

from ucm.base.errors import DiskError
from ucm.base.sizes import KIB
from ucm.storage_backends.nvme.drive import Drive
from ucm.storage_backends.nvme.folder import Folder
from ucm.storage_backends.nvme.notes import NoteBatch, NoteLog, by_family
from ucm.store.books.index import BlockIndex

_log = logging.getLogger(__name__)

_LEAST_GROWTH_BYTES = 256 * KIB
_KEYS_PER_TURN = 1 << 14  # at the store's lock


class Notes:
    """A note lasts as long as its block, and a block's last one counts.

    A full log takes no more until blocks have left. If it dropped its oldest, chains would lose their heads.
    """

    def __init__(self, index: BlockIndex, lock: threading.Condition, drives: list[Drive], memory_bytes: int) -> None:
        self._index = index
        self._index_lock = lock
        self._folder: Folder | None = None
        self._log = NoteLog(None, memory_bytes)
        if drives:
            home = max(drives, key=lambda drive: drive.notes.size_bytes)
            self._folder, self._log = home.folder, home.notes
        self._strays = [drive for drive in drives if drive.notes is not self._log]  # they may have been other stores
        self._namespaces: set[bytes] | None = None  # of the log's records, once it has been read
        self._compact_bytes = self._offered_bytes = 0

    def add(self, batch: NoteBatch) -> int:
        """Returns how many notes were kept."""
        log = self._log
        with log.lock:
            batch = self._of_stored_blocks(batch)
            self._offered_bytes += batch.size_bytes
            try:
                if self._offered_bytes > min(log.limit_bytes // 4, max(self._compact_bytes, _LEAST_GROWTH_BYTES)):
                    self._compact()
                if not len(batch.keys) or not log.has_room_for(batch):
                    return 0
                if self._namespaces is not None:
                    self._namespaces.add(batch.namespace)
                log.append(batch)
            except OSError as error:
                _log.warning("notes on blocks were not written: %s", error)
                return 0
        return len(batch.keys)

    def of(self, namespace: bytes) -> NoteBatch:
        with self._log.lock:
            try:
                batches = [batch for batch in self._log.read() if batch.namespace == namespace]
            except OSError as error:
                _log.warning("notes on blocks were not read: %s", error)
                batches = []
        return self._of_stored_blocks(NoteBatch.joined(namespace, batches))

    def erase(self, namespace: bytes | None) -> None:
        """After a delete in this family, or with None in any. The notes of blocks that are gone leave the files."""
        try:
            for drive in self._strays:
                if drive.notes.size_bytes:
                    drive.notes.replace([])
                    drive.folder.sync()
            with self._log.lock:
                may_have_some = namespace is None or self._namespaces is None or namespace in self._namespaces
                if self._log.size_bytes and may_have_some:
                    self._compact_or_discard()
                    if self._folder:
                        self._folder.sync()
        except OSError as error:
            raise DiskError(f"cannot erase the notes on blocks: {error}") from error

    def _compact_or_discard(self) -> None:
        """An erasure must work on a full drive too."""
        try:
            self._compact()
        except OSError:
            self._log.replace([])

    def _compact(self) -> None:
        self._offered_bytes = 0
        batches = [self._of_stored_blocks(batch) for batch in by_family(self._log.read())]
        self._log.replace(batches := [batch for batch in batches if len(batch.keys)])
        self._namespaces, self._compact_bytes = {batch.namespace for batch in batches}, self._log.size_bytes

    def _of_stored_blocks(self, batch: NoteBatch) -> NoteBatch:
        rows = np.zeros(len(batch.keys), np.int32)
        for start in range(0, len(rows), _KEYS_PER_TURN):
            with self._index_lock:
                found = self._index.find(batch.keys[start : start + _KEYS_PER_TURN].copy())
                rows[start : start + len(found)] = found * (self._index.tiers[found] != 0)
        is_last = np.zeros(len(rows), np.bool_)
        is_last[len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1]] = True
        return batch.where(is_last & (rows != 0))
