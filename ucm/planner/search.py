"""Finds the cheapest split with few replays: a coarse grid of sizes, then closer ones where the target is crossed.

Tiers are inclusive, so any sizes that were replayed can be combined with no new replay. Every split's figures are
replayed ones. Interpolation only chooses what to replay next.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ucm.base.sizes import GIB, MIB
from ucm.planner.costs import monthly_cost
from ucm.planner.deployment import Deployment
from ucm.planner.simulation import longest_hits, per_day, reach_blocks
from ucm.planner.tiers import TIERS, Replays, Tier, TierRules

_GRID_FACTOR = 3
_GRID_POINTS = 3  # small tiers are the slowest to replay, so they are tried only if the target calls for them
_ROUNDS = 3
_WORTH_A_REPLAY = 0.03  # the least share of the cost that a closer size must promise to save
_BRACKET = 1.02  # how far to either side of an estimated size the next two lie
_NEAR_THE_TOP = 0.8  # of a gap between two sizes
_SMALLEST_TIER_BYTES = 64 * MIB
_DEFAULT_SHARE_OF_BEST = 0.9
# The last of the gain takes far more memory than it is worth, so "the best" allows this much less.
_NEAR_BEST = 0.005


@dataclass(frozen=True)
class Split:
    tiers: tuple[Tier, ...]
    block_hit_ratio: float
    ttft_p90_s: float
    monthly_cost: float


@dataclass(frozen=True)
class Target:
    block_hit_ratio: float | None = None
    ttft_p90_s: float | None = None

    def margin(self, split: Split) -> float:
        """Negative for a split that misses the target."""
        margins = [math.inf]
        if self.block_hit_ratio is not None:
            margins.append(split.block_hit_ratio - self.block_hit_ratio)
        if self.ttft_p90_s is not None:
            margins.append(1 - split.ttft_p90_s / self.ttft_p90_s)
        return min(margins)

    def within_reach_of(self, best: Split) -> "Target":
        hit_ratio, ttft_s = self.block_hit_ratio, self.ttft_p90_s
        if hit_ratio is not None and hit_ratio > best.block_hit_ratio:
            hit_ratio = best.block_hit_ratio * (1 - _NEAR_BEST)
        if ttft_s is not None and ttft_s < best.ttft_p90_s:
            ttft_s = best.ttft_p90_s * (1 + _NEAR_BEST)
        return Target(hit_ratio, ttft_s)


@dataclass(frozen=True)
class Found:
    target: Target
    chosen: Split
    tried: list[Split]


class Search:
    def __init__(self, deployment: Deployment, replays: Replays, rules: Mapping[str, TierRules]) -> None:
        self._deployment, self._replays, self._rules = deployment, replays, rules
        hardware = deployment.hardware
        limits = {"gpu": deployment.max_gpu_size, "host": hardware.max_host_size, "disk": hardware.max_disk_size}
        self._limit_bytes = {name: limits[name] or 0 for name in TIERS}
        # In blocks. A tier that never beats recomputing would hit, but its hits would not be loaded.
        self._spans = {
            name: span
            for name in TIERS
            if (span := self._span(name)) and (name == "gpu" or deployment.break_even_tokens(name))
        }
        self._options: dict[str, set[int]] = {name: set() for name in self._spans}
        self._splits: dict[tuple[Tier, ...], Split] = {}

    def _span(self, name: str) -> range:
        rules, limit = self._rules[name], self._limit_bytes[name]
        least = max(1, rules.of_size(min(_SMALLEST_TIER_BYTES, limit)).cache.capacity_blocks)
        most = min(rules.of_size(limit).cache.capacity_blocks, max(least, self._replays.footprint_blocks))
        return range(least, most + 1)

    def run(self, target: Target) -> Found:
        self._try(self._grid())
        if target == Target():
            best_ratio = max(split.block_hit_ratio for split in self._candidates())
            target = Target(math.floor(1000 * _DEFAULT_SHARE_OF_BEST * best_ratio) / 1000)
        goal = target.within_reach_of(self._best(target))
        for _ in range(_ROUNDS):
            self._try(self._closer_sizes(goal))
        # Hits do not always rise with size, so a closer size may have met a target that the grid missed.
        goal = target if target.margin(self._best(target)) >= 0 else goal
        chosen = self._rounded(self._cheapest(goal), goal)
        return Found(target, chosen, [*self._candidates(), chosen])

    def _grid(self) -> list[tuple[str, int]]:
        sizes = [(name, span[-1]) for name, span in self._spans.items()]
        for name, span in self._spans.items():
            kin_top = max(self._spans[other][-1] for other in self._kin(name))
            grid = [kin_top // _GRID_FACTOR**power for power in range(1, _GRID_POINTS + 1)]
            if grid[-1] > span[-1] * 0.7:  # the tier's limit is below the grid that it shares
                grid.append(span[-1] // _GRID_FACTOR)
            for blocks in grid:
                near = [known for other, known in sizes if other in self._kin(name) and 0.7 < blocks / known < 1.4]
                if blocks in span and not near:
                    sizes.append((name, blocks))
        return sizes

    def _kin(self, name: str) -> list[str]:
        """The tiers that share this one's replays."""
        cache = self._rules[name].of_blocks(1).cache
        return [other for other in self._spans if self._rules[other].of_blocks(1).cache == cache]

    def _try(self, sizes: list[tuple[str, int]]) -> None:
        self._replays.run(self._rules[name].of_blocks(blocks).cache for name, blocks in sizes)
        for name, blocks in sizes:
            for other in self._kin(name):
                if blocks in self._spans[other]:
                    self._options[other].add(blocks)

    def _combinations(self) -> Iterator[dict[str, int]]:
        for sizes in itertools.product(*([0, *sorted(options)] for options in self._options.values())):
            used = [blocks for blocks in sizes if blocks]
            if all(faster < slower for faster, slower in itertools.pairwise(used)):  # or the slower one adds nothing
                yield dict(zip(self._options, sizes, strict=True))

    def _candidates(self) -> list[Split]:
        return [self._split_of(sizes) for sizes in self._combinations()]

    def _split_of(self, sizes: Mapping[str, int]) -> Split:
        return self._split(tuple(self._rules[name].of_blocks(blocks) for name, blocks in sizes.items() if blocks))

    def _split(self, tiers: tuple[Tier, ...]) -> Split:
        if tiers not in self._splits:
            trace, reach = self._replays.trace, reach_blocks(self._replays, tiers)
            hit_ratio = int(longest_hits(trace, reach).sum()) / len(trace.ids)
            ttft_s = float(np.percentile(self._deployment.first_token_s(reach)[0], 90))
            self._splits[tiers] = Split(tiers, hit_ratio, ttft_s, sum(map(self._cost, tiers)))
        return self._splits[tiers]

    def _cost(self, tier: Tier) -> float:
        written_bytes = self._replays[tier.cache].written_blocks * self._deployment.block_bytes
        return monthly_cost(self._deployment, tier.name, tier.size_bytes, per_day(self._replays.trace, written_bytes))

    def _best(self, target: Target) -> Split:
        return max(self._candidates(), key=target.margin)

    def _cheapest(self, goal: Target) -> Split:
        meeting = (split for split in self._candidates() if goal.margin(split) >= 0)
        return min(meeting, key=lambda split: (split.monthly_cost, sum(tier.size_bytes for tier in split.tiers)))

    def _closer_sizes(self, goal: Target) -> list[tuple[str, int]]:
        """Two sizes around the crossing that promises the lowest cost."""
        cost, name, low, estimate, high = min(self._crossings(goal), default=(math.inf, "", 0, 0.0, 0))
        if cost >= self._cheapest(goal).monthly_cost * (1 - _WORTH_A_REPLAY):
            return []
        if not low:
            guesses = estimate / 2, estimate / 8  # hits rise fastest at first, so a straight line from 0 aims too high
        elif estimate > low * (high / low) ** _NEAR_THE_TOP:
            guesses = math.sqrt(low * estimate), estimate  # on a plateau, estimates alone would only creep down
        else:
            spread = max(_BRACKET, (high / low) ** 0.06)  # the wider the gap, the less the estimate can be trusted
            guesses = estimate / spread, estimate * spread
        sizes = {min(max(round(guess), low + 1, self._spans[name][0]), high - 1) for guess in guesses}
        # At a round size, the winner needs no further replay.
        rounded = {
            blocks: self._round_tier(self._rules[name].of_blocks(blocks)).cache.capacity_blocks for blocks in sizes
        }
        return sorted({(name, near if near < high else blocks) for blocks, near in rounded.items()})

    def _crossings(self, goal: Target) -> Iterator[tuple[float, str, int, float, int]]:
        """Where one tier's next smaller size misses the goal: the cost, the tier, and its sizes below, at and above."""
        for sizes in self._combinations():
            if (above_by := goal.margin(above := self._split_of(sizes))) < 0:
                continue
            for name, high in sizes.items():
                low = max((blocks for blocks in self._options[name] if blocks < high), default=0)
                if high <= max(low + 1, self._spans[name][0]):
                    continue
                if (below_by := goal.margin(below := self._split_of(sizes | {name: low}))) < 0:
                    share = below_by / (below_by - above_by)
                    estimate = low * (high / low) ** share if low else high * share
                    cost = float(np.interp(estimate, (low, high), (below.monthly_cost, above.monthly_cost)))
                    yield cost, name, low, estimate, high

    def _rounded(self, exact: Split, goal: Target) -> Split:
        """With sizes that a person would write, if a replay at those meets the goal too."""
        rounded = self._split(tuple(map(self._round_tier, exact.tiers)))
        return rounded if goal.margin(rounded) >= 0 else exact

    def _round_tier(self, tier: Tier) -> Tier:
        """Up to whole GiB or MiB, which adds at most 2% from 50 MiB on."""
        unit = GIB if tier.size_bytes >= 50 * GIB else MIB
        return self._rules[tier.name].of_size(min(-(-tier.size_bytes // unit) * unit, self._limit_bytes[tier.name]))
