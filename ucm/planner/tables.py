"""Results as rows of text, for both the terminal and the HTML report."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_amount, format_money, format_rate, format_seconds
from ucm.planner.deployment import Deployment
from ucm.planner.fleet import Fleet
from ucm.planner.hardware import Hardware
from ucm.planner.plan import Plan
from ucm.planner.simulation import Simulation
from ucm.planner.tiers import TIER_TITLES
from ucm.planner.verdict import counted, format_months
from ucm.report.table import Table

_MISS_TITLES = {
    "first_seen": "Missed: never seen before",
    "not_kept": "Missed: evicted, or not admitted",
    "partly_filled": "Missed: partly filled last block",
    "slower_than_computing": "Missed: stored, but faster to compute",
}


def setup_lines(deployment: Deployment, trace_name: str, fleet: Fleet) -> list[str]:
    trace = deployment.trace
    return [
        f"Trace: {trace_name}; {trace.requests:,} requests in {format_seconds(trace.duration_s)}, "
        f"{trace.distinct_blocks:,} distinct blocks of {trace.block_tokens:,} tokens",
        f"Model: {deployment.model.name} on {deployment.tp} x {deployment.accelerator.name}; "
        f"{format_size(deployment.bytes_per_token)} of KV a token, "
        f"prefill at {format_amount(deployment.prefill_tokens_per_s)} tokens/s",
        f"Fleet: {counted(fleet.replicas, 'replica')} on {counted(fleet.hosts, 'host')}"
        + f", with {fleet.routing} routing" * (fleet.replicas > 1),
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
        "Busy",
        *(["Cost a month"] if costs else []),
    ]
    rows = [
        [
            TIER_TITLES[name],
            f"{tier.copies} x " * (tier.copies > 1) + format_size(tier.size_bytes),
            f"{tier.capacity_blocks:,}",
            tier.policy + (f", ending as {tier.switches[-1][1]}" if tier.switches else ""),
            f"{tier.block_hit_ratio:.1%}",
            format_size(tier.written_bytes)
            + (f" ({format_size(tier.refused_bytes)} refused)" if tier.refused_bytes else ""),
            format_size(tier.written_bytes_per_day),
            f"{result.busy_shares[name]:.0%}",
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
        ["TTFT with no queues", *map(format_seconds, result.ttft_without_queues_s.values())],
        ["TTFT with no cache", *map(format_seconds, result.ttft_without_cache_s.values())],
        ["Between later tokens", *map(format_seconds, result.token_gap_s.values())],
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
            origin = "the GPUs' links" if name == "host_read_bytes_per_s" else "prefill_times"
        rows.append([name, _shown(name, getattr(deployment.hardware, name)), origin, assumption.metadata["meaning"]])
    return Table("Assumptions", ["Assumption", "Value", "From", "Meaning"], rows)


def _shown(name: str, value: Any) -> str:
    if value is None:
        return "not given"
    if name == "prefill_times":
        return ", ".join(map(str, value))
    if name.endswith("bytes_per_s"):
        return format_rate(value)
    if name.endswith("_size"):
        return format_size(value)
    if "price" in name:
        return format_money(value) if round(value, 2) == value else f"${value:g}"
    return format_amount(value) if isinstance(value, float) else str(value)


def headline_table(plan: Plan) -> Table:
    months, life, gpus = plan.payback_months, plan.drive_life_years, plan.simulation.fleet.gpus
    as_fast = f"{gpus:,} in place of {gpus + plan.gpus_saved:,}, at the same latency"
    rows = [
        ["GPUs saved", f"{plan.gpus_saved:,}", as_fast if plan.gpus_saved else f"the plan has {gpus:,}"],
        [
            "Saved a month",
            format_money(plan.monthly_net_saving),
            f"{format_money(plan.monthly_gpu_saving)} in GPUs, less {format_money(plan.monthly_cost)} for the tiers",
        ],
        [
            "Price of the tiers",
            format_money(plan.purchase_price),
            "at the assumed prices" if life is None else f"the drives last {format_amount(life)} years",
        ],
        [
            "Payback",
            format_months(months) if months is not None else "never" if plan.purchase_price else "n/a",
            "if this load goes on around the clock",
        ],
    ]
    return Table("Summary", ["Figure", "Value", "Remark"], rows)


def comparison_table(plan: Plan) -> Table:
    sides = plan.simulation, plan.baseline
    rows = [
        ["GPUs", *(f"{side.fleet.gpus:,}" for side in sides)],
        ["Useful hits", f"{plan.simulation.useful_block_hit_ratio:.1%}", f"{plan.baseline.block_hit_ratio:.1%}"],
        *([f"{rank.upper()} TTFT", *(format_seconds(side.ttft_s[rank]) for side in sides)] for rank in sides[0].ttft_s),
        ["P90 between later tokens", *(format_seconds(side.token_gap_s["p90"]) for side in sides)],
    ]
    return Table("With and without", ["Under load", "This plan", "Nothing bought"], rows)
