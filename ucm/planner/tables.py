"""Results as rows of text, for both the terminal and the HTML report."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_amount, format_money, format_rate, format_seconds
from ucm.planner.deployment import Deployment
from ucm.planner.hardware import Hardware
from ucm.planner.plan import Plan
from ucm.planner.search import Target
from ucm.planner.simulation import Simulation
from ucm.planner.tiers import TIER_TITLES
from ucm.report.table import Table

_MISS_TITLES = {
    "first_seen": "Missed: never seen before",
    "not_kept": "Missed: evicted, or not admitted",
    "partly_filled": "Missed: partly filled last block",
}


def setup_lines(deployment: Deployment, trace_name: str) -> list[str]:
    trace = deployment.trace
    return [
        f"Trace: {trace_name}; {trace.requests:,} requests in {format_seconds(trace.duration_s)}, "
        f"{trace.distinct_blocks:,} distinct blocks of {trace.block_tokens:,} tokens",
        f"Model: {deployment.model.name} on {deployment.tp} x {deployment.accelerator.name}; "
        f"{format_size(deployment.bytes_per_token)} of KV a token, "
        f"prefill at {format_amount(deployment.prefill_tokens_per_s)} tokens/s",
    ]


def tier_table(result: Simulation, costs: Mapping[str, float] | None = None) -> Table:
    headings = [
        "Tier",
        "Size",
        "Blocks",
        "Policy",
        "Hit",
        "Written",
        "Written a day",
        *(["Cost a month"] if costs else []),
    ]
    rows = [
        [
            TIER_TITLES[name],
            format_size(tier.size_bytes),
            f"{tier.capacity_blocks:,}",
            tier.policy + (f", ending as {tier.switches[-1][1]}" if tier.switches else ""),
            f"{tier.block_hit_ratio:.1%}",
            format_size(tier.written_bytes)
            + (f" ({format_size(tier.refused_bytes)} refused)" if tier.refused_bytes else ""),
            format_size(tier.written_bytes_per_day),
            *([format_money(costs[name])] if costs else []),
        ]
        for name, tier in result.tiers.items()
    ]
    return Table("Tiers", headings, rows)


def block_table(result: Simulation) -> Table:
    counts = {f"Hit: {TIER_TITLES[name]}": tier.hit_blocks for name, tier in result.tiers.items()}
    counts |= {_MISS_TITLES[reason]: count for reason, count in result.missed_blocks.items()}
    rows = [[title, f"{count:,}", f"{count / result.total_blocks:.1%}"] for title, count in counts.items()]
    return Table("Hits, and why the rest missed", ["Outcome", "Blocks", "Share"], rows)


def spread_table(result: Simulation) -> Table:
    total = sum(result.requests_by_hit_share.values())
    rows = [[band, f"{count:,}", f"{count / total:.1%}"] for band, count in result.requests_by_hit_share.items()]
    return Table("Spread over requests", ["Part of the prompt hit", "Requests", "Share"], rows)


def latency_table(result: Simulation) -> Table:
    rows = [
        ["TTFT with the cache", *map(format_seconds, result.ttft_s.values())],
        ["TTFT with no cache", *map(format_seconds, result.ttft_without_cache_s.values())],
        ["Uncached tokens", *(f"{tokens:,.0f}" for tokens in result.uncached_tokens.values())],
    ]
    return Table("Percentiles", ["Modelled", *map(str.upper, result.ttft_s)], rows)


def break_even_table(plan: Plan) -> Table:
    rows = [
        [
            TIER_TITLES[name],
            format_rate(point.read_bytes_per_s),
            format_rate(point.needed_bytes_per_s),
            "never" if point.from_tokens is None else f"from {point.from_tokens:,} tokens",
        ]
        for name, point in plan.break_even.items()
    ]
    return Table("Break-even", ["Loading from", "Speed", "Needed", "Beats prefill"], rows)


def assumption_table(deployment: Deployment, origins: Mapping[str, str]) -> Table:
    rows = []
    for assumption in fields(Hardware):
        name = assumption.name
        origin = origins.get(name, "derived" if name in deployment.derived else "default")
        if name in deployment.derived and name in origins:
            origin = "the GPUs' links"
        rows.append([name, _shown(name, getattr(deployment.hardware, name)), origin, assumption.metadata["meaning"]])
    return Table("Assumptions", ["Assumption", "Value", "From", "Meaning"], rows)


def _shown(name: str, value: Any) -> str:
    if name.endswith("bytes_per_s"):
        return format_rate(value)
    if name.endswith("_size"):
        return format_size(value)
    if "price" in name:
        return format_money(value) if round(value, 2) == value else f"${value:g}"
    return format_amount(value) if isinstance(value, float) else str(value)


def verdict(plan: Plan) -> str:
    parts = [
        f"{format_size(tier.size_bytes)} of {_in_a_sentence(name)}" for name, tier in plan.simulation.tiers.items()
    ]
    split = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    if plan.target_met:
        advice = f"The cheapest split is {split}." if parts else "No cache is needed."
        return f"The target is {_described(plan.target, plan.target)}. {advice}"
    advice = f"The cheapest split that comes close to that is {split}." if parts else "No tier helps."
    best = _described(plan.best_reachable, plan.target)
    return (
        f"The target of {_described(plan.target, plan.target)} is out of reach. The best reachable is {best}. {advice}"
    )


def _in_a_sentence(tier: str) -> str:
    return TIER_TITLES[tier].replace("Host", "host")


def _described(figures: Target, asked: Target) -> str:
    parts = []
    if asked.block_hit_ratio is not None:
        parts.append(f"{figures.block_hit_ratio:.1%} of blocks hit")
    if asked.ttft_p90_s is not None:
        parts.append(f"a P90 TTFT of {format_seconds(figures.ttft_p90_s or 0)}")
    return " and ".join(parts)


def headline_table(plan: Plan) -> Table:
    result, life = plan.simulation, plan.drive_life_years
    rows = [
        [
            "Blocks hit",
            f"{result.block_hit_ratio:.1%}",
            f"{result.unlimited_block_hit_ratio:.1%} with no limit",
        ],
        [
            "P90 TTFT",
            format_seconds(result.ttft_s["p90"]),
            f"{format_seconds(result.ttft_without_cache_s['p90'])} with no cache",
        ],
        ["Cost a month", format_money(plan.monthly_cost), "at the assumed prices"],
        [
            "GPU hours saved a day",
            format_amount(result.gpu_hours_saved_per_day),
            f"worth {format_money(plan.monthly_gpu_saving)} a month",
        ],
        ["Drive life", f"{format_amount(life)} years", "at the trace's rate of writes"]
        if life is not None
        else ["Drive life", "n/a", "no writes to NVMe are counted" if plan.disk_size else "the plan has no NVMe"],
    ]
    return Table("Summary", ["Figure", "Value", "Remark"], rows)
