"""Estimates when blocks of each class are used again, and from that how many hits their room earns."""

import numpy as np
from numpy.typing import NDArray

from ucm.base.arrays import Int64s, Mask

AGE_BINS = 44
MAX_CLASSES = 4096
UNKNOWN = 0  # the class of blocks that no request has named; it gets the average

_EDGES = np.cumsum(np.ceil(2 * 1.4 ** np.arange(AGE_BINS)))  # where each bin ends, in requests
_WIDTHS = np.diff(_EDGES, prepend=0)
_BAND_BINS = 3
_PRIOR, _BAND_PRIOR = 3, 10  # votes for "like the average"
_MAX_HAZARD = 0.95

Table = NDArray[np.float64]  # [classes, age bins]


def age_bins(ages: np.ndarray) -> Int64s:
    return _EDGES[:-1].searchsorted(ages, side="right")


class Survival:
    """A block that has not come back yet counts as waiting, not as a failure."""

    def __init__(self) -> None:
        self._ended = np.zeros((2, MAX_CLASSES, AGE_BINS))  # votes that were forgotten, and reused

    def count(self, classes: np.ndarray, bins: Int64s, votes: np.ndarray, is_reused: Mask) -> None:
        cells = (is_reused * MAX_CLASSES + classes) * AGE_BINS + bins
        np.add.at(self._ended.reshape(-1), cells, votes.astype(np.float64))

    def fade(self, factor: float) -> None:
        self._ended[self._ended > 0] *= factor

    def mean_age(self) -> float:
        """At reuse."""
        reused = self._ended[1].sum(0)
        return float(reused @ _EDGES / max(reused.sum(), 1e-9))

    def densities(self, traits: Int64s, waiting: Table) -> Table:
        """The most hits for each request's time in the tier that keeping a block to any later age would give."""
        forgotten, reused = self._ended[:, : len(traits)]
        unfinished = forgotten + waiting
        at_risk = np.cumsum((reused + unfinished)[:, ::-1], 1)[:, ::-1] - unfinished / 2
        bins = min(AGE_BINS, int(at_risk.any(0).sum()) + 1)
        hazards = _hazards(traits, reused[:, :bins], at_risk[:, :bins])
        reaching = np.cumprod(1 - hazards, 1) / (1 - hazards)
        hits, stays = reaching * hazards, reaching * (1 - hazards / 2) * _WIDTHS[:bins]
        densities = np.zeros_like(waiting)
        for age in range(bins):
            densities[:, age] = (np.cumsum(hits[:, age:], 1) / np.cumsum(stays[:, age:], 1)).max(1)
        return densities


def _hazards(traits: Int64s, reused: Table, at_risk: Table) -> Table:
    """The chance of reuse in each bin: a shared profile, times a factor for each trait, and for each in each band."""
    average = reused.sum(0) / np.maximum(at_risk.sum(0), 1e-9)
    hazards, bands = np.tile(average, (len(traits), 1)), np.arange(len(average)) // _BAND_BINS
    for bands_of_bins, prior in ((0 * bands, _PRIOR), (0 * bands, _PRIOR), (bands, _BAND_PRIOR)):
        for values in traits.T:
            cells = (values[:, None] * AGE_BINS + bands_of_bins).ravel()
            observed, expected = (np.bincount(cells, each.ravel()) for each in (reused, hazards * at_risk))
            hazards *= ((observed + prior) / (expected + prior))[cells].reshape(hazards.shape)
    hazards[UNKNOWN] = average
    hazards[:, 1:-1] = (
        hazards[:, :-2] + 2 * hazards[:, 1:-1] + hazards[:, 2:]
    ) / 4  # or the best horizon is a lucky bin
    return np.asarray(np.minimum(hazards, _MAX_HAZARD))
