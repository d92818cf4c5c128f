"""What a store counts and reports."""

import threading
from dataclasses import dataclass, field

from ucm.base.family import Family
from ucm.base.misses import Cause

MISS_CAUSES = tuple(cause.label for cause in Cause)

COUNTERS = (
    "lookup_blocks",
    "lookup_hit_blocks",
    *(f"loaded_{unit}_{tier}" for unit in ("blocks", "tokens", "bytes") for tier in ("gpu", "host", "disk", "remote")),
    "declined_blocks",
    *(cause.counter for cause in Cause),
    *(f"bypassed_requests_{why}" for why in ("hook", "patch", "training", "change", "argument", "length")),
    "skipped_blocks_unknown_weights",
    "skipped_blocks_old_kv",
    "promoted_blocks",
    "failed_loads",
    "load_timeouts",
    "damaged_blocks",
    "saved_blocks",
    "dropped_saves",
    "evicted_blocks_gpu",
    "evicted_blocks_host",
    "evicted_blocks_disk",
    "disk_bytes_written",
    "disk_blocks_moved",
    "disk_blocks_refused",
    "disk_blocks_over_budget",
    "disk_write_errors",
    "evicted_blocks_quota",
    "expired_blocks",
    "remote_bytes_written",
    "remote_blocks_dropped",
    "remote_errors",
    "daemon_errors",
)


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values = dict.fromkeys(COUNTERS, 0)

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._values[name] += amount

    def count_load(self, tier: str, family: Family, blocks: int) -> None:
        with self._lock:
            self._values["loaded_blocks_" + tier] += blocks
            self._values["loaded_tokens_" + tier] += blocks * family.block_tokens
            self._values["loaded_bytes_" + tier] += blocks * family.block_bytes

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._values)


@dataclass(frozen=True)
class TierStats:
    blocks: int
    used_bytes: int
    capacity_bytes: int


@dataclass(frozen=True)
class PolicyStats:
    """Of the blocks in one tier that are under one policy, since that was chosen."""

    policy: str
    requested_blocks: int
    hit_blocks: int  # in this tier, whether or not a faster one had them too
    ranking: str  # the policy that `auto` follows now; otherwise the same as `policy`
    switches: int
    shadow_hit_ratios: dict[str, float]  # of `auto`, lately: lru, hit-density, and half and twice the size


@dataclass(frozen=True)
class Usage:
    """What one salt has in this host's tiers. Remotes are left out."""

    blocks: int
    bytes_by_model: dict[str, int]
    bytes_by_tier: dict[str, int]
    ownerless_bytes: int  # of blocks that may be any salt's, and go with the next erasure


@dataclass(frozen=True)
class Stats:
    """A store at one moment. With several layer groups, each group's part counts as a block."""

    tiers: dict[str, TierStats]
    blocks: int
    bytes_by_model: dict[str, int]
    pinned_blocks: int  # by the user, or by a transfer in flight
    unreachable_bytes: int  # of blocks that no lookup finds, because an earlier one is gone
    index_bytes: int
    io_paths: dict[str, str]  # for each folder and GPU: the path in use, and why not a faster one
    counters: dict[str, int]
    queued: dict[str, int]  # transfers in flight, and what waits to be written
    fragmented_bytes: dict[str, int]  # for each tier: taken, but by no stored block
    policies: dict[str, PolicyStats] = field(default_factory=dict)  # by tier, or TIER/POLICY for a tenant's or model's
