"""The plots of a plan's report."""

from typing import NamedTuple

import numpy as np

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_amount, format_seconds
from ucm.planner.deployment import Deployment
from ucm.planner.search import Found, Split
from ucm.planner.simulation import longest_hits, reach_blocks
from ucm.planner.tiers import TIER_TITLES, Replays
from ucm.report.plot import COLORS, GREY, Axis, Line, line_plot

_TIER_COLORS = {"gpu": COLORS[3], "host": COLORS[0], "disk": COLORS[2]}
_PLAN_COLOR = COLORS[1]
_TIME_SLICES = 24
_HIT_AXIS = Axis("Blocks hit", lambda share: f"{100 * share:.3g}%")


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


def plan_charts(deployment: Deployment, replays: Replays, found: Found) -> list[Chart]:
    return [
        _hits_by_size(replays, found),
        _frontier(found),
        _latency(deployment, replays, found.chosen),
        _hits_by_time(replays, found.chosen),
        _load_or_compute(deployment),
    ]


def _chart(title: str, caption: str, x_axis: Axis, y_axis: Axis, lines: list[Line]) -> Chart:
    return Chart(title, caption, line_plot(title, x_axis, y_axis, lines))


def _level(name: str, height: float | None, across: list[float], color: str = GREY) -> Line:
    return Line(name, [(min(across), height), (max(across), height)] if across and height else [], "dashed", color)


def _hits_by_size(replays: Replays, found: Found) -> Chart:
    curves: dict[str, set[tuple[float, float]]] = {name: set() for name in TIER_TITLES}
    for split in found.tried:
        if len(split.tiers) == 1:
            curves[split.tiers[0].name].add((split.tiers[0].size_bytes, split.block_hit_ratio))
    sizes = [size for curve in curves.values() for size, _ in curve]
    lines = [Line(TIER_TITLES[name], sorted(curve), "sampled", _TIER_COLORS[name]) for name, curve in curves.items()]
    lines.append(_level("No limit", int(replays.reusable_blocks.sum()) / len(replays.trace.ids), sizes))
    chosen = [(tier.size_bytes, found.chosen.block_hit_ratio) for tier in found.chosen.tiers[-1:]]
    lines.append(Line("This plan", chosen, "marks", _PLAN_COLOR))
    size_axis = Axis("Size of the tier", lambda size: format_size(round(size)), log_base=2)
    return _chart("Hit rate by size", "Each tier by itself. Every dot is a replay.", size_axis, _HIT_AXIS, lines)


def _frontier(found: Found) -> Chart:
    by_time = found.target.ttft_p90_s is not None

    def point(split: Split) -> tuple[float, float]:
        return split.monthly_cost, split.ttft_p90_s if by_time else split.block_hit_ratio

    front: list[tuple[float, float]] = []
    for cost, figure in sorted(map(point, found.tried)):
        # A gain of under half a percent would only stretch the axis.
        if not front or (figure < front[-1][1] * 0.995 if by_time else figure > front[-1][1] * 1.005):
            front.append((cost, figure))
    front = sorted({*front, point(found.chosen)})
    costs = [cost for cost, _ in front if cost > 0]
    lines = [
        Line("Best for the money", front, "sampled"),
        _level("Target", found.target.ttft_p90_s if by_time else found.target.block_hit_ratio, costs),
        Line("This plan", [point(found.chosen)], "marks", _PLAN_COLOR),
    ]
    cost_axis = Axis("Cost a month", lambda cost: f"${format_amount(cost)}", log_base=10)
    y_axis = Axis("P90 TTFT", format_seconds) if by_time else _HIT_AXIS
    return _chart("What more money buys", "The splits that no cheaper one matches.", cost_axis, y_axis, lines)


def _latency(deployment: Deployment, replays: Replays, chosen: Split) -> Chart:
    shares = np.linspace(0.005, 0.995, 100)
    lines = []
    for name, tiers, color in (("No cache", (), GREY), ("This plan", chosen.tiers, _PLAN_COLOR)):
        ttft_s = np.quantile(deployment.first_token_s(reach_blocks(replays, tiers))[0], shares)
        lines.append(Line(name, list(zip(ttft_s.tolist(), shares.tolist(), strict=True)), color=color))
    axes = Axis("TTFT", _plain_seconds, log_base=10), Axis("Requests", _HIT_AXIS.label)
    return _chart("Time to the first token", "The share of requests that are answered within a time.", *axes, lines)


def _hits_by_time(replays: Replays, chosen: Split) -> Chart:
    trace = replays.trace
    slices = np.arange(trace.requests) * _TIME_SLICES // trace.requests
    unit, unit_s = ("Hours", 3600) if trace.duration_s > 3 * 3600 else ("Minutes", 60)
    blocks = np.bincount(slices, np.diff(trace.starts))
    times = np.bincount(slices, trace.arrival_s)[blocks > 0] / np.bincount(slices)[blocks > 0] / unit_s
    planned = longest_hits(trace, reach_blocks(replays, chosen.tiers))
    lines = []
    for name, hits, color in (("No limit", replays.reusable_blocks, GREY), ("This plan", planned, _PLAN_COLOR)):
        shares = np.bincount(slices, hits)[blocks > 0] / blocks[blocks > 0]
        lines.append(Line(name, list(zip(times.tolist(), shares.tolist(), strict=True)), color=color))
    caption = "If it still rises at the end, plan with a longer trace."
    return _chart("Hit rate through the trace", caption, Axis(unit), _HIT_AXIS, lines)


def _load_or_compute(deployment: Deployment) -> Chart:
    tokens = np.unique(np.geomspace(1, deployment.trace.input_tokens.max(), 60).astype(np.int64))
    curves = [("Prefill", deployment.prefill_s(tokens), GREY)]
    curves += [(TIER_TITLES[name], deployment.load_s(name, tokens), _TIER_COLORS[name]) for name in ("host", "disk")]
    lines = [Line(name, list(zip(tokens.tolist(), s.tolist(), strict=True)), color=color) for name, s, color in curves]
    axes = Axis("Tokens in the prefix", format_amount, log_base=10), Axis("Time", _plain_seconds, log_base=10)
    return _chart("Load or recompute", "A tier pays where its line is below that of prefill.", *axes, lines)


def _plain_seconds(seconds: float) -> str:
    """Powers of ten stay round, as they would not in minutes."""
    return format_seconds(seconds) if seconds < 1 else f"{format_amount(seconds)} s"
