"""What a set of tiers does for a trace: hits, misses, time to the first token and bytes written."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ucm.planner.deployment import Deployment
from ucm.planner.tiers import Replays, Tier
from ucm.planner.traces.trace import Counts, Floats, Trace

DAY_S = 86_400

_PERCENTILES = (50, 90, 99)
_SPREAD = ("none", "under 25%", "25 to 50%", "50 to 75%", "75% or more")

Percentiles = dict[str, float]


@dataclass(frozen=True)
class TierResult:
    size_bytes: int
    capacity_blocks: int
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
    block_hit_ratio: float
    token_hit_ratio: float
    unlimited_block_hit_ratio: float
    hit_blocks: int
    total_blocks: int
    tiers: dict[str, TierResult]
    missed_blocks: dict[str, int]
    requests_by_hit_share: dict[str, int]
    uncached_tokens: Percentiles
    ttft_s: Percentiles
    ttft_without_cache_s: Percentiles
    gpu_hours_saved: float  # over the trace
    gpu_hours_saved_per_day: float


def reach_blocks(replays: Replays, tiers: Sequence[Tier]) -> dict[str, Counts]:
    """For each tier, fastest first, each request's longest hit in it or in a faster one."""
    replays.run(tier.cache for tier in tiers)
    reach, longest = {}, np.zeros_like(replays.trace.full_blocks)
    for tier in tiers:
        reach[tier.name] = longest = np.maximum(longest, replays[tier.cache].hit_blocks)
    return reach


def longest_hits(trace: Trace, reach: dict[str, Counts]) -> Counts:
    return next(reversed(reach.values()), np.zeros_like(trace.full_blocks))


def per_day(trace: Trace, amount: float) -> float:
    """0 for a trace whose requests all come at once, which tells no rate."""
    return amount * DAY_S / trace.duration_s if trace.duration_s >= 1e-3 else 0.0


def simulate(deployment: Deployment, replays: Replays, tiers: Sequence[Tier]) -> Simulation:
    trace, reach = replays.trace, reach_blocks(replays, tiers)
    hits, total = longest_hits(trace, reach), len(trace.ids)
    results, faster = {}, np.zeros_like(hits)
    for tier in tiers:
        results[tier.name] = _tier_result(deployment, replays, tier, reach[tier.name] - faster)
        faster = reach[tier.name]
    ttft_s, computing_s = deployment.first_token_s(reach)
    saved_hours = float((deployment.cold_s - computing_s).sum()) * deployment.tp / 3600
    hit, reusable = int(hits.sum()), int(replays.reusable_blocks.sum())
    return Simulation(
        block_hit_ratio=hit / total,
        token_hit_ratio=hit * trace.block_tokens / int(trace.input_tokens.sum()),
        unlimited_block_hit_ratio=reusable / total,
        hit_blocks=hit,
        total_blocks=total,
        tiers=results,
        missed_blocks={
            "first_seen": replays.footprint_blocks,
            "not_kept": reusable - hit,
            "partly_filled": total - int(trace.full_blocks.sum()),
        },
        requests_by_hit_share=_spread(hits / np.maximum(np.diff(trace.starts), 1)),
        uncached_tokens=percentiles(trace.input_tokens - hits * trace.block_tokens),
        ttft_s=percentiles(ttft_s),
        ttft_without_cache_s=percentiles(deployment.first_token_s({})[0]),
        gpu_hours_saved=saved_hours,
        gpu_hours_saved_per_day=per_day(trace, saved_hours),
    )


def percentiles(values: Floats | Counts) -> Percentiles:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES}


def _tier_result(deployment: Deployment, replays: Replays, tier: Tier, served_blocks: Counts) -> TierResult:
    replay = replays[tier.cache]
    written_bytes = int(replay.written_blocks) * deployment.block_bytes
    return TierResult(
        size_bytes=tier.size_bytes,
        capacity_blocks=tier.cache.capacity_blocks,
        policy=tier.cache.policy,
        hit_blocks=int(served_blocks.sum()),
        block_hit_ratio=int(served_blocks.sum()) / len(replays.trace.ids),
        requests_served=int(np.count_nonzero(served_blocks)),
        written_bytes=written_bytes,
        written_bytes_per_day=round(per_day(replays.trace, written_bytes)),
        refused_bytes=int(replay.refused_blocks) * deployment.block_bytes,
        switches=list(replay.switches),
    )


def _spread(hit_shares: Floats) -> dict[str, int]:
    bands = np.where(hit_shares > 0, np.minimum(1 + (4 * hit_shares).astype(np.int64), 4), 0)
    return dict(zip(_SPREAD, np.bincount(bands, minlength=len(_SPREAD)).tolist(), strict=True))
