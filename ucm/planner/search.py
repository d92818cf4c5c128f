"""Finds the cheapest replicas and tiers for a target.

It sketches the answer under LRU, whose replays are quick, and then corrects it with a few replays of the tiers' own
policies. Every figure of the split that it gives is a replayed one.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from ucm.planner.costs import drive_life_years, monthly_rent, price
from ucm.planner.target import Target
from ucm.planner.tier_sizes import SMALLEST_TIER_BYTES, cheapest_size, rounded_up
from ucm.planner.tiers import STORE_TIERS, Tier, TierRules
from ucm.planner.trial import Split, Trials, fewest

_AROUND_THE_SKETCH = 0.6, 1.03  # a learned policy needs less room than LRU, or about as much
_NEAR_MISS = -0.2  # a margin under LRU that another policy may make up for


class Search:
    def __init__(self, trials: Trials, rules: Mapping[str, TierRules]) -> None:
        self._trials, self._rules, self._deployment = trials, rules, trials.deployment
        gpu = rules["gpu"].of_size(self._deployment.max_gpu_size)
        can_hit = gpu.cache.capacity_blocks and self._deployment.traffic.in_store.reusable_blocks.any()
        self.bare = Split(1, (gpu,) if can_hit else ())  # with nothing bought
        all_blocks = self._deployment.traffic.in_store.footprint_blocks
        largest = [rules[name].of_size(self._most_bytes(name, all_blocks)) for name in STORE_TIERS]
        useful = [
            tier for tier in largest if tier.cache.capacity_blocks and self._deployment.break_even_tokens(tier.name)
        ]
        # Each choice of tiers, at the largest sizes that are allowed and of use.
        self.choices = [
            Split(1, (*self.bare.tiers, *tiers))
            for count in range(1, len(useful) + 1)
            for tiers in itertools.combinations(useful, count)
        ]

    def cost(self, split: Split) -> float:
        """A month, of the GPUs and the tiers."""
        return self._rent(split.replicas) + self._trials.figures(split).monthly_cost

    def cheapest(self, target: Target, replicas: range) -> Split | None:
        """With one of these counts of replicas. None if the target is out of reach."""
        if bare := self.on_fewest(self.bare, target, replicas):
            replicas = range(replicas[0], bare.replicas)  # tiers must then save a replica
        if not replicas:
            return bare
        if sketch := self._sketch(target, replicas):
            found = self._corrected(sketch, target, replicas)
            found = found or self._by_own_policies(self.choices, target, replicas)
        else:
            near = [each for each in self.choices if self._is_near_miss(each.on(replicas[-1]), target)]
            found = self._by_own_policies(near, target, replicas)
        return min(filter(None, [bare, found]), key=self.cost, default=None)

    def on_fewest(self, split: Split, target: Target, replicas: range) -> Split | None:
        def is_enough(count: int) -> bool:
            return count in replicas and target.is_met(self._trials, split.on(count))

        count = fewest(is_enough, max(replicas[0], self._trials.replicas_for_work(split)), replicas[-1])
        return split.on(count) if count else None

    def _sketch(self, target: Target, replicas: range) -> Split | None:
        best, least_cost = None, math.inf
        firsts = filter(None, (self.on_fewest(choice.as_lru(), target, replicas) for choice in self.choices))
        for first in sorted(firsts, key=lambda split: split.replicas):
            # One more replica may cost less than the room that it saves.
            count, last_cost = first.replicas, math.inf
            while count in replicas and self._rent(count) < least_cost and target.is_met(self._trials, first.on(count)):
                split = self._shrunk(first.on(count), target)
                if (cost := self.cost(split)) >= last_cost:
                    break
                if cost < least_cost:
                    best, least_cost = split, cost
                count, last_cost = count + max(1, count // 16), cost
        return best

    def _corrected(self, sketch: Split, target: Target, replicas: range) -> Split | None:
        """None if the tiers' own policies miss the target that LRU met."""
        own = (self._rules[tier.name].of_size(tier.size_bytes) for tier in sketch.bought)
        split = Split(sketch.replicas, (*self.bare.tiers, *own))
        if split.bought and split != sketch:
            dearest = max(split.bought, key=self._price)
            most_bytes = self._most_bytes(dearest.name, self._trials.footprint_blocks(split, dearest.name))
            fewer = split.with_tier(self._rules[dearest.name].of_size(most_bytes)).on(split.replicas - 1)
            is_near = fewer.replicas in replicas and self._is_near_miss(fewer, target)
            if is_near and target.is_met(self._trials, fewer) and self.cost(fewer) < self.cost(sketch):
                return self._shrunk(fewer, target)
            if not self._is_worn(sketch, dearest):
                guesses = tuple(dearest.size_bytes * factor for factor in _AROUND_THE_SKETCH)
                return cheapest_size(self._trials, split, self._rules[dearest.name], target, most_bytes, guesses)
        return split if target.is_met(self._trials, split) else None

    def _by_own_policies(self, choices: list[Split], target: Target, replicas: range) -> Split | None:
        """The slow way, for where LRU is no guide."""
        splits = [choice.on(replicas[-1]) for choice in choices]
        self._trials.prepare(splits)
        if not (meeting := [split for split in splits if target.is_met(self._trials, split)]):
            return None
        split = min(meeting, key=self.cost)
        return self._shrunk(self.on_fewest(split, target, replicas) or split, target)

    def _is_near_miss(self, split: Split, target: Target) -> bool:
        return target.margin(self._trials, split.as_lru()) > _NEAR_MISS

    def _shrunk(self, split: Split, target: Target) -> Split:
        """From a split that meets the target. The tier whose bytes are dearest goes first."""
        for tier in sorted(split.bought, key=lambda tier: -self._price(tier) / tier.size_bytes):
            if target.is_met(self._trials, split.without(tier.name)):
                split = split.without(tier.name)
                continue
            rules = replace(self._rules[tier.name], policy=tier.cache.policy)
            tier = rules.of_size(self._most_bytes(tier.name, self._trials.footprint_blocks(split, tier.name)))
            split = split.with_tier(tier)
            if not self._is_worn(split, tier):
                split = cheapest_size(self._trials, split, rules, target, tier.size_bytes) or split
        return split

    def _most_bytes(self, name: str, footprint_blocks: int) -> int:
        all_bytes = max(self._rules[name].of_blocks(footprint_blocks).size_bytes, SMALLEST_TIER_BYTES)
        return int(min(rounded_up(all_bytes), getattr(self._deployment.hardware, f"max_{name}_size")))

    def _is_worn(self, split: Split, tier: Tier) -> bool:
        """Drives that wear out early cost by what is written to them, so smaller ones would save nothing."""
        hardware, written = self._deployment.hardware, self._trials.figures(split).written_bytes_per_day[tier.name]
        life_years = drive_life_years(hardware, tier.size_bytes, written) if tier.name == "disk" else None
        return life_years is not None and life_years < hardware.service_years

    def _price(self, tier: Tier) -> float:
        return price(self._deployment.hardware, tier)

    def _rent(self, replicas: int) -> float:
        return monthly_rent(self._deployment.hardware, replicas * self._deployment.tp)
