"""The I/O that keeps the drives in step with the books. Only the writer's thread calls it."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ucm.base.arrays import Int64s, Keys, Mask, Rows
from ucm.base.family import Family
from ucm.base.metrics import Counters
from ucm.storage_backends.nvme.drive import Drive
from ucm.storage_backends.nvme.format import block_tags
from ucm.storage_backends.nvme.region import Region
from ucm.store.disk.lives import Lives
from ucm.store.disk.tier import DiskTier, Ledger, Placed
from ucm.transfer.executors.files import FilesExecutor
from ucm.transfer.executors.native import NativeJob
from ucm.transfer.job import OnEnd

_log = logging.getLogger(__name__)

_CHECKED_TOGETHER = 16  # runs; progress shows between them
_INDEX_LAG_S = 1.0  # a commit takes a millisecond, and recovery finds in the regions what the index lacks


@dataclass(frozen=True)
class SegmentWrite:
    placed: Placed
    job: NativeJob


class DiskIO:
    """Takes the store's lock for the books, and never holds it across I/O."""

    def __init__(
        self, tier: DiskTier, lives: Lives, lock: threading.Condition, counters: Counters, files: FilesExecutor
    ) -> None:
        self.tier = tier
        self.lives = lives
        self.progress_at = time.monotonic()
        self._files = files
        self._lock = lock
        self._counters = counters
        self._index_due_at = 0.0

    def start_segment(
        self, drive: Drive, family: Family, keys: Keys, addresses: Int64s, on_end: OnEnd | None = None
    ) -> SegmentWrite:
        """Starts to write as many of the blocks, from host memory, as the drive's active region holds."""
        region, segment = drive.append(family, len(keys))
        with self._lock:
            placed = self.tier.open_segment(drive, region, segment)
            placed.ledger.users += 1
        tags = block_tags(keys[: segment.count], region.generation)
        return SegmentWrite(placed, self._files.write(region, segment, addresses[: segment.count], tags, on_end))

    def await_cells(self, write: SegmentWrite) -> None:
        """Raises the error of any piece, but only when no piece is reading its source any more."""
        write.job.wait()
        self.progress_at = time.monotonic()
        with self._lock:
            write.placed.ledger.users -= 1
        ledger, segment, _ = write.placed
        try:
            with self._guarding(ledger):
                write.job.raise_error()
                if ledger.region not in self.tier.ledgers:
                    raise FileNotFoundError(errno.ENOENT, "the region was deleted during the write")
        except OSError:
            ledger.region.unwanted.append(np.array([[segment.offset, segment.end]]))  # some cells may be there
            raise
        self._counters.add("disk_bytes_written", segment.end - segment.offset)

    def commit_segment(self, placed: Placed) -> None:
        """Writes a filled segment's first header. Without one its blocks are not on disk, and are dropped."""
        try:
            self.lives.record_at(placed, placed.rows())
            self._write_header(placed, is_first=True)
        except OSError:
            with self._lock:
                self.tier.drop(placed.rows())
                self.tier.outdated.discard(placed)
            # Some of the header may be there, and list blocks whose cells a delete takes out.
            placed.ledger.region.unwanted.append(np.array([[placed.segment.offset, placed.segment.end]]))
            raise

    def commit_moved(self, placed: Placed, rows: Rows, source: Region) -> None:
        """Flushed blocks stay flushed: the books keep the old copies until the new ones are durable."""
        ledger, tier = placed.ledger, self.tier
        with self._lock:
            header = tier.header_of(placed, rows)
        has_moved = False
        try:
            self.lives.record_at(placed, rows)
            ledger.drive.lives.sync()
            with self._guarding(ledger):
                ledger.region.sync()  # recovery trusts the later of two headers, so its cells must be there
                ledger.drive.write_header(ledger.region, header, is_first=True)
                ledger.drive.sync()
            has_moved = True
        finally:
            with self._lock:
                wanted = tier.still_in(rows, source) & has_moved
                tier.fill(placed, rows, wanted)
                if not wanted.all() and ledger.region in tier.ledgers:  # the header may list more than the books do
                    ledger.has_erasures = True
                    tier.outdated.add(placed)

    def update_headers(self, index_may_lag: bool = False) -> None:
        """Erases on disk what the books have dropped. What fails stays outdated, and the first error is raised."""
        with self._lock:
            outdated = list(self.tier.outdated)
        failure = None
        for placed in outdated:
            try:
                if placed.ledger.region in self.tier.ledgers:
                    self._write_header(placed, is_first=False)
            except FileNotFoundError:
                pass
            except OSError as error:
                failure = failure or error
                with self._lock:
                    self.tier.outdated.add(placed)
        if not index_may_lag or time.monotonic() > self._index_due_at:
            self._index_due_at = time.monotonic() + _INDEX_LAG_S
            for drive in self.tier.drives:
                drive.commit_index()
        if failure:
            raise failure

    def read_blocks(self, rows: Rows, addresses: Int64s | None = None) -> Mask:
        """Verifies pinned blocks of one family, drops the damaged, and copies the rest to host memory if asked."""
        intact = np.zeros(len(rows), np.bool_)
        with self._lock:
            present = np.flatnonzero(self.tier.has(rows))
            runs = self.tier.hold(present, rows[present])
        try:
            for start in range(0, len(runs), _CHECKED_TOGETHER):
                self._files.check(runs[start : start + _CHECKED_TOGETHER], None, addresses)
                self.progress_at = time.monotonic()
            for run in runs:
                intact[run.positions] = run.intact
                with self._lock:
                    self.tier.drop_damaged(run, rows[run.positions[~run.intact]])
                    self.tier.trust(rows[run.positions[run.intact]])
        finally:
            with self._lock:
                self.tier.release(runs)
        return intact

    def wipe(self) -> None:
        for drive in self.tier.drives:
            for _ in drive.wipe():
                self.progress_at = time.monotonic()

    def sync(self) -> None:
        for drive in self.tier.drives:
            drive.sync()

    def retire(self, ledger: Ledger, keep_file: bool) -> None:
        with self._lock:
            if ledger.region not in self.tier.ledgers:
                return
            self.tier.close_ledger(ledger)
        ledger.drive.retire(ledger.region, keep_file)

    def _write_header(self, placed: Placed, is_first: bool) -> None:
        with self._lock:
            self.tier.outdated.discard(placed)
            header = self.tier.header_of(placed, placed.rows())
        with self._guarding(placed.ledger):
            placed.ledger.drive.write_header(placed.ledger.region, header, is_first)

    @contextlib.contextmanager
    def _guarding(self, ledger: Ledger) -> Iterator[None]:
        """After a failed write, nothing more is appended to that file. A deleted file takes its blocks along."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                _log.warning("%s was deleted, and its blocks are lost", ledger.region.path)
                with self._lock:
                    self._counters.add("damaged_blocks", len(ledger.live_rows()))
                    self.tier.drop(ledger.live_rows())
                self.retire(ledger, keep_file=False)
            elif ledger.drive.active is ledger.region:
                ledger.drive.seal()
            raise
