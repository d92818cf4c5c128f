"""What became of blocks that are not stored, so that a miss can be given its cause."""

import numpy as np

from ucm.base.arrays import Bytes, Keys, Tags
from ucm.base.misses import Cause, Wording

_SLOT_BITS = 20  # a newer entry takes an older one's slot, whose miss then counts as never seen
_SLOT_MASK = np.uint64((1 << _SLOT_BITS) - 1)
_CAUSE_MASK = np.uint32(0xF)


class History:
    """Two tables of 32-bit fingerprints, whose pages the system maps as they are used. Under the store's lock."""

    def __init__(self) -> None:
        self._departures = np.zeros(1 << _SLOT_BITS, np.uint32)  # by key: 28 bits of it, and a cause
        self._sightings = np.zeros((1 << _SLOT_BITS, 2), np.uint32)  # by tokens' mark: bits of it, and of their key

    def note_departure(self, keys: Keys, cause: Cause) -> None:
        slots, prints = _split(keys[:, 0])
        self._departures[slots] = prints & ~_CAUSE_MASK | np.uint32(cause)

    def forget(self, keys: Keys) -> None:
        self._departures[_split(keys[:, 0])[0]] = 0

    def forget_sightings(self) -> None:
        """They do not say whose they are, so an erasure takes all."""
        self._sightings = np.zeros(self._sightings.shape, np.uint32)

    def causes(self, keys: Keys, wording: Wording | None) -> Bytes:
        """For each block, if it is not stored."""
        slots, prints = _split(keys[:, 0])
        entries = self._departures[slots]
        causes: Bytes = np.where((entries ^ prints) <= _CAUSE_MASK, entries & _CAUSE_MASK, 0).astype(np.uint8)
        if wording:
            slots, mark_prints = _split(wording.marks)
            seen = self._sightings[slots]
            causes[(causes == 0) & (seen[:, 0] == mark_prints) & (seen[:, 1] != prints)] = Cause.OTHER_MODEL
            if wording.is_noted:
                self._sightings[slots] = np.column_stack([mark_prints, prints])
        causes[causes == 0] = Cause.NEVER_SEEN
        return causes


def _split(words: Tags) -> tuple[Tags, np.ndarray]:
    return words & _SLOT_MASK, (words >> np.uint64(32)).astype(np.uint32)
