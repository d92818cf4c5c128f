"""The I/O that keeps the drives in step with the books. Only the writer's thread calls it."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from ucm.arrays import Int64s, Keys, Mask, Rows
from ucm.metrics import Counters
from ucm.storage_backends.family import Family
from ucm.storage_backends.nvme.drive import Drive
from ucm.storage_backends.nvme.format import block_tags
from ucm.storage_backends.nvme.read import HostReadBuffer
from ucm.storage_backends.nvme.write import pieces, write_piece
from ucm.store.disk_tier import DiskTier, Ledger, Placed
from ucm.transfer.device import CPU
from ucm.transfer.table import CopyTable, Runs
from ucm.workers import Workers

_log = logging.getLogger(__name__)

_THREADS_PER_DRIVE = 4
_MAX_THREADS = 16


@dataclass(frozen=True)
class SegmentWrite:
    placed: Placed
    pieces: list[Future[None]]


class DiskIO:
    """Takes the store's lock for the books, and never holds it across I/O."""

    def __init__(self, tier: DiskTier, lock: threading.Condition, counters: Counters) -> None:
        self.tier = tier
        self.progress_at = time.monotonic()
        self.workers = Workers("write", min(_MAX_THREADS, _THREADS_PER_DRIVE * len(tier.drives)))
        self._lock = lock
        self._counters = counters
        self._read_buffer = HostReadBuffer()

    def start_segment(self, drive: Drive, family: Family, keys: Keys, addresses: Int64s) -> SegmentWrite:
        """Starts to write as many of the blocks, from host memory, as the drive's active region holds."""
        region, segment = drive.append(family, len(keys))
        with self._lock:
            placed = self.tier.open_segment(drive, region, segment)
            placed.ledger.users += 1
        tags = block_tags(keys[: segment.count], region.generation)
        submit = self.workers.submit
        return SegmentWrite(
            placed,
            [submit(write_piece, region, segment, piece, addresses, tags) for piece in pieces(segment)],
        )

    def await_cells(self, write: SegmentWrite) -> None:
        """Raises the error of any piece, but only when no piece is reading its source any more."""
        wait(write.pieces)
        self.progress_at = time.monotonic()
        with self._lock:
            write.placed.ledger.users -= 1
        with self._guarding(write.placed.ledger):
            for piece in write.pieces:
                piece.result()
            if write.placed.ledger.region not in self.tier.ledgers:
                raise FileNotFoundError(errno.ENOENT, "the region was deleted during the write")
        self._counters.add("disk_bytes_written", write.placed.segment.end - write.placed.segment.offset)

    def commit_segment(self, placed: Placed) -> None:
        """Writes a filled segment's first header. Without one its blocks are not on disk, and are dropped."""
        try:
            self._write_header(placed)
        except OSError:
            with self._lock:
                self.tier.drop(placed.rows())
                self.tier.outdated.discard(placed)
            raise

    def update_headers(self) -> None:
        """Erases on disk what the books have dropped. What fails stays outdated, and the first error is raised."""
        with self._lock:
            outdated = list(self.tier.outdated)
        failure = None
        for placed in outdated:
            try:
                if placed.ledger.region in self.tier.ledgers:
                    self._write_header(placed)
            except FileNotFoundError:
                pass
            except OSError as error:
                failure = failure or error
                with self._lock:
                    self.tier.outdated.add(placed)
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
            for run in runs:
                family, good, step = (
                    run.segment.family,
                    np.ones(len(run.slots), np.bool_),
                    run.layers_per_read(),
                )
                for first in range(0, family.layers, step):
                    layers = range(first, min(first + step, family.layers))
                    pages, verified = run.read(layers, self._read_buffer)
                    good &= verified
                    if addresses is not None:
                        targets = (
                            addresses[run.positions[good]] + np.array(layers)[:, None] * family.page_bytes
                        )
                        runs_in_page = Runs.contiguous(family.page_bytes)
                        CPU.copy(CopyTable(targets.ravel(), pages[:, good].ravel(), runs_in_page, True))
                intact[run.positions] = good
                self.progress_at = time.monotonic()
                with self._lock:
                    self.tier.drop_damaged(run, rows[run.positions[~good]])
        finally:
            with self._lock:
                self.tier.release(runs)
        return intact

    def sync(self) -> None:
        for drive in self.tier.drives:
            drive.sync()

    def retire(self, ledger: Ledger, keep_file: bool) -> None:
        with self._lock:
            if ledger.region not in self.tier.ledgers:
                return
            self.tier.close_ledger(ledger)
        ledger.drive.retire(ledger.region, keep_file)

    def _write_header(self, placed: Placed) -> None:
        with self._lock:
            self.tier.outdated.discard(placed)
            header = self.tier.header_of(placed)
        with self._guarding(placed.ledger):
            placed.ledger.drive.write_header(placed.ledger.region, header)

    @contextlib.contextmanager
    def _guarding(self, ledger: Ledger) -> Iterator[None]:
        """After a failed write, nothing more is appended to that file. A deleted file takes its blocks along."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                _log.warning("%s was deleted, and its blocks are lost", ledger.region.path)
                self.retire(ledger, keep_file=False)
            elif ledger.drive.active is ledger.region:
                ledger.drive.seal()
            raise
