"""What a reader must know before trusting a simulation or a plan."""

from collections.abc import Iterator

import numpy as np

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_seconds
from ucm.planner.costs import lasting_bytes_per_day
from ucm.planner.deployment import DAY_S, Deployment
from ucm.planner.plan import Plan
from ucm.planner.simulation import Simulation
from ucm.planner.tiers import TIER_TITLES
from ucm.planner.trial import MOST_SLOWDOWN
from ucm.planner.verdict import counted

_TOO_FEW_REQUESTS = 1000
_TURNOVERS_FOR_STEADY_STATE = 3
_NOTABLE_SHARE = 0.005  # of all blocks
_NOTABLY_SLOWER = 1.1
_NEARLY_AS_FAST, _ROOM_IN_A_TARGET = 1.25, 1.01
_NEARLY_FULL = 0.8  # of a link's or a drive's time

_CARRIERS = {"host": "The GPUs' links", "disk": "The drives", "remote": "The remote's link"}
_REMEDIES = {
    "host": "Use a codec, or more replicas.",
    "disk": "Add drives, or set --disk-write-budget.",
    "remote": "Give it a faster link, or use a codec.",
}


def simulation_notes(deployment: Deployment, result: Simulation) -> list[str]:
    return [*_overloads(result), *_trace_limits(deployment, result), *_model_limits(deployment)]


def _overloads(result: Simulation) -> Iterator[str]:
    slowdown = result.ttft_s["p90"] / result.ttft_without_queues_s["p90"]
    if result.busy_shares["gpu"] > 1:
        yield (
            f"The trace is too much for {counted(result.fleet.replicas, 'replica')}: they would compute for "
            f"{result.busy_shares['gpu']:.0%} of its time, so the queues only grow. Raise --replicas."
        )
    elif slowdown > MOST_SLOWDOWN:
        yield f"Queueing makes the P90 first token {slowdown:,.1f} times as long as it would be otherwise."
    for name, carrier in _CARRIERS.items():
        if (share := result.busy_shares.get(name, 0)) > 1:
            yield (
                f"{carrier} would need {share:.0%} of the trace's time for these bytes. The store would drop saves "
                f"and hit less than is shown. {_REMEDIES[name]}"
            )
        elif share > _NEARLY_FULL:
            yield f"{carrier} would be busy {share:.0%} of the time, which leaves little for busier hours."


def _trace_limits(deployment: Deployment, result: Simulation) -> Iterator[str]:
    trace, traffic, blocks = deployment.trace, deployment.traffic, np.diff(deployment.trace.starts)
    reusable_blocks, footprint_blocks = traffic.in_store.reusable_blocks, traffic.in_store.footprint_blocks
    if not deployment.has_pace:
        yield "All requests come at once, so the load is unknown: nothing queues, wears out or saves a GPU."
    elif trace.duration_s < DAY_S:
        yield (
            f"The trace covers {format_seconds(trace.duration_s)}. It cannot show reuse after longer pauses, "
            "and figures by the day or month assume this load around the clock."
        )
    if trace.requests < _TOO_FEW_REQUESTS:
        yield f"With only {trace.requests:,} requests, the percentiles are rough."
    if trace.output_tokens.max() <= 1:
        yield "The trace has no answers' lengths, so the GPUs that decoding takes are not counted."
    half = trace.requests // 2
    if blocks[:half].any() and blocks[half:].any():
        early, late = (reusable_blocks[part].sum() / blocks[part].sum() for part in (np.s_[:half], np.s_[half:]))
        yield (
            f"The cache starts empty, and that cold start is in every figure: with no limit on size, the first half "
            f"of the requests would hit {early:.1%} of their blocks and the second half {late:.1%}."
        )
    returning = traffic.answer_blocks[list(traffic.continuations)].sum() / len(trace.ids)
    if not traffic.answers_return and returning >= _NOTABLE_SHARE:
        yield (
            f"Answers are saved, but taken never to hit. If your prompts repeat them token for token, up to "
            f"{returning:.1%} more of the blocks would; --answers-return counts those."
        )
    footprint = format_size(footprint_blocks * deployment.block_bytes)
    yield f"All the trace's KV is {footprint}. More than that buys nothing here, though it may on longer traffic."
    for name, tier in result.tiers.items():
        room_blocks = tier.capacity_blocks * tier.copies
        if name != "gpu" and room_blocks * _TURNOVERS_FOR_STEADY_STATE > footprint_blocks > room_blocks:
            yield f"{TIER_TITLES[name]} spends much of the trace filling. A longer trace would size it better."


