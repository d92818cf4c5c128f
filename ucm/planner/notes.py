"""What a reader must know before trusting a simulation or a plan."""

from collections.abc import Iterator

import numpy as np

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_amount, format_rate, format_seconds
from ucm.planner.costs import lasting_bytes_per_day
from ucm.planner.deployment import Deployment
from ucm.planner.plan import Plan
from ucm.planner.simulation import DAY_S, Simulation
from ucm.planner.tiers import TIER_TITLES, Replays

_TOO_FEW_REQUESTS = 1000
_TURNOVERS_FOR_STEADY_STATE = 3


def simulation_notes(deployment: Deployment, replays: Replays, result: Simulation) -> list[str]:
    return [*_trace_limits(deployment, replays, result), *_deployment_limits(deployment, result)]


def _trace_limits(deployment: Deployment, replays: Replays, result: Simulation) -> Iterator[str]:
    trace, blocks = replays.trace, np.diff(replays.trace.starts)
    if not trace.duration_s:
        yield "All requests come at once, so figures by the day and the drives' wear are unknown, and count as 0."
    elif trace.duration_s < DAY_S:
        yield (
            f"The trace covers {format_seconds(trace.duration_s)}. It cannot show reuse after longer pauses, "
            "and figures by the day assume this load around the clock."
        )
    if trace.requests < _TOO_FEW_REQUESTS:
        yield f"With only {trace.requests:,} requests, the percentiles are rough."
    half = trace.requests // 2
    if blocks[:half].any() and blocks[half:].any():
        early, late = (
            replays.reusable_blocks[part].sum() / blocks[part].sum() for part in (np.s_[:half], np.s_[half:])
        )
        yield (
            f"The cache starts empty, and that cold start is in every figure: with no limit on size, the first half "
            f"of the requests would hit {early:.1%} of their blocks and the second half {late:.1%}."
        )
    footprint = format_size(replays.footprint_blocks * deployment.block_bytes)
    yield f"All the trace's KV is {footprint}. More than that buys nothing here, though it may on longer traffic."
    for name, tier in result.tiers.items():
        if tier.capacity_blocks * _TURNOVERS_FOR_STEADY_STATE > replays.footprint_blocks > tier.capacity_blocks:
            yield f"{TIER_TITLES[name]} spends much of the trace filling. A longer trace would size it better."


def _deployment_limits(deployment: Deployment, result: Simulation) -> Iterator[str]:
    model = deployment.model
    yield from model.notes
    if model.max_tokens and (longer := int((deployment.trace.input_tokens > model.max_tokens).sum())):
        yield f"{longer:,} prompts exceed the model's context of {model.max_tokens:,} tokens, and count anyway."
    if model.weight_bytes is None:
        yield "The size of the weights is unknown, so no GPU memory is taken to be free. See --tp and --max-gpu-size."
    if deployment.free_gpu_bytes <= 0:
        yield f"The weights do not fit in {deployment.tp} x {deployment.accelerator.name}. Raise --tp."
    if duration_s := deployment.trace.duration_s:
        busy_gpus = (deployment.cold_s.sum() * deployment.tp - result.gpu_hours_saved * 3600) / duration_s
        if busy_gpus > deployment.tp:
            yield (
                f"The remaining prefill keeps {format_amount(busy_gpus)} GPUs busy; an engine has {deployment.tp}. "
                "The TTFT figures assume enough engines that no request queues, all sharing these tiers."
            )
    if disk := result.tiers.get("disk"):
        needed, rate = disk.written_bytes_per_day / DAY_S, deployment.hardware.disk_write_bytes_per_s
        if needed > rate:
            yield (
                f"NVMe would be written at {format_rate(needed)}, and the drives take {format_rate(rate)}. "
                "The store would drop saves and hit less. Add drives, or set --disk-write-budget."
            )


def plan_notes(deployment: Deployment, plan: Plan) -> Iterator[str]:
    hardware = deployment.hardware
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
        elif name in plan.simulation.tiers and break_even.from_tokens > np.median(deployment.trace.input_tokens) / 2:
            yield (
                f"{TIER_TITLES[name]} beats prefill only from {break_even.from_tokens:,} tokens. "
                "Shorter hits count in the hit rate, but are computed anew and save no time."
            )
    if plan.gpu_size:
        yield "The GPU tier is the engine's own prefix cache. Leave it that much room."
    if plan.monthly_cost > plan.monthly_gpu_saving and deployment.trace.duration_s:
        yield "At this load the tiers cost more than the GPU time that they save; what they buy is latency."
