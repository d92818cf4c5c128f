"""Which block lies where on the drives. It does the books, and no I/O."""

import array
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Keys, Mask, Rows, grown
from ucm.base.family import Family
from ucm.base.metrics import Counters
from ucm.base.misses import Cause
from ucm.base.sizes import SECTOR_BYTES
from ucm.storage_backends.nvme.drive import Drive
from ucm.storage_backends.nvme.format import ENTRY_BYTES, Header, Segment, block_tags, cell_bytes, stored_block_bytes
from ucm.storage_backends.nvme.read import MAX_GAP_BYTES, MAX_SPAN_BYTES, Run, parts_between
from ucm.storage_backends.nvme.region import Region
from ucm.store.books.evictor import Evictor
from ucm.store.books.index import DISK, BlockIndex
from ucm.store.disk.remains import Remains

# A block's place. With its family, that is enough to work out its segment, so segments need no objects.
_PLACE = np.dtype([("ledger", "i4"), ("member", "i4"), ("sector", "u4"), ("slot", "u2"), ("count", "u2")])
_REPLAYED_TOGETHER = 64  # segments; more would not fit in the cache


@dataclass(eq=False)
class Ledger:
    """The books of one region."""

    number: int
    drive: Drive
    region: Region
    version: int  # of its segments' format
    members: "array.array[int]" = field(default_factory=lambda: array.array("i"))  # rows, slot by slot
    live_bytes: int = 0
    has_erasures: bool = False  # since its last revision: an old index may still list those blocks
    # Segments that were recovered with erasures. After a power loss, only the index may have those.
    doubtful_erasures: list["Placed"] = field(default_factory=list)
    users: int = 0  # reads and writes in flight; the file is not reused under them

    def live_rows(self) -> Rows:
        rows = np.array(self.members, np.int32)
        return rows.compress(rows != NO_ROW)


class Placed(NamedTuple):
    """A segment in a region, whose slots are the ledger's members from `first_member` on."""

    ledger: Ledger
    segment: Segment
    first_member: int

    def rows(self) -> Rows:
        return np.array(self.ledger.members[self.first_member : self.first_member + self.segment.count], np.int32)


