"""A plan: the cheapest split for a target, and what it costs and saves."""

from collections.abc import Mapping
from dataclasses import dataclass

from ucm.planner.costs import HOURS_A_MONTH, drive_life_years, monthly_cost
from ucm.planner.deployment import Deployment
from ucm.planner.search import Found, Search, Target
from ucm.planner.simulation import Simulation, simulate
from ucm.planner.tiers import TIERS, Replays, TierRules


@dataclass(frozen=True)
class BreakEven:
    read_bytes_per_s: int
    needed_bytes_per_s: int  # below this, computing a typical prompt is faster
    from_tokens: int | None  # None if no prefix in the trace loads faster than it is computed


@dataclass(frozen=True)
class Plan:
    target: Target
    target_met: bool
    best_reachable: Target
    gpu_size: int
    host_size: int
    disk_size: int
    monthly_cost: float
    monthly_cost_by_tier: dict[str, float]
    monthly_gpu_saving: float
    drive_life_years: float | None
    break_even: dict[str, BreakEven]
    simulation: Simulation


def make_plan(
    deployment: Deployment, replays: Replays, rules: Mapping[str, TierRules], target: Target
) -> tuple[Plan, Found]:
    found = Search(deployment, replays, rules).run(target)
    result = simulate(deployment, replays, found.chosen.tiers)
    costs = {
        name: monthly_cost(deployment, name, tier.size_bytes, tier.written_bytes_per_day)
        for name, tier in result.tiers.items()
    }
    sizes = dict.fromkeys(TIERS, 0) | {name: tier.size_bytes for name, tier in result.tiers.items()}
    disk = result.tiers.get("disk")
    plan = Plan(
        target=found.target,
        target_met=found.target.margin(found.chosen) >= 0,
        best_reachable=Target(
            max(split.block_hit_ratio for split in found.tried), min(split.ttft_p90_s for split in found.tried)
        ),
        gpu_size=sizes["gpu"],
        host_size=sizes["host"],
        disk_size=sizes["disk"],
        monthly_cost=sum(costs.values()),
        monthly_cost_by_tier=costs,
        monthly_gpu_saving=result.gpu_hours_saved_per_day / 24 * HOURS_A_MONTH * deployment.hardware.gpu_price_per_hour,
        drive_life_years=drive_life_years(deployment.hardware, disk.size_bytes, disk.written_bytes_per_day)
        if disk
        else None,
        break_even={
            name: BreakEven(rate, round(deployment.break_even_bytes_per_s), deployment.break_even_tokens(name))
            for name, rate in deployment.read_bytes_per_s.items()
        },
        simulation=result,
    )
    return plan, found
