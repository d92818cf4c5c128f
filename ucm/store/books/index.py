"""Every block that the store knows, as one row of a few numpy columns."""

import secrets
from collections.abc import Callable, Iterator

import numpy as np

from ucm import _native
from ucm.base.arrays import NO_ROW, Bytes, Int64s, Keys, Mask, Rows, add_at, grown
from ucm.base.family import Family
from ucm.base.misses import Cause
from ucm.base.owners import NO_OWNER, UNKNOWN_OWNER
from ucm.store.books.broken_chains import BrokenChains
from ucm.store.books.history import History

# The bits of the `tiers` column.
GPU, HOST, DISK = 1, 2, 4
REMOTE = 8  # only lookups use it: the index knows nothing of remotes
TIER_NAMES = {GPU: "gpu", HOST: "host", DISK: "disk", REMOTE: "remote"}

_COLUMNS = ("keys", "parents", "tiers", "pins", "write_states", "family_ids", "owners", "children", "_free_rows")


class BlockIndex:
    """A row lives while its block is in a tier, is pinned, or is the parent of a stored block.

    So a tail still knows its lost head, and joins it again when that is saved anew. The store's lock guards
    everything here. Columns are replaced when they grow: do not keep one across `pin_keys`.
    """

    def __init__(self) -> None:
        self.keys: Keys = np.zeros((1, 4), np.uint64)
        self.parents: Rows = np.zeros(1, np.int32)
        self.tiers = np.zeros(1, np.uint8)
        self.pins = np.zeros(1, np.int32)
        self.write_states = np.zeros(1, np.uint8)  # the disk writer's; zero in a new row
        self.family_ids = np.zeros(1, np.int32)
        self.owners = np.zeros(1, np.uint64)  # NO_OWNER in a new row
        self.families: list[Family] = []
        self.family_bytes: Int64s = np.zeros(0, np.int64)
        self.on_change: Callable[[Rows, bool], None] | None = None  # blocks were stored, or are gone
        self.on_move: Callable[[Rows], None] | None = None  # their fastest tier changes
        self.on_grow: list[Callable[[int], None]] = []  # tiers keep columns of their own
        self._family_blocks: Int64s = np.zeros(0, np.int64)
        self._family_ids: dict[Family, int] = {}
        self.history = History()
        self.children = np.zeros(1, np.int32)
        self._free_rows: Rows = np.zeros(1, np.int32)  # a stack
        self._free_count = 0
        self._slots: Rows = np.zeros(2, np.int32)
        self._seed = secrets.randbits(64)

    @property
    def memory_bytes(self) -> int:
        return sum(column.nbytes for column in vars(self).values() if isinstance(column, np.ndarray))

    def find(self, keys: Keys) -> Rows:
        """NO_ROW for a key that is not known."""
        rows = np.empty(len(keys), np.int32)
        _native.find_keys((self._slots, self.keys, self._seed), keys, rows)
        return rows

    def stored_prefix(self, family: Family, keys: Keys, reachable: int) -> tuple[Rows, Bytes]:
        """The rows of the leading blocks that a reachable tier has, and the fastest such tier of each."""
        rows, fastest = self.find(keys), np.empty(len(keys), np.uint8)
        family_id = self._family_ids.get(family, -1)
        count = _native.stored_prefix(self.tiers, self.family_ids, rows, family_id, reachable, fastest)
        return rows[:count], fastest[:count]

    def reserve(self, count: int) -> None:
        """Room for this many more rows, so that the columns are not copied again and again."""
        if self._free_count < count:
            self._grow(len(self.keys) + count)

    def pin_keys(self, keys: Keys) -> Rows:
        """Pins the keys' rows, and makes those that do not exist."""
        if self._free_count < len(keys):
            self._grow(len(self.keys) + max(len(keys), len(self.keys) // 4, 256))
        rows = np.empty(len(keys), np.int32)
        spare = self._free_rows[self._free_count - len(keys) : self._free_count][::-1].copy()
        self._free_count -= _native.intern_keys((self._slots, self.keys, self._seed), keys, spare, rows)
        self.pin(rows)
        return rows

    def pin(self, rows: Rows) -> None:
        add_at(self.pins, rows, 1)

    def unpin(self, rows: Rows) -> None:
        add_at(self.pins, rows, -1)
        self._free_unused(rows)

    def describe(self, rows: Rows, parents: Rows, family: Family, may_circle: bool = False) -> None:
        """Says what distinct blocks are, just before they enter their first tier. One chain cannot circle by itself."""
        new = self.tiers[rows] == 0
        if not new.any():
            return
        rows, parents = rows[new], parents[new]
        # In every circle, some block's parent has the higher row.
        rejoined = rows[(self.children[rows] > 0) | (may_circle and parents >= rows)]
        self.family_ids[rows] = self._id_of(family)
        self.parents[rows] = parents
        add_at(self.children, parents, 1)
        self._break_cycles(rejoined)

    def own(self, rows: Rows, owner: int) -> None:
        """For blocks that are about to be stored, and stored ones whose owner was not known."""
        self.owners[rows[(self.tiers[rows] == 0) | (self.owners[rows] == UNKNOWN_OWNER)]] = owner

    def enter(self, rows: Rows, tier: int) -> None:
        self._count(rows[self.tiers[rows] == 0], stored=True)
        self._tell_of_move(rows, tier)
        self.tiers[rows] |= tier

    def leave(self, rows: Rows, tier: int) -> None:
        self._tell_of_move(rows, tier)
        self.tiers[rows] &= 0xFF ^ tier
        gone = rows[self.tiers[rows] == 0]
        self._count(gone, stored=False)
        self.history.note_departure(self.keys[gone], Cause.EVICTED)  # whoever knows better says so afterwards
        parents = self.parents[gone]
        self.parents[gone] = NO_ROW
        add_at(self.children, parents, -1)
        self._free_unused(np.concatenate([gone, parents]))

    def is_in(self, rows: Rows, tiers: int) -> Mask:
        return (self.tiers[rows] & tiers).astype(np.bool_)

    def block_bytes(self, rows: Rows) -> Int64s:
        return self.family_bytes[self.family_ids[rows]]

    def are_of(self, rows: Rows, family: Family) -> Mask:
        """False for stored blocks of another family. Their keys differ, unless a caller made them up."""
        same: Mask = (self.family_ids[rows] == self._family_ids.get(family, -1)) | (self.tiers[rows] == 0)
        return same

    def counts(self) -> Iterator[tuple[Family, int]]:
        """The number of stored blocks of each family that was ever stored."""
        return zip(self.families, self._family_blocks.tolist(), strict=True)

    def stored_rows(self, is_wanted: Callable[[Family], bool] | None = None) -> Rows:
        rows = np.flatnonzero(self.tiers).astype(np.int32)
        if is_wanted is None:
            return rows
        return rows.compress(np.array([is_wanted(each) for each in self.families], np.bool_)[self.family_ids[rows]])

    def broken_chains(self) -> BrokenChains | None:
        """None as a rule: every stored block's parent is stored."""
        is_missing = self.tiers == 0
        is_missing[NO_ROW] = False
        if not self.children[is_missing].any():
            return None
        return BrokenChains(self.parents.copy(), is_missing, self.family_ids.copy(), self.family_bytes)

    def _id_of(self, family: Family) -> int:
        if family not in self._family_ids:
            self._family_ids[family] = len(self.families)
            self.families.append(family)
            self.family_bytes = np.append(self.family_bytes, family.block_bytes)
            self._family_blocks = np.append(self._family_blocks, 0)
        return self._family_ids[family]

    def _count(self, rows: Rows, stored: bool) -> None:
        if len(rows):
            self._family_blocks += np.bincount(self.family_ids[rows], minlength=len(self.families)) * (2 * stored - 1)
            if self.on_change:
                self.on_change(rows, stored)

    def _tell_of_move(self, rows: Rows, tier: int) -> None:
        if self.on_move:
            self.on_move(rows[~self.is_in(rows, tier - 1)])

    def _break_cycles(self, rejoined: Rows) -> None:
        """Callers can name parents in a circle, and a circle has no leaf, so it would never be evicted."""
        parents = self.parents.data
        walk_of = {NO_ROW: NO_ROW}
        for start in rejoined.tolist():
            child, row = NO_ROW, start
            while row not in walk_of:
                walk_of[row] = start
                child, row = row, parents[row]
            if child != NO_ROW and walk_of[row] == start:
                # Cut at a block that is not in a tier yet: no policy has seen its parent.
                while self.tiers[row]:
                    row = parents[row]
                self.children[parents[row]] -= 1
                parents[row] = NO_ROW

    def _free_unused(self, rows: Rows) -> None:
        if 0 not in self.tiers[rows].tobytes():
            return
        unused = (self.tiers[rows] == 0) & (self.pins[rows] == 0) & (self.children[rows] == 0)
        if len(rows := rows[unused & (rows != NO_ROW)]):
            rows = np.unique(rows)
            _native.remove_keys((self._slots, self.keys, self._seed), rows)
            self.write_states[rows] = 0
            self.owners[rows] = NO_OWNER
            self._push_free(rows)

    def _push_free(self, rows: Rows) -> None:
        self._free_rows[self._free_count : self._free_count + len(rows)] = rows[::-1]
        self._free_count += len(rows)

    def _grow(self, row_count: int) -> None:
        old_count = len(self.keys)
        for name in _COLUMNS:
            setattr(self, name, grown(getattr(self, name), row_count))
        self._push_free(np.arange(old_count, row_count, dtype=np.int32))
        if len(self._slots) < 2 * row_count:
            rows = np.sort(self._slots[self._slots != NO_ROW])
            self._slots = np.zeros(1 << (2 * row_count - 1).bit_length(), np.int32)
            _native.intern_keys((self._slots, self.keys, self._seed), self.keys[rows], rows, np.empty_like(rows))
        for grow in self.on_grow:
            grow(row_count)
