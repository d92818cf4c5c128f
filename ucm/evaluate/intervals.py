"""95% intervals that take the case, and not the question, as the independent sample.

Questions on one text fail together, so an interval that counted them one by one would be too narrow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

MIN_CASES = 5  # with fewer, the spread between cases is itself a guess

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    def mapped(self, rising: Callable[[float], float]) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(rising(self.value))
        return Estimate(rising(self.value), rising(self.low), rising(self.high))


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Estimate:
    """sum(tops) / sum(bottoms), each with an entry for every case. Cases that all agree give no interval."""
    value = sum(tops) / sum(bottoms)
    if len(tops) < MIN_CASES or not (variance := _variance(tops, bottoms)):
        return Estimate(value)
    margin = _student_t(len(tops) - 1) * math.sqrt(variance)
    return Estimate(value, value - margin, value + margin)


def proportion(rights: Sequence[float], asked: Sequence[float]) -> Estimate:
    """Wilson's interval, for the number of independent questions that would vary as much as these cases do."""
    share = sum(rights) / sum(asked)
    if len(asked) < MIN_CASES:
        return Estimate(share)
    if 0 < share < 1:
        count = share * (1 - share) / max(_variance(rights, asked), share * (1 - share) / sum(asked))
    else:
        count = len(asked)  # nothing shows how alike a case's questions are, so assume the worst
    weight = _student_t(len(asked) - 1) ** 2 / count
    middle, margin = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return Estimate(share, max((middle - margin) / (1 + weight), 0.0), min((middle + margin) / (1 + weight), 1.0))


def _variance(tops: Sequence[float], bottoms: Sequence[float]) -> float:
    value = sum(tops) / sum(bottoms)
    squares = sum((top - value * bottom) ** 2 for top, bottom in zip(tops, bottoms, strict=True))
    return squares * len(tops) / (len(tops) - 1) / sum(bottoms) ** 2


def _student_t(freedom: int) -> float:
    """The 97.5% quantile by its series in 1 / freedom, within 1% from 4 degrees on."""
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
