"""The plots of a plan's report."""

from typing import NamedTuple

import numpy as np

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_amount, format_seconds
from ucm.planner.deployment import Deployment
from ucm.planner.plan import Plan
from ucm.planner.simulation import unlimited_hits
from ucm.planner.tiers import STORE_TIERS, TIER_TITLES, TierRules
from ucm.planner.trial import Split, Trials
from ucm.planner.verdict import counted
from ucm.report.plot import COLORS, GREY, Axis, Line, line_plot

_TIER_COLORS = {"host": COLORS[0], "disk": COLORS[2], "remote": COLORS[3]}
_PLAN_COLOR = COLORS[1]
_TIME_SLICES = 24
_SHARES_OF_ALL_KV = (1 / 256, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_HIT_AXIS = Axis("Blocks hit", lambda share: f"{100 * share:.3g}%")


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


def plan_charts(trials: Trials, plan: Plan, chosen: Split, baseline: Split) -> list[Chart]:
    return [
        _latency_by_gpus(trials, plan, chosen),
        _latency(trials, chosen, baseline),
        _hits_by_size(trials, plan, chosen),
        _hits_by_time(trials, chosen),
        _load_or_compute(trials.deployment, plan),
    ]


def _chart(title: str, caption: str, x_axis: Axis, y_axis: Axis, lines: list[Line]) -> Chart:
    return Chart(title, caption, line_plot(title, x_axis, y_axis, lines))


def _level(name: str, height: float | None, across: list[float], color: str = GREY) -> Line:
    return Line(name, [(min(across), height), (max(across), height)] if across and height else [], "dashed", color)


def _latency_by_gpus(trials: Trials, plan: Plan, chosen: Split) -> Chart:
    best_s: dict[bool, dict[float, float]] = {False: {}, True: {}}  # by whether tiers are bought, and by GPUs
    for split, p90_s in trials.p90s_s.items():
        curve, gpus = best_s[bool(split.bought)], split.replicas * trials.deployment.tp
        curve[gpus] = min(p90_s, curve.get(gpus, p90_s))
    lines = [
        Line("Nothing bought", sorted(best_s[False].items()), "sampled", GREY),
        Line("The best tiers tried", sorted(best_s[True].items()), "sampled", COLORS[0]),
        _level("Target", plan.target.ttft_p90_s, [0, *best_s[False], *best_s[True]], _PLAN_COLOR),
        Line("This plan", [(plan.simulation.fleet.gpus, trials.p90_s(chosen))], "marks", _PLAN_COLOR),
    ]
    axes = Axis("GPUs"), Axis("P90 TTFT", _plain_seconds, log_base=10)
    return _chart("Latency by GPUs", "Every dot is a replay with queues.", *axes, lines)


def _hits_by_size(trials: Trials, plan: Plan, chosen: Split) -> Chart:
    deployment, points = trials.deployment, []
    rules, bare = TierRules("host", deployment.block_bytes, "lru"), chosen.without(*STORE_TIERS)
    for share in _SHARES_OF_ALL_KV:
        tier = rules.of_blocks(int(share * deployment.traffic.in_store.footprint_blocks))
        stored_blocks = trials.trial(Split(bare.replicas, (*bare.tiers, tier))).loads.stored_blocks
        points.append((float(tier.size_bytes), int(stored_blocks.sum()) / len(deployment.trace.ids)))
    planned = [(tier.size_bytes, plan.simulation.useful_block_hit_ratio) for tier in chosen.bought[-1:]]
    lines = [
        Line("One tier under LRU", points, "sampled", COLORS[0]),
        _level("No limit", plan.simulation.unlimited_block_hit_ratio, [size for size, _ in points]),
        Line("This plan", planned, "marks", _PLAN_COLOR),
    ]
    size_axis = Axis("Size in each host", lambda size: format_size(round(size)), log_base=2)
    return _chart("Hit rate by size", "Beside the GPUs' own cache. Every dot is a replay.", size_axis, _HIT_AXIS, lines)


def _latency(trials: Trials, chosen: Split, baseline: Split) -> Chart:
    shares = np.linspace(0.005, 0.995, 100)
    lines = []
    for name, split, color in (("Nothing bought", baseline, GREY), ("This plan", chosen, _PLAN_COLOR)):
        ttft_s = np.quantile(trials.trial(split).times.first_token_s, shares)
        label = f"{name}, {counted(split.replicas * trials.deployment.tp, 'GPU')}"
        lines.append(Line(label, list(zip(ttft_s.tolist(), shares.tolist(), strict=True)), color=color))
    axes = Axis("TTFT", _plain_seconds, log_base=10), Axis("Requests", _HIT_AXIS.label)
    return _chart("Time to the first token", "The share of requests that are answered within a time.", *axes, lines)


def _hits_by_time(trials: Trials, chosen: Split) -> Chart:
    trace = trials.deployment.trace
    slices = np.arange(trace.requests) * _TIME_SLICES // trace.requests
    unit, unit_s = ("Hours", 3600) if trace.duration_s > 3 * 3600 else ("Minutes", 60)
    blocks = np.bincount(slices, np.diff(trace.starts))
    times = np.bincount(slices, trace.arrival_s)[blocks > 0] / np.bincount(slices)[blocks > 0] / unit_s
    planned = trials.trial(chosen).loads.useful_blocks
    lines = []
    for name, hits, color in (("No limit", unlimited_hits(trials), GREY), ("This plan", planned, _PLAN_COLOR)):
        shares = np.bincount(slices, hits)[blocks > 0] / blocks[blocks > 0]
        lines.append(Line(name, list(zip(times.tolist(), shares.tolist(), strict=True)), color=color))
    caption = "If it still rises at the end, plan with a longer trace."
    return _chart("Hit rate through the trace", caption, Axis(unit), _HIT_AXIS, lines)


def _load_or_compute(deployment: Deployment, plan: Plan) -> Chart:
    tokens = np.unique(np.geomspace(1, deployment.trace.input_tokens.max(), 60).astype(np.int64))
    curves = [("Prefill", deployment.speeds.prefill_s(tokens), GREY)]
    curves += [(TIER_TITLES[name], deployment.load_s(name, tokens), _TIER_COLORS[name]) for name in plan.break_even]
    lines = [Line(name, list(zip(tokens.tolist(), s.tolist(), strict=True)), color=color) for name, s, color in curves]
    axes = Axis("Tokens in the prefix", format_amount, log_base=10), Axis("Time", _plain_seconds, log_base=10)
    return _chart("Load or recompute", "A tier pays where its line is below that of prefill.", *axes, lines)


def _plain_seconds(seconds: float) -> str:
    """Powers of ten stay round, as they would not in minutes."""
    return format_seconds(seconds) if seconds < 1 else f"{format_amount(seconds)} s"
