"""One choice of replicas and tiers, tried on the trace."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ucm.planner import queueing
from ucm.planner.costs import monthly_cost
from ucm.planner.deployment import Deployment
from ucm.planner.fleet import Fleet, Routes
from ucm.planner.loads import Loads
from ucm.planner.replay import Cache, Replay
from ucm.planner.replays import Replays
from ucm.planner.tiers import Tier
from ucm.planner.traces.trace import Floats

MOST_SLOWDOWN = 2  # of the P90 first token by queueing, in a fleet that keeps up


@dataclass(frozen=True)
class Split:
    replicas: int
    tiers: tuple[Tier, ...]  # fastest first

    @property
    def bought(self) -> tuple[Tier, ...]:
        """The GPU tier comes with the GPUs."""
        return tuple(tier for tier in self.tiers if tier.name != "gpu")

    def on(self, replicas: int) -> "Split":
        return replace(self, replicas=replicas)

    def with_tier(self, tier: Tier) -> "Split":
        return replace(self, tiers=tuple(tier if each.name == tier.name else each for each in self.tiers))

    def without(self, *names: str) -> "Split":
        return replace(self, tiers=tuple(tier for tier in self.tiers if tier.name not in names))

    def as_lru(self) -> "Split":
        return replace(self, tiers=tuple(tier.as_lru() for tier in self.tiers))


class Figures(NamedTuple):
    """Those that need no queues."""

    useful_block_hit_ratio: float
    unqueued_p90_s: float
    busy_shares: dict[str, float]  # of the GPUs, and of each tier's busiest copy; over 1 is more than it can do
    written_bytes_per_day: dict[str, float]  # to each copy of a tier
    monthly_costs: dict[str, float]  # of all copies of a tier

    @property
    def monthly_cost(self) -> float:
        return sum(self.monthly_costs.values())


class Trial:
    def __init__(self, deployment: Deployment, split: Split, routes: Routes, replays: dict[str, Replay]) -> None:
        self.deployment, self.split, self.routes, self.replays = deployment, split, routes, replays
        self.loads = Loads(deployment, {name: replay.hit_blocks.astype(np.int64) for name, replay in replays.items()})
        self.unqueued = queueing.alone(deployment, self.loads)

    @cached_property
    def times(self) -> queueing.Times:
        if not self.deployment.has_pace:
            return self.unqueued
        gpu_size = sum(tier.size_bytes for tier in self.split.tiers if tier.name == "gpu")
        served = queueing.served(self.deployment, self.routes, self.loads, gpu_size)
        # The search takes the unqueued times for a floor, and the queues' clocks can round to just below them.
        return served._replace(first_token_s=np.maximum(served.first_token_s, self.unqueued.first_token_s))

    @cached_property
    def figures(self) -> Figures:
        deployment, copies = self.deployment, self.routes.fleet.copies
        written = {name: deployment.per_day(self.written_bytes(name).sum()) / copies(name) for name in self.replays}
        return Figures(
            useful_block_hit_ratio=int(self.loads.useful_blocks.sum()) / len(deployment.trace.ids),
            unqueued_p90_s=float(np.percentile(self.unqueued.first_token_s, 90)),
            busy_shares=self._busy_shares(),
            written_bytes_per_day=written,
            monthly_costs={
                tier.name: copies(tier.name) * monthly_cost(deployment.hardware, tier, written[tier.name])
                for tier in self.split.tiers
            },
        )

    def written_bytes(self, tier: str) -> Floats:
        block_bytes = self.deployment.gpu_block_bytes if tier == "gpu" else self.deployment.block_bytes
        return self.replays[tier].written_blocks.astype(np.float64) * block_bytes

    def _busy_shares(self) -> dict[str, float]:
        """Links carry both ways at once, and drives do not. The last request may end after the trace."""
        deployment, hardware, read_s = self.deployment, self.deployment.hardware, self.loads.read_s
        busy_s = {"gpu": queueing.work_s(deployment, self.loads).sum() / self.split.replicas}
        if self.split.bought:
            saving_s = self.written_bytes(self.split.bought[0].name) / deployment.read_bytes_per_s["host"]
            busy_s["host"] = max(np.bincount(self.routes.replica, each).max() for each in (read_s["host"], saving_s))
        if "disk" in self.replays:
            saving_s = self.written_bytes("disk") * hardware.write_amplification / hardware.disk_write_bytes_per_s
            busy_s["disk"] = np.bincount(self.routes.host, read_s["disk"] + saving_s).max()
        if "remote" in self.replays:
            saving_s = self.written_bytes("remote") / hardware.remote_write_bytes_per_s
            busy_s["remote"] = max(read_s["remote"].sum(), saving_s.sum())
        span_s = deployment.trace.duration_s + deployment.cold_s.max()
        return {name: float(seconds / span_s) * deployment.has_pace for name, seconds in busy_s.items()}


class Trials:
    """Keeps the figures of every split that was tried, and the requests' own only of the last few."""

    def __init__(self, deployment: Deployment, replays: Replays) -> None:
        self.deployment, self._replays = deployment, replays
        self.p90s_s: dict[Split, float] = {}
        self.trial = lru_cache(maxsize=3)(self._new_trial)
        self.figures: Callable[[Split], Figures] = cache(lambda split: self.trial(split).figures)
        self._routes = cache(lambda fleet, *caches: Routes(deployment, fleet, *caches))

    def prepare(self, splits: Iterable[Split]) -> None:
        """Runs their replays side by side."""
        self._replays.run(each for split in splits for each in self._caches(split).values())

    def p90_s(self, split: Split) -> float:
        if split not in self.p90s_s:
            self.p90s_s[split] = float(np.percentile(self.trial(split).times.first_token_s, 90))
        return self.p90s_s[split]

    def footprint_blocks(self, split: Split, tier: str) -> int:
        return self._replays.footprint_blocks(self._caches(split)[tier])

    def keeps_up(self, split: Split) -> bool:
        figures = self.figures(split)
        return figures.busy_shares["gpu"] <= 1 and self.p90_s(split) <= MOST_SLOWDOWN * figures.unqueued_p90_s

    def replicas_for_work(self, split: Split) -> int:
        """About how many would just do all the computing. Searches start from here."""
        return int(self.figures(split.on(1).as_lru()).busy_shares["gpu"] * 1.25) + 1

    def _new_trial(self, split: Split) -> Trial:
        self.prepare([split])
        replays = {name: self._replays[each] for name, each in self._caches(split).items()}
        return Trial(self.deployment, split, self._routes_of(split), replays)

    def _caches(self, split: Split) -> dict[str, Cache]:
        routes = self._routes_of(split)
        return {tier.name: replace(tier.cache, owners=routes.owners(tier.name)) for tier in split.tiers}

    def _routes_of(self, split: Split) -> Routes:
        gpu_blocks = sum(tier.cache.capacity_blocks for tier in split.tiers if tier.name == "gpu")
        host_blocks = max((tier.cache.capacity_blocks for tier in split.bought if tier.name != "remote"), default=0)
        if host_blocks:  # a router knows this only roughly, and so most sizes need no routing of their own
            host_blocks = 4 ** round(math.log(host_blocks, 4))
        return self._routes(Fleet.of(self.deployment, split.replicas), gpu_blocks, host_blocks)


def fewest(is_enough: Callable[[int], bool], guess: int, most: int) -> int | None:
    """The least count from 1 to `most` that is enough, by strides that double from `guess`, and then by halving."""
    too_few, enough, stride = 0, most + 1, max(1, guess // 8)
    count = min(guess, most)
    while enough - too_few > 1:
        if is_enough(count):
            enough = count
        else:
            too_few = count
        if enough > most:
            count = min(too_few + stride, most)
        else:
            count = (too_few + enough) // 2 if too_few else max(1, enough - stride)
        stride *= 2
    return enough if enough <= most else None