class DiskTier:
    """The headers on disk mirror these books: each change lists its segment in `outdated` for the writer.

    So no forgotten copy of a block is left to come back after a restart. All under the store's lock.
    """

    def __init__(self, drives: list[Drive], index: BlockIndex, evictor: Evictor, counters: Counters) -> None:
        self.drives = drives
        self.evictor = evictor
        self.ledgers: dict[Region, Ledger] = {}
        self.outdated: set[Placed] = set()
        self.blocks = 0
        self._index = index
        self._counters = counters
        self._by_number: dict[int, Ledger] = {}
        self._unconfirmed: set[int] = set()  # recovered ledgers, whose headers may list less than the index did
        self._numbers = itertools.count(1)
        self._places = np.zeros(1, _PLACE)
        self._is_doubted = np.zeros(1, np.bool_)
        self._remains = Remains(_PLACE, self._by_number.keys())
        index.on_grow.append(self._grow)

    @property
    def memory_bytes(self) -> int:
        members_bytes = sum(4 * len(ledger.members) for ledger in self.ledgers.values())
        columns_bytes = self._places.nbytes + self._is_doubted.nbytes
        return columns_bytes + members_bytes + self._remains.memory_bytes + self.evictor.memory_bytes

    def recover(self) -> None:
        self._index.reserve(sum(drive.index.listed_bytes() for drive in self.drives) // ENTRY_BYTES)
        for drive in self.drives:
            for region, headers in drive.recover():
                for _, alike in itertools.groupby(headers, lambda header: header.segment.family):
                    while some := list(itertools.islice(alike, _REPLAYED_TOGETHER)):
                        self._replay([(self.open_segment(drive, region, each.segment), each) for each in some])
            self._counters.add("damaged_blocks", drive.lost_blocks)
        self._unconfirmed = set(self._by_number)
        for region in sorted(self.ledgers, key=lambda region: region.generation):
            self.evictor.touch(self.ledgers[region].live_rows())  # older writes count as older uses

    def open_segment(self, drive: Drive, region: Region, segment: Segment) -> Placed:
        if region not in self.ledgers:
            ledger = Ledger(next(self._numbers), drive, region, segment.version)
            self.ledgers[region] = self._by_number[ledger.number] = ledger
        members = self.ledgers[region].members
        members.frombytes(bytes(members.itemsize * segment.count))
        return Placed(self.ledgers[region], segment, len(members) - segment.count)

    def fill(self, placed: Placed, rows: Rows, wanted: Mask) -> None:
        """Enters the wanted slots of a written segment. A block that is on disk already moves here."""
        family, places = placed.segment.family, _places_of([placed])
        self._enter(placed.ledger, family, rows[wanted], places[wanted])
        if not wanted.all():
            self._remains.add(family, places[~wanted], self._index.keys[rows[~wanted]])

    def header_of(self, placed: Placed, rows: Rows) -> Header:
        keys, parents, owners = self._index.keys, self._index.parents[rows], self._index.owners[rows]
        return Header(placed.segment, keys[rows], keys[parents], owners, rows != NO_ROW)

    def hold(self, positions: Int64s, rows: Rows) -> list[Run]:
        """Plans the reads of blocks of one family. Their bytes stay as they are until `release`."""
        runs = []
        for placed, chosen in self._by_segment(rows):
            size, region = cell_bytes(placed.segment.family), placed.ledger.region
            slots = self._places["slot"][rows[chosen]].astype(np.int64)
            tags = block_tags(self._index.keys[rows[chosen]], region.generation)
            far_apart = (np.diff(slots) - 1) * size > MAX_GAP_BYTES
            too_long = np.diff((slots - slots[0]) // max(1, MAX_SPAN_BYTES // size)) > 0
            for part in parts_between(far_apart | too_long):
                runs.append(Run.of(region, placed.segment, slots[part], tags[part], positions[chosen[part]]))
                placed.ledger.users += 1
        return runs

    def release(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if ledger := self.ledgers.get(run.region):
                ledger.users -= 1

    def has(self, rows: Rows) -> Mask:
        return self._index.is_in(rows, DISK)

    def still_in(self, rows: Rows, region: Region) -> Mask:
        ledger = self.ledgers.get(region)
        here: Mask = self._places["ledger"][rows] == (ledger.number if ledger else -1)
        return here

    def segments_of(self, rows: Rows) -> Iterator[tuple[Placed, Rows]]:
        return ((placed, rows[chosen]) for placed, chosen in self._by_segment(rows))

    def are_at(self, rows: Rows, generations: np.ndarray, sectors: np.ndarray) -> Mask:
        """Whether each block lies in the segment that these name."""
        generation_by_number = np.zeros(max(self._by_number, default=0) + 1, np.uint64)
        for number, ledger in self._by_number.items():
            generation_by_number[number] = ledger.region.generation
        places = self._places[rows]
        there: Mask = (generation_by_number[places["ledger"]] == generations) & (places["sector"] == sectors)
        return there

    def are_doubted(self, rows: Rows) -> Mask:
        """True for blocks from before the opening that nobody has read. A header can outlive its cells."""
        return self._is_doubted[rows]

    def trust(self, rows: Rows) -> None:
        """All layers of these blocks were read, and were intact."""
        self._is_doubted[rows] = False

    def drop_damaged(self, run: Run, rows: Rows) -> None:
        """Drops blocks that failed a read, unless they have been written elsewhere since."""
        same_segment = self._places["sector"][rows] == run.segment.offset // SECTOR_BYTES
        rows = np.unique(rows[self.still_in(rows, run.region) & same_segment])
        self._counters.add("damaged_blocks", len(rows))
        keys = self._index.keys[rows]
        self.drop(rows)
        self._index.history.note_departure(keys, Cause.DAMAGED)

    def drop(self, rows: Rows) -> None:
        """Removes those of the distinct blocks that are here."""
        rows = rows[self.has(rows)]
        self.evictor.remove(rows)
        self._vacate(rows)
        self._index.leave(rows, DISK)

    def evict(self, wanted_bytes: int) -> bool:
        pins, family_ids = self._index.pins.data, self._index.family_ids.data
        sizes = [stored_block_bytes(family) for family in self._index.families]
        victims = self.evictor.evict(wanted_bytes, lambda row: 0 if pins[row] else sizes[family_ids[row]])
        self._counters.add("evicted_blocks_disk", len(victims))
        self._vacate(victims)
        self._index.leave(victims, DISK)
        return len(victims) > 0

    def mark_outdated(self, rows: Rows) -> None:
        self.outdated.update(placed for placed, _ in self._by_segment(rows))

    def confirm(self, rows: Rows) -> None:
        """A save skips blocks that are here. So that they outlive the index, their regions' headers are rewritten."""
        if self._unconfirmed:
            for number in self._unconfirmed.intersection(self._places["ledger"][rows].tolist()):
                self._unconfirmed.remove(number)
                self.mark_outdated(self._by_number[number].live_rows())

    def take_remains(
        self, is_wanted: Callable[[Family], bool], keys: Keys | None
    ) -> list[tuple[Ledger, Segment, Int64s]]:
        """The slots that blocks of these families have left, or only those that may hold one of these keys."""
        found = []
        for family, places in self._remains.take(is_wanted, keys):
            for chosen in _groups_by_segment(places):
                placed = self._placed_at(places[chosen[0]], family)
                found.append((placed.ledger, placed.segment, np.unique(places["slot"][chosen]).astype(np.int64)))
        return found

    def close_ledger(self, ledger: Ledger) -> None:
        """Forgets a region, with any blocks that are still in it."""
        self.drop(ledger.live_rows())
        del self.ledgers[ledger.region], self._by_number[ledger.number]
        self._unconfirmed.discard(ledger.number)
        self.outdated = {placed for placed in self.outdated if placed.ledger is not ledger}

    def _enter(self, ledger: Ledger, family: Family, rows: Rows, places: np.ndarray) -> None:
        moved = self.has(rows)
        self._vacate(rows[moved])
        self._places[rows] = places
        np.frombuffer(ledger.members, np.int32)[places["member"]] = rows
        ledger.live_bytes += len(rows) * stored_block_bytes(family)
        self.blocks += len(rows)
        new = rows[~moved]
        self._index.enter(new, DISK)
        self.evictor.add(new)

    def _replay(self, found: list[tuple[Placed, Header]]) -> None:
        """Segments of one family in a row. Together they cost hardly more calls than one does."""
        index, (ledger, first_segment, _) = self._index, found[0][0]
        live, keys, parent_keys, owners = (
            np.concatenate([getattr(header, name) for _, header in found])
            for name in ("live", "keys", "parents", "owners")
        )
        places = _places_of([placed for placed, _ in found])
        if not live.all():
            ledger.has_erasures = True
            ledger.doubtful_erasures += [placed for placed, header in found if not header.live.all()]
            self._remains.add(first_segment.family, places[~live], None)
            keys, parent_keys, owners, places = keys[live], parent_keys[live], owners[live], places[live]
        rows = index.pin_keys(keys)
        if len(found) > 1 and (index.pins[rows] > 1).any():
            # A crash left two copies. One segment at a time, the later one wins.
            for each in found:
                self._replay([each])
            index.unpin(rows)
            return
        parents = np.roll(rows, 1)  # as a rule, so most need no search
        others = np.flatnonzero(_differ(parent_keys, np.roll(keys, 1, axis=0)))
        named = others[parent_keys[others].any(axis=1)]
        parents[others] = NO_ROW
        parents[named] = index.pin_keys(parent_keys[named])
        index.describe(rows, parents, first_segment.family, may_circle=True)
        index.owners[rows] = owners
        self._enter(ledger, first_segment.family, rows, places)
        self._is_doubted[rows] = True
        self.outdated.update(placed for placed, header in found if header.damaged_blocks)
        index.unpin(np.concatenate([rows, parents[named]]))

    def _vacate(self, rows: Rows) -> None:
        for placed, chosen in self._by_segment(rows):
            np.frombuffer(placed.ledger.members, np.int32)[self._places["member"][rows[chosen]]] = NO_ROW
            placed.ledger.live_bytes -= len(chosen) * stored_block_bytes(placed.segment.family)
            placed.ledger.has_erasures = True
            self.outdated.add(placed)
            self._remains.add(placed.segment.family, self._places[rows[chosen]], self._index.keys[rows[chosen]])
        self._places["ledger"][rows] = 0
        self._is_doubted[rows] = False
        self.blocks -= len(rows)

    def _by_segment(self, rows: Rows) -> list[tuple[Placed, Int64s]]:
        """Each segment that the blocks lie in, and their indices in `rows`, in the order of their slots."""
        if not len(rows):
            return []
        places = self._places[rows]
        groups = []
        for chosen in _groups_by_segment(places):
            family = self._index.families[self._index.family_ids[rows[chosen[0]]]]
            groups.append((self._placed_at(places[chosen[0]], family), chosen))
        return groups

    def _placed_at(self, place: np.void, family: Family) -> Placed:
        number, member, sector, slot, count = place.item()
        ledger = self._by_number[number]
        return Placed(ledger, Segment(family, sector * SECTOR_BYTES, count, ledger.version), member - slot)

    def _grow(self, row_count: int) -> None:
        self._places = grown(self._places, row_count)
        self._is_doubted = grown(self._is_doubted, row_count)


def _groups_by_segment(places: np.ndarray) -> list[Int64s]:
    """The indices of each segment's places, in the order of their slots."""
    order = np.lexsort((places["member"], places["ledger"]))
    breaks = (np.diff(places["ledger"][order]) != 0) | (np.diff(places["sector"][order]) != 0)
    return [order[part] for part in parts_between(breaks)]


def _places_of(segments: list[Placed]) -> np.ndarray:
    """Of every slot."""
    firsts = [(ledger.number, member, each.offset // SECTOR_BYTES, 0, each.count) for ledger, each, member in segments]
    counts = [placed.segment.count for placed in segments]
    places = np.repeat(np.array(firsts, _PLACE).view(f"V{_PLACE.itemsize}"), counts).view(_PLACE)
    places["slot"] = slots = np.arange(len(places)) - np.repeat(np.cumsum(counts) - counts, counts)
    places["member"] += slots
    return places


def _differ(keys: Keys, others: Keys) -> Mask:
    differ: Mask = (keys != others).view(np.uint32)[:, 0] != 0  # a key's four answers as one word
    return differ