def _model_limits(deployment: Deployment) -> Iterator[str]:
    model = deployment.model
    yield from model.notes
    if model.max_tokens and (longer := int((deployment.trace.input_tokens > model.max_tokens).sum())):
        yield f"{longer:,} prompts exceed the model's context of {model.max_tokens:,} tokens, and count anyway."
    if model.weight_bytes is None:
        yield "The size of the weights is unknown, so no GPU memory is taken to be free. See --tp and --max-gpu-size."
    if deployment.free_gpu_bytes <= 0:
        yield f"The weights do not fit in {deployment.tp} x {deployment.accelerator.name}. Raise --tp."


def plan_notes(deployment: Deployment, plan: Plan) -> Iterator[str]:
    hardware, result = deployment.hardware, plan.simulation
    if (on_fewer_s := plan.ttft_p90_on_fewer_s) and 1 < on_fewer_s / result.ttft_s["p90"] < _NEARLY_AS_FAST:
        yield (
            f"With one replica fewer, larger tiers would give a P90 first token of {format_seconds(on_fewer_s)}. "
            f"If that will do, plan with --ttft-target-s {on_fewer_s * _ROOM_IN_A_TARGET:.3g}."
        )
    for name, share in plan.overloaded.items():
        yield (
            f"{TIER_TITLES[name]} is left out. {_CARRIERS[name]} would need {share:.0%} of the trace's time for its "
            f"bytes. {_REMEDIES[name]}"
        )
    if plan.drive_life_years is not None and plan.drive_life_years < hardware.service_years:
        lasting = format_size(int(lasting_bytes_per_day(hardware, plan.disk_size))).replace(" ", "")
        yield (
            f"The drives wear out before their {hardware.service_years:g} years of service, and the cost includes "
            "their replacements. A smaller tier would save nothing, since it would wear out sooner. "
            f"With --disk-write-budget {lasting} they would last, and hit less."
        )
    for name, break_even in plan.break_even.items():
        if break_even.from_tokens is None:
            yield f"{TIER_TITLES[name]} is left out, because computing these prompts is faster than loading from it."
        elif name in result.tiers and break_even.from_tokens > np.median(deployment.trace.input_tokens) / 2:
            yield f"{TIER_TITLES[name]} beats prefill only from {break_even.from_tokens:,} tokens."
    tail_s, tail_before_s = result.ttft_s["p99"], plan.baseline.ttft_s["p99"]
    if tail_s > _NOTABLY_SLOWER * tail_before_s:
        yield (
            f"Fewer GPUs take bursts less well: the P99 first token takes {format_seconds(tail_s)}, "
            f"against {format_seconds(tail_before_s)} with nothing bought."
        )
    gap_s, gap_before_s = result.token_gap_s["p90"], plan.baseline.token_gap_s["p90"]
    if gap_s > _NOTABLY_SLOWER * gap_before_s:
        yield (
            f"Answers stream more slowly: at P90, a token takes {format_seconds(gap_s)}, "
            f"against {format_seconds(gap_before_s)} with nothing bought."
        )
    if plan.gpu_size:
        yield "The GPU tier is the engine's own prefix cache. It is free, and is there with nothing bought too."
    if "prefill_tokens_per_s" in deployment.derived and not hardware.prefill_times:
        yield "The GPUs' speed is worked out from nominal figures. Before a purchase, measure --prefill-times."
