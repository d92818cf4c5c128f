"""A tier in one range of memory: the GPU pool or the host arena. It does the books, and touches no byte."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Mask, Packed, Rows, add_at, grown, round_up
from ucm.base.family import Family
from ucm.base.metrics import Counters, TierStats
from ucm.base.sizes import MIB, SECTOR_BYTES
from ucm.store.books.compaction import Pieces, cheapest_windows, emptiest_zone, shortest_slide
from ucm.store.books.evictor import Evictor
from ucm.store.books.extents import Extents
from ucm.store.books.index import DISK, GPU, HOST, BlockIndex

ALIGN_BYTES = 16  # blocks start where a kernel can use its widest words

# Blocks move under the store's lock. Where joining holes would move more than this, evicting some more is cheaper.
_LEAST_ZONE_BYTES = 32 * MIB
_ZONE_PER_WANTED_BYTE = 8

# From offsets, to offsets, of sizes, one move after another. A move that goes down may overlap itself.
MoveBytes: TypeAlias = Callable[[Int64s, Int64s, Int64s], None]


@dataclass(slots=True)
class Slots:
    """Places in a memory tier that a transfer holds."""

    tier: "MemoryTier"
    family: Family
    positions: Int64s  # of each block, in the caller's list
    rows: Rows
    offsets: Int64s
    charged_bytes: int = 0  # to the tenant's quota, while they are reserved

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | Mask) -> "Slots":
        return Slots(self.tier, self.family, self.positions[chosen], self.rows[chosen], self.offsets[chosen])

    def packed(self) -> Packed:
        return Packed(self.positions, self.offsets + self.tier.address)


class MemoryTier:
    """Writers reserve, then publish or cancel. Readers hold, then release. All under the store's lock.

    A block that nobody holds may move, so that holes left by small blocks make room for a large one.
    """

    def __init__(
        self,
        bit: int,
        address: int,
        size_bytes: int,
        index: BlockIndex,
        evictor: Evictor,
        counters: Counters,
        move_bytes: MoveBytes,
    ) -> None:
        self.bit = bit
        self.name = {GPU: "gpu", HOST: "host"}[bit]
        self.address = address
        self.evictor = evictor
        self.busy_slots = 0  # held or reserved: room that a transfer in flight will give back
        self.stalled_slots = 0  # those of them whose client has gone silent
        self.waiting_saves = 0
        self.keeps_quotas = False  # it is the tenants' only tier, so none may lose blocks for the sake of speed
        self._move_bytes = move_bytes
        self._tiers_below = {GPU: HOST | DISK, HOST: DISK}[bit]
        self._index = index
        self._counters = counters
        self.extents = Extents(size_bytes)
        self._offsets = np.zeros(1, np.int64)  # plus one, so that zero means nowhere
        self._readers = np.zeros(1, np.int32)
        self._dropped_while_read: list[tuple[Rows, Int64s, Int64s]] = []
        self._blocks = 0
        index.on_grow.append(self._grow)

    @property
    def size_bytes(self) -> int:
        return self.extents.limit_bytes

    @property
    def memory_bytes(self) -> int:
        return self._offsets.nbytes + self._readers.nbytes + self.evictor.memory_bytes

    def stats(self) -> TierStats:
        return TierStats(self._blocks, self.extents.used_bytes, self.size_bytes)

    def fragmented_bytes(self) -> int:
        """Free, but in pieces too small for the largest kind of block."""
        slot_bytes = min(self.size_bytes, int(_slot_bytes(self._index.family_bytes).max(initial=1)))
        return self.extents.leftover_bytes(slot_bytes)

    def reserve(self, family: Family, positions: Int64s, rows: Rows) -> Slots:
        """Room for as many leading blocks as eviction can make. The caller keeps the rows pinned."""
        wanted = min(len(rows), self.size_bytes // round_up(family.block_bytes, ALIGN_BYTES))
        offsets = self._take(family, wanted)
        while missing := wanted - len(offsets):
            if not self._make_room(family, missing):
                break
            offsets = np.append(offsets, self._take(family, missing))
        self.busy_slots += len(offsets)
        return Slots(self, family, positions[: len(offsets)], rows[: len(offsets)], offsets)

    def publish(self, slots: Slots, wanted: Mask) -> Slots:
        """Makes the wanted blocks visible, unless they are here already. Returns those, and frees the rest."""
        wanted = wanted & ~self._index.is_in(slots.rows, self.bit)
        self.cancel(slots[~wanted])
        slots = slots[wanted]
        self.busy_slots -= len(slots)
        self._blocks += len(slots)
        self._offsets[slots.rows] = slots.offsets + 1
        self._index.enter(slots.rows, self.bit)
        self.evictor.add(slots.rows)
        return slots

    def cancel(self, slots: Slots) -> None:
        self.busy_slots -= len(slots)
        self.extents.give_back(slots.offsets, round_up(slots.family.block_bytes, ALIGN_BYTES))

    def hold(self, family: Family, positions: Int64s, rows: Rows) -> Slots:
        """The blocks' bytes stay as they are until `release`, even if the blocks are deleted."""
        places = self._offsets[rows]
        assert np.count_nonzero(places) == len(rows), "a block that is not here has no bytes to hold"
        add_at(self._readers, rows, 1)
        self._index.pin(rows)
        self.busy_slots += len(rows)
        return Slots(self, family, positions, rows, places - 1)

    def release(self, slots: Slots) -> None:
        add_at(self._readers, slots.rows, -1)
        self.busy_slots -= len(slots)
        waiting, self._dropped_while_read = self._dropped_while_read, []
        for dropped in waiting:
            self._free_unless_read(*dropped)
        self._index.unpin(slots.rows)

    def lingering_rows(self) -> list[Rows]:
        return [rows for rows, _, _ in self._dropped_while_read]

    def still_has(self, slots: Slots) -> Mask:
        """False for held blocks that were deleted since, even if they were then saved again."""
        return np.equal(self._offsets[slots.rows], slots.offsets + 1)

    def drop(self, rows: Rows) -> None:
        """Removes those of the distinct blocks that are here."""
        rows = rows[self._index.is_in(rows, self.bit)]
        self.evictor.remove(rows)
        self._vacate(rows)

    def pinned_bytes(self) -> int:
        """Of the blocks that pins keep here, because no lower tier has them."""
        index = self._index
        rows = np.flatnonzero(
            (self._offsets != 0) & (index.pins > self._readers) & (index.tiers & self._tiers_below == 0)
        )
        return int(_slot_bytes(index.block_bytes(rows.astype(np.int32))).sum())

    def movable_rows(self) -> Rows:
        """Those that reach beyond the tier's size, and that nobody is reading."""
        rows = np.flatnonzero((self._offsets != 0) & (self._readers == 0)).astype(np.int32)
        return rows.compress(self._offsets[rows] - 1 + _slot_bytes(self._index.block_bytes(rows)) > self.size_bytes)

    def move(self, held: Slots, copies: Slots) -> bool:
        """Ends the copies' reservation. A block that someone else holds too stays, or it would look deleted to them."""
        moves = self.still_has(held) & (self._readers[held.rows] == 1)
        self._offsets[held.rows[moves]] = copies.offsets[moves] + 1
        self.cancel(replace(copies, offsets=np.where(moves, held.offsets, copies.offsets)))
        return bool(moves.any())

    def evict(self, wanted_bytes: int, tenant: str | None = None) -> bool:
        index, below = self._index, self._tiers_below
        readers, pins, tiers = self._readers.data, index.pins.data, index.tiers.data
        family_ids, slot_bytes = index.family_ids.data, _slot_bytes(index.family_bytes).tolist()
        if tenant is not None:
            families = zip(index.families, slot_bytes, strict=True)
            slot_bytes = [size if family.tenant == tenant else 0 for family, size in families]

        def bytes_freed_by(row: int) -> int:
            # A pin keeps a block in the store, not in this tier.
            stays = readers[row] or (pins[row] and not tiers[row] & below)
            return 0 if stays else int(slot_bytes[family_ids[row]])

        victims = self.evictor.evict(wanted_bytes, bytes_freed_by)
        self._counters.add(f"evicted_blocks_{self.name}", len(victims))
        self._vacate(victims)
        return len(victims) > 0

    def _take(self, family: Family, count: int) -> Int64s:
        return self.extents.take(round_up(family.block_bytes, ALIGN_BYTES), count, _align_bytes(family))

    def _make_room(self, family: Family, count: int) -> bool:
        """One step towards room for `count` blocks, of which none fits now. False if no step is left."""
        slot_bytes, free_bytes = round_up(family.block_bytes, ALIGN_BYTES), self.extents.free_bytes
        wanted_bytes = count * slot_bytes
        if wanted_bytes > free_bytes and self.evict(wanted_bytes - free_bytes):
            return True
        if slot_bytes > free_bytes:
            return False
        zone_bytes = max(_LEAST_ZONE_BYTES, _ZONE_PER_WANTED_BYTE * wanted_bytes)
        if self._join_holes(family, count, emptiest_zone(*self.extents.holes(), zone_bytes)):
            return True
        if not self.keeps_quotas and self.evict(wanted_bytes):
            return True
        if self._join_holes(family, count, range(self.size_bytes)):
            return True
        return self.keeps_quotas and (self.evict(wanted_bytes, family.tenant) or self.evict(wanted_bytes))

    def _join_holes(self, family: Family, count: int, zone: range) -> bool:
        """True if at least one block fits afterwards."""
        pieces = self._pieces_in(zone)
        return self._empty_windows(pieces, family, count) or self._slide(pieces, family, count)

    def _pieces_in(self, zone: range) -> Pieces:
        places = self._offsets
        rows = np.flatnonzero((places > max(0, zone.start)) & (places <= zone.stop)).astype(np.int32)
        rows = rows[self._readers[rows] == 0]
        hole_starts, hole_ends = self.extents.holes()
        starts = np.append(places[rows] - 1, hole_starts)
        ends = np.append(places[rows] - 1 + _slot_bytes(self._index.block_bytes(rows)), hole_ends)
        pieces = Pieces(starts, ends, np.append(rows, np.full(len(hole_starts), NO_ROW, np.int32)))
        pieces = pieces.only((ends > zone.start) & (starts < zone.stop) & (ends <= self.size_bytes))
        return pieces.only(np.argsort(pieces.starts))

    def _empty_windows(self, pieces: Pieces, family: Family, count: int) -> bool:
        """Moves smaller blocks into holes elsewhere. That copies no more than the room that it makes."""
        hole_starts, hole_ends = self.extents.holes()
        slot_bytes = round_up(family.block_bytes, ALIGN_BYTES)
        pieces = pieces.only(pieces.sizes <= (hole_ends - hole_starts).max())
        windows = cheapest_windows(pieces, slot_bytes, _align_bytes(family), count)
        if not windows:
            return False
        pieces = Pieces(*(np.concatenate(column) for column in zip(*windows, strict=True)))
        numbers = np.repeat(np.arange(len(windows)), [len(window.rows) for window in windows])
        is_hole = pieces.rows == NO_ROW
        holes, blocks, numbers = pieces.only(is_hole), pieces.only(~is_hole), numbers[~is_hole]
        self.extents.take_at(holes.starts, holes.ends)
        targets = self._places_for(blocks.rows)
        moves = ~np.isin(numbers, numbers[targets < 0])  # a window is emptied whole, or not at all
        self._move_bytes(blocks.starts[moves], targets[moves], blocks.sizes[moves])
        self._offsets[blocks.rows[moves]] = targets[moves] + 1
        freed = np.where(moves, blocks.starts, targets)
        self.extents.give_back(freed[freed >= 0], blocks.sizes[freed >= 0])
        self.extents.give_back(holes.starts, holes.sizes)
        return bool(moves.any())

    def _places_for(self, rows: Rows) -> Int64s:
        """Takes a hole for each block, the largest first. -1 where there is none."""
        index, places = self._index, np.full(len(rows), -1, np.int64)
        family_ids = index.family_ids[rows]
        for family_id in sorted(np.unique(family_ids).tolist(), key=lambda each: -index.family_bytes[each]):
            own = np.flatnonzero(family_ids == family_id)
            taken = self._take(index.families[family_id], len(own))
            places[own[: len(taken)]] = taken
        return places

    def _slide(self, pieces: Pieces, family: Family, count: int) -> bool:
        """Pushes together blocks that fit in no hole."""
        index = self._index
        family_ids = np.unique(index.family_ids[pieces.rows[pieces.rows != NO_ROW]]).tolist()
        keeps_sectors = family.has_sector_pages or any(index.families[each].has_sector_pages for each in family_ids)
        slide = shortest_slide(pieces, round_up(family.block_bytes, ALIGN_BYTES), count, keeps_sectors)
        if slide is None:
            return False
        pieces, distances = slide
        moves = (pieces.rows != NO_ROW) & (distances > 0)
        blocks, targets = pieces.only(moves), (pieces.starts - distances)[moves]
        self._move_bytes(blocks.starts, targets, blocks.sizes)
        self._offsets[blocks.rows] = targets + 1
        self.extents.give_back(blocks.starts, blocks.sizes)
        self.extents.take_at(targets, targets + blocks.sizes)
        return bool(moves.any())

    def _vacate(self, rows: Rows) -> None:
        self._free_unless_read(rows, self._offsets[rows] - 1, _slot_bytes(self._index.block_bytes(rows)))
        self._offsets[rows] = 0
        self._blocks -= len(rows)
        self._index.leave(rows, self.bit)

    def _free_unless_read(self, rows: Rows, offsets: Int64s, sizes: Int64s) -> None:
        read = self._readers[rows] > 0
        self.extents.give_back(offsets[~read], sizes[~read])
        if read.any():
            self._dropped_while_read.append((rows[read], offsets[read], sizes[read]))

    def _grow(self, row_count: int) -> None:
        self._offsets = grown(self._offsets, row_count)
        self._readers = grown(self._readers, row_count)


def _align_bytes(family: Family) -> int:
    return SECTOR_BYTES if family.has_sector_pages else ALIGN_BYTES


def _slot_bytes(block_bytes: Int64s) -> Int64s:
    return -(-block_bytes // ALIGN_BYTES) * ALIGN_BYTES
