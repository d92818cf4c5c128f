"""The disk tier as a whole: opening, flushing, erasing, verifying and closing."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from ucm import _native
from ucm.base.arrays import Keys, Mask
from ucm.base.cipher import Cipher, read_cipher
from ucm.base.errors import DiskError, InvalidArgumentError
from ucm.base.family import Family
from ucm.base.metrics import Counters, TierStats
from ucm.base.settings import Settings
from ucm.base.sizes import format_size
from ucm.storage_backends.nvme import folder
from ucm.storage_backends.nvme.drive import Drive
from ucm.store.books.evictor import Evictor
from ucm.store.books.expiry import Expiry
from ucm.store.books.index import DISK, BlockIndex
from ucm.store.books.memory_tier import MemoryTier
from ucm.store.disk.io import DiskIO
from ucm.store.disk.lives import Lives
from ucm.store.disk.reclaim import Reclaimer
from ucm.store.disk.tier import DiskTier
from ucm.store.disk.write_behind import WriteBehind
from ucm.transfer.executors.files import FilesExecutor

_Result = TypeVar("_Result")

# Syncing gigabytes takes long, so a flush is more patient than a save.
_FLUSH_TIMEOUTS_PER_SAVE_TIMEOUT = 12


class Disk:
    def __init__(
        self,
        settings: Settings,
        host: MemoryTier,
        index: BlockIndex,
        expiry: Expiry,
        lock: threading.Condition,
        counters: Counters,
        files: FilesExecutor,
    ) -> None:
        self._index = index
        self._lock = lock
        self._timeout_s = _FLUSH_TIMEOUTS_PER_SAVE_TIMEOUT * settings.save_timeout_s
        self._stop_timeout_s = settings.save_timeout_s
        self._paths = ", ".join(map(str, settings.disk_path))
        with contextlib.ExitStack() as undo:
            folders = folder.claim(settings.disk_path, _cipher_for(settings))
            drives = [Drive(held, settings.disk_size // len(folders)) for held in folders]
            for drive in drives:
                undo.callback(drive.close)
            self.tier = DiskTier(drives, index, Evictor(DISK, index, settings, settings.disk_size), counters)
            self.io = DiskIO(self.tier, Lives(self.tier, index, expiry, lock), lock, counters, files)
            self._reclaimer = reclaimer = Reclaimer(self.io, index, lock, counters, settings.save_timeout_s)
            with folder.explained(self._paths):
                self.tier.recover()
                self.io.lives.recover()
                for drive in drives:
                    reclaimer.encrypt(drive)
                    reclaimer.shrink(drive)
                self.io.update_headers()
            self.writer = WriteBehind(self.io, reclaimer, host, settings.host_size > 0, index, lock, counters)
            self.writer.set_budget(settings.disk_write_budget)
            undo.pop_all()

    def check_fits(self, family: Family) -> None:
        drive = self.tier.drives[0]
        if not drive.can_ever_hold(family):
            raise InvalidArgumentError(
                f"one block takes {format_size(family.block_bytes)}, which does not fit in the "
                f"{format_size(drive.budget_bytes)} that disk_size gives each folder"
            )

    def stats(self) -> TierStats:
        used_bytes = sum(ledger.live_bytes for ledger in self.tier.ledgers.values())
        return TierStats(self.tier.blocks, used_bytes, sum(drive.budget_bytes for drive in self.tier.drives))

    def dead_bytes(self) -> int:
        return sum(max(0, each.region.used_bytes - each.live_bytes) for each in self.tier.ledgers.values())

    def io_paths(self) -> dict[str, str]:
        key_id = self.tier.drives[0].folder.key_id
        encrypted = f"; encrypted with the key whose id is {key_id}" if key_id else ""
        return {str(drive.folder.path): folder.describe_io(drive.direct) + encrypted for drive in self.tier.drives}

    def flush(self, retry: bool = True) -> None:
        self._on_writer("flush", lambda: self._flush(retry))

    def erase(self, drop: Callable[[], None], is_wanted: Callable[[Family], bool], keys: Keys | None) -> None:
        """Calls `drop`, which deletes blocks of these families from the books: those with these keys, or else any.

        Then makes that permanent, and takes every copy of them out of the files. With no keys, the stale copies of
        the families' other blocks go too.
        """
        self._on_writer("erase blocks from", lambda: self._erase(drop, is_wanted, keys))

    def verify(self, on_progress: Callable[[int], None]) -> None:
        """Reads every block, drops the damaged ones, and writes all headers afresh."""
        self._on_writer("check", lambda: self._verify(on_progress))

    def resize(self, size_bytes: int) -> None:
        """Pinned blocks may keep the drives above the new size until they are released and more is written."""
        self._on_writer("resize", lambda: self._resize(size_bytes))

    def close(self) -> bool:
        """False if threads hang on a dead drive. They may still write, so the folders then stay locked."""
        if not (self.writer.thread.stop(self._stop_timeout_s) and self.writer.await_writes(self._stop_timeout_s)):
            return False
        for drive in self.tier.drives:
            drive.close()
        return True

    def _on_writer(self, doing: str, task: Callable[[], _Result]) -> _Result:
        started_at, future = time.monotonic(), self.writer.thread.submit(task)
        while not future.done():
            left_s = max(started_at, self.io.progress_at) + self._timeout_s - time.monotonic()
            if left_s <= 0:
                raise DiskError(f"cannot {doing} {self._paths}: no answer for {self._timeout_s:g} s")
            with contextlib.suppress(TimeoutError):
                future.exception(left_s)
        try:
            return future.result()
        except OSError as error:
            failure = DiskError(f"cannot {doing} {self._paths}: {error.strerror or error}")
            failure.errno = error.errno
            raise failure from error

    def _flush(self, retry: bool) -> None:
        failure = self.writer.settle(retry)
        try:
            self.io.update_headers()
            self.io.lives.record_changes()
        finally:
            self.io.sync()
        if failure:
            raise failure

    def _resize(self, size_bytes: int) -> None:
        self.writer.drain()
        for drive in self.tier.drives:
            drive.set_budget(size_bytes // len(self.tier.drives))
        for drive in self.tier.drives:
            self._reclaimer.shrink(drive)
        self.io.update_headers()

    def _erase(self, drop: Callable[[], None], is_wanted: Callable[[Family], bool], keys: Keys | None) -> None:
        with self._lock:
            owed = self.writer.refusals.owed_keys()
            was_stored = self._are_stored(owed)
            drop()
            # A flush no longer answers for these blocks, but still does for all others.
            self.writer.refusals.remove(owed[was_stored & ~self._are_stored(owed)] if keys is None else keys)
        if keys is None:
            self.writer.drain()
        else:
            self.writer.finish_writes()  # what is still queued of these blocks will not be written
        for ledger in list(self.tier.ledgers.values()):
            if not ledger.live_bytes:
                self.io.retire(ledger, keep_file=False)
        with self._lock:
            remains = self.tier.take_remains(is_wanted, keys)
        for ledger, segment, slots in remains:
            ledger.region.unwanted.append(segment.spans_of(slots))
        for ledger in self.tier.ledgers.values():
            if ledger.has_erasures or ledger.region.unwanted:
                ledger.drive.distrust_index(ledger.region)
                with self._lock:
                    ledger.has_erasures = False
                    self.tier.outdated.update(ledger.doubtful_erasures)
                ledger.doubtful_erasures = []
        for drive in self.tier.drives:
            drive.delete_spares()
            if not drive.regions:
                drive.index.discard()
                drive.lives.discard()
            drive.folder.sync()  # the new names are durable before any header changes
        self.io.update_headers()
        self.io.wipe()
        self.io.sync()

    def _are_stored(self, keys: Keys) -> Mask:
        are_stored: Mask = self._index.tiers[self._index.find(keys)] != 0
        return are_stored

    def _verify(self, on_progress: Callable[[int], None]) -> None:
        self.writer.drain()
        for ledger in list(self.tier.ledgers.values()):
            with self._lock:
                rows = ledger.live_rows()
                self._index.pin(rows)
                family_ids, size_bytes = self._index.family_ids[rows], ledger.live_bytes
                self.tier.mark_outdated(rows)
            try:
                for family_id in np.unique(family_ids):
                    self.io.read_blocks(rows[family_ids == family_id])
            finally:
                with self._lock:
                    self._index.unpin(rows)
            on_progress(size_bytes)
        self.io.update_headers()
        self.io.sync()


def check_encryption(settings: Settings) -> None:
    """Raises what opening would about the key. Another process may still hold the folders."""
    cipher = _cipher_for(settings)
    for path in filter(Path.is_dir, settings.disk_path):
        with folder.explained(path):
            folder.check_keys(path, cipher)


def _cipher_for(settings: Settings) -> Cipher | None:
    if not (cipher := read_cipher(settings.encryption_key_file)):
        return None
    if settings.gds == "on":
        raise InvalidArgumentError("gds is 'on', but GPUDirect Storage cannot read what encryption_key_file encrypts")
    if not _native.load_cipher():
        raise InvalidArgumentError("encryption_key_file needs OpenSSL's libcrypto.so.3 or libcrypto.so.1.1 for a disk")
    return cipher
