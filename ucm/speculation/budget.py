"""Decides how many draft tokens a step verifies, and whose. It is told the times, and reads no clock."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ucm.speculation.drafter import Draft

# Draft tokens for each request, at which the cost is learned. It is interpolated between them.
_SIZES = np.array([0, 1e-3, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128])
_DOUBLED = _SIZES.tolist().index(1)
_STRAGGLING = 5  # the odds that a request ends last are its expected steps to this power
_FIXED_COST_TOKENS = 16  # the first guess: a step costs as much as this many tokens, and then its own
_NOISE = 0.08  # of the logarithm of the ratio of two steps' times
_DRIFT = 0.002  # the share of the doubt that returns with each step, so that a size is tried again
_OPTIMISM = 0.5  # standard deviations
_YOUNG_STEPS = 300  # until then, it has under half of that: a short life would not repay its trials
_CAUTION = 3  # standard deviations: a draft that may gain nothing within them is compared with a plain step


class StepCosts:
    """For one number of requests: the logarithm of a step's time over that of a step with no draft.

    A Kalman filter follows its rise from each size to the next. It sees only ratios of successive steps, in which the
    length of the contexts and the speed of the machine cancel.
    """

    def __init__(self, requests: int) -> None:
        self._rises = np.diff(np.log1p(_SIZES * requests / (requests + _FIXED_COST_TOKENS)))
        # The guess may be wrong as a whole, and kernels make steps in the curve.
        self._lasting_doubt = np.outer(self._rises, self._rises) / 4 + np.diag((0.03 + self._rises / 2) ** 2)
        when_full = np.diff(np.log1p(_SIZES)) - self._rises
        self._doubt = self._lasting_doubt + np.outer(when_full, when_full) / 4
        self._last_size, self._steps = 0.0, 0
        self._refresh()

    def observe(self, size: float, earlier_size: float, time_ratio: float) -> None:
        self._doubt += _DRIFT * (self._lasting_doubt - self._doubt)
        self._last_size, self._steps = size, self._steps + 1
        if size != earlier_size:
            covered = _covered(size) - _covered(earlier_size)
            spread = self._doubt @ covered
            variance = float(covered @ spread) + _NOISE**2
            limit = 2 * math.sqrt(variance)  # a step may have been interrupted
            surprise = min(limit, max(-limit, math.log(time_ratio) - float(covered @ self._rises)))
            self._rises += spread * (surprise / variance)
            self._doubt -= spread[:, None] * (spread / variance)
        self._refresh()

    def needs_plain_step(self, size: float, speed_up: float) -> bool:
        """Steps that all have drafts would never show that drafting loses."""
        covered = _covered(size)
        deviation = math.sqrt(covered @ self._doubt @ covered)
        return self._last_size > 0 and deviation > max(_NOISE, math.log(speed_up) / _CAUTION)

    def _refresh(self) -> None:
        deviations = np.sqrt(self._doubt.cumsum(0).cumsum(1).diagonal())
        optimism = _OPTIMISM * self._steps / (self._steps + _YOUNG_STEPS)
        hoped = np.exp(np.maximum(0, self._rises.cumsum() - optimism * deviations))
        self.relative_times: list[float] = [1.0, *hoped.tolist()]
        self.least_probability = float(((hoped[1:] - 1) / _SIZES[2:]).min())  # a token that is less likely never pays


def _covered(size: float) -> NDArray[np.float64]:
    """How much of each rise lies below this size."""
    return np.asarray(np.clip((size - _SIZES[:-1]) / np.diff(_SIZES), 0, 1))


class Budget:
    """For one model on one machine."""

    def __init__(self) -> None:
        self._costs: dict[int, StepCosts] = {}

    def least_probability(self, requests: int) -> float:
        return self._costs_for(requests).least_probability

    def worth_in_batch(self, steps_left: Sequence[float]) -> list[float]:
        """Of each request's tokens, where no other request takes the place of one that ends. The mean is 1.

        Any token saves its own cost later, but only those of the request that ends last save a step's fixed cost.
        """
        fixed_share = min(1.0, max(0.0, 2 - self._costs_for(len(steps_left)).relative_times[_DOUBLED]))
        odds = [steps**_STRAGGLING for steps in steps_left]
        mean = sum(odds) / len(odds)
        return [1 + fixed_share * (each / mean - 1) for each in odds]

    def share(self, drafts: Sequence[Draft], requests: int, worths: Sequence[float] | None = None) -> list[Draft]:
        """Takes the most promising nodes of all requests, as many as give the most tokens a second."""
        worths = worths or [1.0] * len(drafts)
        offers = sorted(
            ((node[2] * worths[row], row) for row, draft in enumerate(drafts) for node in draft), reverse=True
        )
        if not offers:
            return list(drafts)
        costs = self._costs_for(requests)
        times, sizes = costs.relative_times, _SIZES.tolist()
        best_count, best_rate = 0, float(requests)
        for count, gain in enumerate(itertools.accumulate(probability for probability, _ in offers), 1):
            above = bisect.bisect_left(sizes, count / requests, 1, len(sizes) - 1)
            part = (count / requests - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
            if (rate := (requests + gain) / (times[above - 1] + part * (times[above] - times[above - 1]))) > best_rate:
                best_count, best_rate = count, rate
        if best_count and costs.needs_plain_step(best_count / requests, best_rate / requests):
            best_count = 0
        counts = [0] * len(drafts)
        for _, row in offers[:best_count]:
            counts[row] += 1
        return [draft[:count] for draft, count in zip(drafts, counts, strict=True)]

    def observe(self, requests: int, tokens: int, earlier_tokens: int, time_ratio: float) -> None:
        """Of two successive steps of the same requests, with so many draft tokens."""
        self._costs_for(requests).observe(tokens / requests, earlier_tokens / requests, time_ratio)

    def _costs_for(self, requests: int) -> StepCosts:
        if (costs := self._costs.get(group := (requests - 1).bit_length())) is None:
            costs = self._costs[group] = StepCosts(requests)
        return costs
