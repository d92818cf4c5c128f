"""The slots that blocks have left, but whose bytes are still in the files. A delete finds its stale copies here."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from ucm.base.arrays import Keys, Mask
from ucm.base.family import Family
from ucm.eviction.policy import marks_of

_UNKNOWN = 0  # the mark of a slot that was erased before the opening
_LEAST_ROOM = 64


class Remains:
    """Under the store's lock. Entries of regions that are gone stay until the table needs their room."""

    def __init__(self, place_type: np.dtype, ledger_numbers: Collection[int]) -> None:
        self._ledger_numbers = ledger_numbers  # a live view
        self._table = np.zeros(0, [("mark", "u8"), ("family", "i4"), ("place", place_type)])
        self._count = 0
        self._families: dict[Family, int] = {}

    @property
    def memory_bytes(self) -> int:
        return self._table.nbytes

    def add(self, family: Family, places: np.ndarray, keys: Keys | None) -> None:
        if self._count + len(places) > len(self._table):
            kept = self._table[: self._count]
            kept = kept[self._still_exist(kept)]
            self._table = np.zeros((len(kept) + len(places)) * 3 // 2 + _LEAST_ROOM, self._table.dtype)
            self._table[: len(kept)], self._count = kept, len(kept)
        new = self._table[self._count : self._count + len(places)]
        new["mark"] = _UNKNOWN if keys is None else marks_of(keys)
        new["family"] = self._families.setdefault(family, len(self._families))
        new["place"] = places
        self._count += len(places)

    def take(self, is_wanted: Callable[[Family], bool], keys: Keys | None) -> Iterator[tuple[Family, np.ndarray]]:
        """Removes and yields the places of the wanted families, or only those that may hold one of these keys."""
        table, families = self._table[: self._count], list(self._families)
        is_taken = np.array([is_wanted(family) for family in families], np.bool_)[table["family"]]
        if keys is not None:
            named, marks = np.sort(np.append(marks_of(keys), np.uint64(_UNKNOWN))), table["mark"][is_taken]
            is_taken[is_taken] = named[np.searchsorted(named, marks, "right") - 1] == marks
        taken = table[is_taken]
        # The last entries fill the gaps, so that a small delete copies little.
        self._count -= len(taken)
        table[np.flatnonzero(is_taken[: self._count])] = table[self._count :][~is_taken[self._count :]]
        taken = taken[self._still_exist(taken)]
        for number in np.unique(taken["family"]):
            yield families[number], taken["place"][taken["family"] == number]

    def _still_exist(self, entries: np.ndarray) -> Mask:
        return np.isin(entries["place"]["ledger"], list(self._ledger_numbers))
