"""What a split does for a trace: hits, misses, time to the first token, and the load on each tier."""

from dataclasses import dataclass

import numpy as np

from ucm.planner.fleet import Fleet
from ucm.planner.loads import Loads
from ucm.planner.tiers import TIERS, Tier
from ucm.planner.traces.trace import Counts, Floats
from ucm.planner.trial import Split, Trial, Trials

_PERCENTILES = (50, 90, 99)
_SPREAD = ("none", "under 25%", "25 to 50%", "50 to 75%", "75% or more")

Percentiles = dict[str, float]


@dataclass(frozen=True)
class TierResult:
    """The size and the capacity are of one copy, and the rest of all copies together."""

    size_bytes: int
    capacity_blocks: int
    copies: int
    policy: str
    hit_blocks: int  # those that no faster tier had
    block_hit_ratio: float
    requests_served: int
    written_bytes: int
    written_bytes_per_day: int
    refused_bytes: int  # by the write budget
    switches: list[tuple[int, str]]


@dataclass(frozen=True)
class Simulation:
    fleet: Fleet
    block_hit_ratio: float
    useful_block_hit_ratio: float
    token_hit_ratio: float
    unlimited_block_hit_ratio: float
    hit_blocks: int
    total_blocks: int
    tiers: dict[str, TierResult]
    busy_shares: dict[str, float]
    missed_blocks: dict[str, int]
    requests_by_hit_share: dict[str, int]
    uncached_tokens: Percentiles
    ttft_s: Percentiles
    ttft_without_queues_s: Percentiles
    ttft_without_cache_s: Percentiles
    token_gap_s: Percentiles
    gpu_hours_saved: float  # of prefill, over the trace
    gpu_hours_saved_per_day: float


def simulate(trials: Trials, split: Split) -> Simulation:
    deployment, trace, trial = trials.deployment, trials.deployment.trace, trials.trial(split)
    hits, total = trial.loads.hit_blocks, len(trace.ids)
    saved_hours = float((deployment.cold_s - trial.loads.prefill_s).sum()) * deployment.tp / 3600
    hit, stored, reusable = (int(each.sum()) for each in (hits, trial.loads.stored_blocks, unlimited_hits(trials)))
    missed = {
        "first_seen": int(trace.full_blocks.sum()) - reusable,
        "not_kept": reusable - stored,
        "partly_filled": total - int(trace.full_blocks.sum()),
    }
    if stored > hit:
        missed["slower_than_computing"] = stored - hit
    return Simulation(
        fleet=trial.routes.fleet,
        block_hit_ratio=hit / total,
        useful_block_hit_ratio=trial.figures.useful_block_hit_ratio,
        token_hit_ratio=hit * trace.block_tokens / int(trace.input_tokens.sum()),
        unlimited_block_hit_ratio=reusable / total,
        hit_blocks=hit,
        total_blocks=total,
        tiers={tier.name: _tier_result(trial, tier) for tier in split.tiers},
        busy_shares=trial.figures.busy_shares,
        missed_blocks=missed,
        requests_by_hit_share=_spread(hits / np.maximum(np.diff(trace.starts), 1)),
        uncached_tokens=percentiles(trace.input_tokens - hits * trace.block_tokens),
        ttft_s=percentiles(trial.times.first_token_s),
        ttft_without_queues_s=percentiles(trial.unqueued.first_token_s),
        ttft_without_cache_s=percentiles(trials.trial(split.without(*TIERS)).times.first_token_s),
        token_gap_s=token_gaps(trial),
        gpu_hours_saved=saved_hours,
        gpu_hours_saved_per_day=deployment.per_day(saved_hours),
    )


def unlimited_hits(trials: Trials) -> Counts:
    """In one cache that never evicts and takes no time."""
    return Loads(trials.deployment, {"gpu": trials.deployment.traffic.in_store.reusable_blocks}).hit_blocks


def percentiles(values: Floats | Counts) -> Percentiles:
    return {f"p{rank}": float(np.percentile(values, rank)) if len(values) else 0.0 for rank in _PERCENTILES}


def token_gaps(trial: Trial) -> Percentiles:
    return percentiles(trial.times.token_gap_s[trial.deployment.trace.output_tokens > 1])


def _tier_result(trial: Trial, tier: Tier) -> TierResult:
    deployment, replay, served_blocks = (
        trial.deployment,
        trial.replays[tier.name],
        trial.loads.blocks_by_tier[tier.name],
    )
    written_bytes = round(trial.written_bytes(tier.name).sum())
    return TierResult(
        size_bytes=tier.size_bytes,
        capacity_blocks=tier.cache.capacity_blocks,
        copies=trial.routes.fleet.copies(tier.name),
        policy=tier.cache.policy,
        hit_blocks=int(served_blocks.sum()),
        block_hit_ratio=int(served_blocks.sum()) / len(deployment.trace.ids),
        requests_served=int(np.count_nonzero(served_blocks)),
        written_bytes=written_bytes,
        written_bytes_per_day=round(deployment.per_day(written_bytes)),
        refused_bytes=int(replay.refused_blocks) * deployment.block_bytes,
        switches=list(replay.switches),
    )


def _spread(hit_shares: Floats) -> dict[str, int]:
    bands = np.where(hit_shares > 0, np.minimum(1 + (4 * hit_shares).astype(np.int64), 4), 0)
    return dict(zip(_SPREAD, np.bincount(bands, minlength=len(_SPREAD)).tolist(), strict=True))
