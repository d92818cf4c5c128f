"""Finds the cheapest size of one tier that meets a target, by replaying two sizes at a time."""

import math
from collections.abc import Mapping

from ucm.base.sizes import GIB, MIB
from ucm.planner.target import Target
from ucm.planner.tiers import TierRules
from ucm.planner.trial import Split, Trials

SMALLEST_TIER_BYTES = 64 * MIB

_CLOSE_ENOUGH = 1.06  # a size that meets the target, over one that does not
_LEAST_SPREAD = 1.025  # to either side of an estimate
_ROUNDS, _ROUNDS_UNDER_LRU = 2, 10
_WORTH_ONE_MORE = 1.1  # a last replay, by itself, for a gap that is still this wide
_FIRST_SPAN = 64  # from the least size that is known to do, down to the least that is thought of


def cheapest_size(
    trials: Trials, split: Split, rules: TierRules, target: Target, most_bytes: int, guesses: tuple[float, ...] = ()
) -> Split | None:
    """None if `most_bytes` is too little. With no guesses, that size must be known to meet the target."""

    def sized(size_bytes: int) -> Split:
        return split.with_tier(rules.of_size(size_bytes))

    low, high = max(SMALLEST_TIER_BYTES, rules.of_blocks(1).size_bytes) - 1, most_bytes
    margins = {} if guesses else {high: target.margin(trials, sized(high))}
    for rounds_left in range(_ROUNDS_UNDER_LRU if rules.policy == "lru" else _ROUNDS, -1, -1):
        is_worth_one_more = target.ttft_p90_s is None and high > low * _WORTH_ONE_MORE  # a P90 is too rough for it
        if high <= low * _CLOSE_ENOUGH or not (rounds_left or is_worth_one_more):
            break
        sizes = _next_sizes(low, high, margins) if margins else guesses
        sizes = sizes if rounds_left else sizes[-1:]
        untried = sorted({min(rounded_up(max(size, low + 1)), high) for size in sizes} - set(margins))
        if rules.policy != "lru":
            trials.prepare(map(sized, untried))
        for size in untried:
            margins[size] = target.margin(trials, sized(size))
            if margins[size] >= 0:
                high = size
                break
            low = size
    if not target.is_met(trials, sized(high)):
        return None
    meeting = [high, *(size for size, margin in margins.items() if margin >= 0)]  # small drives wear out sooner
    return min(map(sized, meeting), key=lambda each: trials.figures(each).monthly_cost)


def rounded_up(size_bytes: float) -> int:
    """To whole GiB or MiB, which adds at most 2% from 50 MiB on."""
    unit = GIB if size_bytes >= 50 * GIB else MIB
    return math.ceil(size_bytes / unit) * unit


def _next_sizes(low: int, high: int, margins: Mapping[int, float]) -> tuple[float, ...]:
    """Either side of where two margins point to, or else at the thirds. Sizes go by their logarithms."""
    pair = [low, high] if low in margins and high in margins else sorted(margins, key=lambda size: abs(margins[size]))
    small, large = min(pair[:2]), max(pair[:2])
    if margins[large] > margins[small]:
        log_size = math.log(small) + math.log(large / small) * margins[small] / (margins[small] - margins[large])
        if math.log(low) < log_size < math.log(high):
            size = math.exp(log_size)
            known = min(margins, key=lambda each: abs(math.log(each / size)))
            spread = max(_LEAST_SPREAD, max(known / size, size / known) ** 0.25)
            # On a plateau, estimates alone would only creep down from `high`.
            return min(size / spread, math.sqrt(max(low, size / 2) * high)), min(size * spread, math.sqrt(size * high))
    low = low if low in margins else max(low, high // _FIRST_SPAN)
    return tuple(low * (high / low) ** share for share in (1 / 3, 2 / 3))
