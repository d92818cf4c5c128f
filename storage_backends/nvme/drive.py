"""The space of one folder: its regions, its index and its budget. One thread at a time may use it."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Iterator

import numpy as np

from ucm.base.arrays import round_up
from ucm.base.family import Family
from ucm.base.sizes import KIB, MIB, SECTOR_BYTES
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.folder import IDENTITY_NAME, INDEX_NAME, Folder, allows_direct_io, describe_io
from ucm.storage_backends.nvme.format import (
    MAX_HEADER_BYTES,
    Header,
    Segment,
    blocks_within,
    decode_header,
    encode_header,
)
from ucm.storage_backends.nvme.index import SegmentIndex
from ucm.storage_backends.nvme.lives import LifeLog
from ucm.storage_backends.nvme.notes import NoteLog
from ucm.storage_backends.nvme.region import Region, Sealing, generation_of, regions_in
from ucm.storage_backends.nvme.scan import scan

_log = logging.getLogger(__name__)

MIN_BUDGET_BYTES = MIB

_REGIONS_WANTED = 32  # reclaim keeps about two regions empty
_MAX_REGION_BYTES = 256 * MIB
_FOLDER_BYTES = 16 * KIB  # the directory and the identity file
_FILE_BYTES = 512  # a directory entry, and a share of the filesystem's extent blocks
_EMPTY_INDEX_BYTES = 96 * KIB
_INDEX_EXPANSION = 3  # LMDB's pages may be half empty, and it keeps old copies of those it rewrites


class Drive:
    def __init__(self, folder: Folder, budget_bytes: int) -> None:
        self.folder = folder
        self.budget_bytes = budget_bytes
        self.direct = allows_direct_io(folder.path / IDENTITY_NAME)
        if not self.direct:
            _log.warning("%s uses %s", folder.path, describe_io(self.direct))
        self.index = SegmentIndex(folder.path / INDEX_NAME)
        self.lives = LifeLog(folder.path)
        self.notes = NoteLog(folder.path, budget_bytes, folder.cipher)
        self.active: Region | None = None
        self.regions: dict[Region, int] = {}  # those with segments, and the bytes of their headers
        self.scanned_segments = 0  # found at opening in a region, but not in the index
        self.lost_blocks = 0  # found at opening to be cut off, deleted, or damaged in their header
        self._taken_bytes = _FOLDER_BYTES  # by `regions`
        self._header_bytes = 0
        self._spares: list[Region] = []  # emptied files, kept because rewriting is faster than allocating
        self._unsynced: set[Region] = set()
        self._last_generation = 0
        self._header_buffer = Mapping(MAX_HEADER_BYTES)

    @property
    def region_bytes(self) -> int:
        return min(_MAX_REGION_BYTES, round_up(self.budget_bytes // _REGIONS_WANTED, SECTOR_BYTES))

    @property
    def free_bytes(self) -> int:
        """What new regions may take. Negative after a cut in the budget."""
        index_bytes = max(self.index.file_bytes, _EMPTY_INDEX_BYTES + _INDEX_EXPANSION * self._header_bytes)
        return self.budget_bytes - self._taken_bytes - index_bytes - self.lives.most_bytes - self.notes.most_bytes

    @property
    def generations(self) -> list[int]:
        return [region.generation for region in self.regions]

    def recover(self) -> Iterator[tuple[Region, list[Header]]]:
        """Yields every region that holds segments, oldest first. Nothing is ever appended to these."""
        regions = regions_in(self.folder.path, self.direct)
        if self.index.file_bytes > self.budget_bytes // 4:  # LMDB files never shrink
            self.index.discard()
        self.notes.recover()
        self._forget_missing(regions)
        within_budget = sum(region.size_bytes for region in regions) < self.budget_bytes
        for region in regions:
            self._last_generation = region.generation
            region.unlock(self.folder.cipher)
            records = self.index.records(region.index_prefix)
            found = list(scan(region, self.folder.store_id, records))
            for offset in (offset for offset in records if offset >= region.size_bytes):
                self._count_lost(records[offset], region.generation, offset)
                self.index.put(region.index_prefix, offset, b"")
            if not found:
                self._delete(region)
                continue
            region.used_bytes = found[-1][0].segment.end
            region.trim()
            self._admit(region)
            self._unsynced.add(region)  # a process that was killed may have left it so
            last_end = 0
            for header, was_indexed in found:
                if last_end < header.segment.offset:  # cells with no header, which may be anyone's
                    region.unwanted.append(np.array([[last_end, header.segment.offset]]))
                last_end = header.segment.end
                self._count_header(region, header.segment)
                self.lost_blocks += header.damaged_blocks
                if not was_indexed:
                    self.scanned_segments += 1
                    self._index_header(region, header)
            if within_budget:
                self.commit_index()
            yield region, [header for header, _ in found]

    def set_budget(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.notes.set_budget(budget_bytes)
        self.seal()
        self.delete_spares()
        if self.index.file_bytes > budget_bytes // 4:
            self.index.discard()

    def is_under_its_key(self, region: Region) -> bool:
        """False for a region that is in the clear, or under a former key, in a folder that has a key."""
        return region.key_id == self.folder.key_id

    def region_bytes_for(self, family: Family) -> int:
        return max(self.region_bytes, Segment(family, 0, 1).end)

    def can_ever_hold(self, family: Family) -> bool:
        fixed_bytes = _FOLDER_BYTES + _EMPTY_INDEX_BYTES + self.region_bytes
        return self.region_bytes_for(family) + fixed_bytes <= self.budget_bytes

    def room_for(self, family: Family) -> int:
        """How many blocks one more segment of the active region can hold."""
        return blocks_within(family, self.active.size_bytes - self.active.used_bytes) if self.active else 0

    def append(self, family: Family, count: int) -> tuple[Region, Segment]:
        """Takes space in the active region for up to `count` blocks."""
        assert self.active is not None
        segment = Segment(family, self.active.used_bytes, min(count, self.room_for(family)))
        self.active.used_bytes = segment.end
        self._count_header(self.active, segment)
        return self.active, segment

    def start_region(self, size_bytes: int, least_bytes: int) -> None:
        """Makes a new region the active one. A nearly full filesystem gets one of just `least_bytes`."""
        self.seal()
        region = self._next_region()
        if self._spares:
            with contextlib.suppress(FileNotFoundError):
                os.rename(self._spares.pop().path, region.path)
                region.is_reused = True
        self._shed_spares(size_bytes)
        try:
            region.allocate(size_bytes)
        except OSError as error:
            self._delete(region)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or size_bytes == least_bytes:
                raise
            self.start_region(least_bytes, least_bytes)
        else:
            self._admit(region)
            self.active = region

    def seal(self) -> None:
        """Ends appends to the active region."""
        if region := self.active:
            self.active = None
            self._taken_bytes -= region.size_bytes
            with contextlib.suppress(OSError):  # the file then just stays larger
                region.trim()
            self._taken_bytes += region.size_bytes

    def retire(self, region: Region, keep_file: bool) -> None:
        """Frees a region whose blocks are all gone. Nobody may be reading a file that is kept for reuse."""
        if region is self.active:
            self.active = None
        self._header_bytes -= self.regions.pop(region)
        self._taken_bytes -= region.size_bytes + _FILE_BYTES
        self._unsynced.discard(region)
        region.close()
        # Before the file goes, or an opening after a kill would take it for lost.
        limit_bytes = max(self._index_limit_bytes(), self.index.file_bytes, _EMPTY_INDEX_BYTES)
        self.index.forget_at_once(region.generation_prefix, limit_bytes)
        if keep_file and self.is_under_its_key(region) and self.free_bytes - self._spare_bytes() >= region.size_bytes:
            spare = self._next_region()
            spare.size_bytes = region.size_bytes
            with contextlib.suppress(OSError):
                os.rename(region.path, spare.path)
                self._spares.append(spare)
        region.path.unlink(missing_ok=True)

    def write_header(self, region: Region, header: Header, is_first: bool) -> None:
        """Makes the segment's blocks, whose cells must be written already, visible to a later recovery."""
        encoded = encode_header(header, self.folder.store_id, region.generation)
        sectors = self._header_buffer.array[: round_up(len(encoded), SECTOR_BYTES)]
        sectors[: len(encoded)], sectors[len(encoded) :] = np.frombuffer(encoded, np.uint8), 0
        if is_first and region.is_reused and len(sectors) > SECTOR_BYTES:
            # A kill can cut a buffered write short, and old bytes behind the stamp would look like damaged entries.
            region.write(sectors[SECTOR_BYTES:], header.segment.offset + SECTOR_BYTES)
            sectors = sectors[:SECTOR_BYTES]
        region.write(sectors, header.segment.offset)
        self._unsynced.add(region)
        self.index.put(region.index_prefix, header.segment.offset, encoded)

    def distrust_index(self, region: Region) -> None:
        """Voids the region's records for good, so that no older state of the index can undo an erasure."""
        self.index.forget(region.index_prefix)
        with contextlib.suppress(FileNotFoundError):
            region.next_revision()

    def commit_index(self) -> None:
        self._shed_spares(0)
        if (limit_bytes := self._index_limit_bytes()) >= max(self.index.file_bytes, _EMPTY_INDEX_BYTES):
            self.index.commit(limit_bytes)

    def record_lives(self, records: np.ndarray) -> None:
        self.lives.append(records)
        if self.lives.has_doubled:
            self.lives.compact(self.generations)
        self._shed_spares(0)

    def wipe(self) -> Iterator[Region]:
        """Takes out of each region what is unwanted there, and yields it. No header may list that any more."""
        for region in self.regions:
            if region.unwanted or region.is_reused:
                self._unsynced.add(region)
                with contextlib.suppress(FileNotFoundError):
                    region.wipe()
                yield region

    def sync(self) -> None:
        for region in list(self._unsynced):
            self._unsynced.remove(region)  # after a failed sync, a second one would report false success
            with contextlib.suppress(FileNotFoundError):  # deleted by hand: loads will find out
                region.sync()
        self.lives.sync()
        self.folder.sync()

    def delete_spares(self) -> None:
        while self._spares:
            self._spares[-1].path.unlink(missing_ok=True)
            self._spares.pop()

    def close(self) -> None:
        self.seal()
        with contextlib.suppress(OSError):  # the next opening deletes them
            self.delete_spares()
        self.commit_index()
        self.index.close()
        for region in self.regions:
            region.close()
        self.folder.release()

    def _forget_missing(self, regions: list[Region]) -> None:
        generations = {region.generation for region in regions}
        for prefix in self.index.prefixes() - {region.index_prefix for region in regions}:
            if (generation := generation_of(prefix)) not in generations:
                for offset, record in self.index.records(prefix).items():
                    self._count_lost(record, generation, offset)
            self.index.forget(prefix)

    def _count_lost(self, record: bytes, generation: int, offset: int) -> None:
        if header := decode_header(record, self.folder.store_id, generation, offset):
            self.lost_blocks += int(header.live.sum())

    def _next_region(self) -> Region:
        # By the clock, so that the regions of several drives sort into the order of their writing.
        self._last_generation = max(self._last_generation + 1, time.time_ns())
        sealing = Sealing.new(self.folder.cipher) if self.folder.cipher else None
        region = Region(self.folder.path, self._last_generation, direct=self.direct, sealing=sealing)
        region.unlock(self.folder.cipher)
        return region

    def _admit(self, region: Region) -> None:
        self.regions[region] = 0
        self._taken_bytes += region.size_bytes + _FILE_BYTES

    def _count_header(self, region: Region, segment: Segment) -> None:
        self.regions[region] += segment.header_bytes
        self._header_bytes += segment.header_bytes

    def _index_header(self, region: Region, header: Header) -> None:
        encoded = encode_header(header, self.folder.store_id, region.generation)
        self.index.put(region.index_prefix, header.segment.offset, encoded)

    def _index_limit_bytes(self) -> int:
        left_bytes = self.budget_bytes - self._taken_bytes - self._spare_bytes() - self.lives.most_bytes
        return min(left_bytes, 1 << 40) // SECTOR_BYTES * SECTOR_BYTES

    def _spare_bytes(self) -> int:
        return sum(spare.size_bytes + _FILE_BYTES for spare in self._spares)

    def _shed_spares(self, needed_bytes: int) -> None:
        while self._spares and self.free_bytes - self._spare_bytes() < needed_bytes:
            self._delete(self._spares.pop())

    def _delete(self, region: Region) -> None:
        with contextlib.suppress(OSError):
            region.path.unlink()
