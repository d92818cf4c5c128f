"""A plan: the cheapest replicas and tiers for a target, and what they save against the GPUs' own cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ucm.planner.costs import drive_life_years, monthly_rent, price
from ucm.planner.fleet import Fleet
from ucm.planner.hardware import MAX_REPLICAS
from ucm.planner.search import Search
from ucm.planner.simulation import Percentiles, Simulation, percentiles, simulate, token_gaps
from ucm.planner.target import Target
from ucm.planner.tiers import STORE_TIERS, TIERS, TierRules
from ucm.planner.trial import Split, Trials, fewest

SAME_LATENCY = 1.05  # a P90 that is longer by no more than this is not worth a purchase

_MUCH_FASTER = 1.25  # worth a purchase that saves no replica, in a fleet that is slower than wanted
_MOST_GROWTH = 4  # for a TTFT target, of the fleet that keeps up
_FEW_REPLICAS = 8  # so many may always be tried


@dataclass(frozen=True)
class BreakEven:
    read_bytes_per_s: int
    needed_bytes_per_s: int  # below this, computing a typical prompt is faster
    from_tokens: int | None  # None if no prefix in the trace loads faster than it is computed


@dataclass(frozen=True)
class Baseline:
    """With nothing bought: the replicas that the plan replaces, or the fleet that keeps up if none is as fast."""

    fleet: Fleet
    is_as_fast: bool
    block_hit_ratio: float
    ttft_s: Percentiles
    token_gap_s: Percentiles


@dataclass(frozen=True)
class Plan:
    advice: Literal["buy", "buy nothing"]
    gpus_saved: int
    monthly_gpu_saving: float
    monthly_net_saving: float
    purchase_price: float
    payback_months: float | None  # None if the tiers never pay for themselves
    target: Target
    target_met: bool
    best_reachable: Target
    gpu_size: int  # of each replica
    host_size: int  # of each host
    disk_size: int  # of each host
    remote_size: int
    monthly_cost: float  # of the tiers
    monthly_cost_by_tier: dict[str, float]
    drive_life_years: float | None
    ttft_p90_on_fewer_s: float | None  # the best that was seen with tiers and one replica fewer
    overloaded: dict[str, float]  # the busy shares of what could not carry its bytes, had it been bought
    break_even: dict[str, BreakEven]
    baseline: Baseline
    simulation: Simulation


class Planner:
    def __init__(self, trials: Trials, rules: Mapping[str, TierRules]) -> None:
        self._trials, self._hardware = trials, trials.deployment.hardware
        self._search = Search(trials, rules)
        self._usual = self._usual_split()
        self._most_replicas = min(MAX_REPLICAS, max(_FEW_REPLICAS, _MOST_GROWTH * self._usual.replicas))

    def plan(self, asked: Target) -> tuple[Plan, Split, Split]:
        """Also gives the plan's split, and the baseline's. With no target, it keeps the latency of today's fleet."""
        search = self._search
        wanted_s = asked.ttft_p90_s or self._todays_p90_s()
        target = Target(ttft_p90_s=wanted_s) if asked == Target() else asked
        chosen = self._chosen(target, wanted_s)
        replaced = self._replaced_by(chosen, wanted_s)
        has_enough_replicas = self._usual.replicas <= (self._hardware.replicas or MAX_REPLICAS)
        if asked == Target() and has_enough_replicas and replaced and search.cost(chosen) >= search.cost(replaced):
            chosen = self._usual
        if not chosen.bought:
            chosen = replaced = self._on_the_given_replicas(chosen, target)
        return self._described(target, chosen, replaced, wanted_s), chosen, replaced or self._usual

    def _todays_p90_s(self) -> float:
        """Fewer replicas than the user has may be faster, since they split the prefix cache less."""
        given = self._search.bare.on(self._hardware.replicas or self._usual.replicas)
        return max(map(self._trials.p90_s, [self._usual, given] if self._trials.keeps_up(given) else [self._usual]))

    def _on_the_given_replicas(self, bare: Split, target: Target) -> Split:
        """Unless only fewer of them meet the target."""
        given = bare.on(self._hardware.replicas or bare.replicas)
        return bare if target.is_met(self._trials, bare) and not target.is_met(self._trials, given) else given

    def _usual_split(self) -> Split:
        """The fewest replicas that keep up with nothing bought, and are as fast as those that the user has."""
        trials, bare, given = self._trials, self._search.bare, self._hardware.replicas
        if given and trials.keeps_up(bare.on(given)):
            same = Target(ttft_p90_s=SAME_LATENCY * trials.p90_s(bare.on(given)))
            return self._search.on_fewest(bare, same, range(1, given + 1)) or bare.on(given)
        count = fewest(lambda count: trials.keeps_up(bare.on(count)), trials.replicas_for_work(bare), MAX_REPLICAS)
        return bare.on(count or MAX_REPLICAS)

    def _chosen(self, target: Target, wanted_s: float) -> Split:
        search, given = self._search, self._hardware.replicas
        count = given or self._usual.replicas
        if target.ttft_p90_s is not None:
            found = search.cheapest(target, range(1, (given or self._most_replicas) + 1))
        elif found := search.cheapest(target, range(count, count + 1)):
            # The tiers are sized for the hit rate, and then they may save replicas.
            fewer = range(1, min(count + 1, self._usual.replicas))
            both = Target(target.block_hit_ratio, wanted_s)
            sketch = search.on_fewest(found.as_lru(), both, fewer) if found.bought and fewer else None
            tried = (found.on(each) for each in fewer[sketch.replicas - 1 :][:2]) if sketch else ()
            found = next((split for split in tried if both.is_met(self._trials, split)), found)
        return found or self._nearest(target, count)

    def _nearest(self, target: Target, replicas: int) -> Split:
        """For a target out of reach: the cheapest split that comes close to the best."""
        trials = self._trials
        best = min(self._carrying(replicas), key=lambda split: self._shortfall(target, split))
        goal = target.within_reach_of(Target(trials.figures(best).useful_block_hit_ratio, trials.p90_s(best)))
        return self._search.cheapest(goal, range(replicas, replicas + 1)) or best

    def _carrying(self, replicas: int) -> list[Split]:
        """The largest splits whose tiers and links can carry their bytes."""
        splits = [split.on(replicas) for split in (self._search.bare, *self._search.choices)]
        self._trials.prepare(splits)
        return [split for split in splits if Target().is_met(self._trials, split)]

    def _shortfall(self, target: Target, split: Split) -> float:
        shortfall = max(0, (target.block_hit_ratio or 0) - self._trials.figures(split).useful_block_hit_ratio)
        if target.ttft_p90_s is not None:
            shortfall += max(0, 1 - target.ttft_p90_s / self._trials.p90_s(split))
        return shortfall

    def _replaced_by(self, chosen: Split, wanted_s: float) -> Split | None:
        """The fleet with nothing bought that gives what the plan does. None if no such fleet is as fast."""
        trials, bare = self._trials, self._search.bare
        if trials.figures(chosen).busy_shares["gpu"] > 1:  # it has no latency, only queues that grow
            return bare.on(chosen.replicas)
        p90_s = trials.p90_s(chosen)
        same = Target(ttft_p90_s=SAME_LATENCY * max(wanted_s, p90_s))
        searched = self._search.on_fewest(bare, same, range(1, self._most_replicas + 1))
        # More replicas are not always faster, so the search can step over one of these.
        near = range(chosen.replicas, min(chosen.replicas + _FEW_REPLICAS, self._most_replicas + 1))
        counts = sorted({*near, self._usual.replicas, (searched or self._usual).replicas})
        count = next((count for count in counts if same.is_met(trials, bare.on(count))), None)
        if count is None:
            return None
        while count > chosen.replicas and p90_s > SAME_LATENCY * max(wanted_s, trials.p90_s(bare.on(count))):
            count -= 1  # the last of them buys speed that is wanted, and that the plan lacks
        return bare.on(count)

    def _is_worth_its_speed(self, chosen: Split, replaced: Split | None, wanted_s: float) -> bool:
        """Whether the tiers give a latency that the same money in GPUs would not."""
        if replaced is None:
            return True
        trials = self._trials
        figures, replicas_rent = trials.figures(chosen), monthly_rent(self._hardware, trials.deployment.tp)
        is_faster = trials.p90_s(replaced) > _MUCH_FASTER * max(wanted_s, trials.p90_s(chosen))
        return is_faster and figures.monthly_cost < replicas_rent and figures.busy_shares["gpu"] <= 1

    def _described(self, target: Target, chosen: Split, replaced: Split | None, wanted_s: float) -> Plan:
        trials, hardware, deployment = self._trials, self._hardware, self._trials.deployment
        figures, result = trials.figures(chosen), simulate(trials, chosen)
        gpus_saved = max(0, replaced.replicas - chosen.replicas) * deployment.tp if replaced else 0
        saving, cost = monthly_rent(hardware, gpus_saved), figures.monthly_cost
        purchase = sum(price(hardware, tier) * result.fleet.copies(tier.name) for tier in chosen.tiers)
        replacements = cost - purchase / (12 * hardware.service_years)
        sizes = dict.fromkeys(TIERS, 0) | {tier.name: tier.size_bytes for tier in chosen.tiers}
        is_met = target.is_met(trials, chosen)
        on_fewer_s = [
            p90_s for each, p90_s in trials.p90s_s.items() if each.bought and each.replicas == chosen.replicas - 1
        ]
        is_advised = chosen.bought and (saving > cost or self._is_worth_its_speed(chosen, replaced, wanted_s))
        return Plan(
            advice="buy" if is_advised else "buy nothing",
            gpus_saved=gpus_saved,
            monthly_gpu_saving=saving,
            monthly_net_saving=saving - cost,
            purchase_price=purchase,
            payback_months=purchase / (saving - replacements) if saving > cost else None,
            target=target,
            target_met=is_met,
            best_reachable=self._best_reachable(chosen, is_met),
            gpu_size=sizes["gpu"],
            host_size=sizes["host"],
            disk_size=sizes["disk"],
            remote_size=sizes["remote"],
            monthly_cost=cost,
            monthly_cost_by_tier=figures.monthly_costs,
            drive_life_years=drive_life_years(hardware, sizes["disk"], figures.written_bytes_per_day.get("disk", 0)),
            ttft_p90_on_fewer_s=min(on_fewer_s, default=None),
            overloaded=self._overloaded(chosen),
            break_even={
                name: BreakEven(rate, round(deployment.break_even_bytes_per_s), deployment.break_even_tokens(name))
                for name, rate in deployment.read_bytes_per_s.items()
                if name != "remote" or hardware.max_remote_size
            },
            baseline=self._baseline(replaced, max(wanted_s, trials.p90_s(chosen))),
            simulation=result,
        )

    def _best_reachable(self, chosen: Split, is_met: bool) -> Target:
        """With the plan's replicas. Unless the target was missed, LRU's quick replays will do."""
        trials = self._trials
        if is_met:
            largest = [split.on(chosen.replicas).as_lru() for split in self._search.choices]
            splits = [chosen, *[split for split in largest if Target().is_met(trials, split)][-1:]]
        else:
            splits = [chosen, *self._carrying(chosen.replicas)]
        return Target(
            max(trials.figures(each).useful_block_hit_ratio for each in splits), min(map(trials.p90_s, splits))
        )

    def _overloaded(self, chosen: Split) -> dict[str, float]:
        """For each tier that the plan lacks, at its least busy."""
        largest = [self._trials.figures(split.on(chosen.replicas).as_lru()) for split in self._search.choices]
        overloaded = {}
        for name in STORE_TIERS:
            shares = [each.busy_shares[name] for each in largest if name in each.busy_shares]
            if min(shares, default=0) > 1 and all(tier.name != name for tier in chosen.tiers):
                overloaded[name] = min(shares)
        return overloaded

    def _baseline(self, replaced: Split | None, enough_s: float) -> Baseline:
        trial = self._trials.trial(replaced or self._usual)
        return Baseline(
            fleet=trial.routes.fleet,
            is_as_fast=self._trials.p90_s(trial.split) <= SAME_LATENCY * enough_s,
            block_hit_ratio=trial.figures.useful_block_hit_ratio,
            ttft_s=percentiles(trial.times.first_token_s),
            token_gap_s=token_gaps(trial),
        )
