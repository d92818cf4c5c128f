"""The tiers of a simulated store. Each replica has a GPU tier, each host its memory and drives, and all one remote."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from ucm.base.sizes import MIB
from ucm.planner.replay import Cache

TIERS = ("gpu", "host", "disk", "remote")  # fastest first
STORE_TIERS = TIERS[1:]
TIER_TITLES = {"gpu": "GPU memory", "host": "Host memory", "disk": "NVMe", "remote": "Remote"}

# A disk keeps four regions in turnover, each of 1/32 of its size up to 256 MiB. The rest has room for its index, and
# for dead blocks in regions that are not yet reclaimed.
_TURNOVER_SHARE, _MOST_TURNOVER_BYTES = Fraction(4, 32), Fraction(4 * 256 * MIB)
_LIVE_SHARE = Fraction(85, 100)


@dataclass(frozen=True)
class Tier:
    name: str
    size_bytes: int  # of each copy
    cache: Cache

    def as_lru(self) -> "Tier":
        """Its replay is tens of times quicker, and hits about as much."""
        return replace(self, cache=replace(self.cache, policy="lru", target_tokens=0))


@dataclass(frozen=True)
class TierRules:
    """How a tier of any size behaves."""

    name: str
    block_bytes: int
    policy: str
    target_tokens: int = 0
    write_budget_bytes: int = 0  # a day

    def of_size(self, size_bytes: int) -> Tier:
        live_bytes = Fraction(size_bytes)
        if self.name == "disk":
            live_bytes = (live_bytes - min(live_bytes * _TURNOVER_SHARE, _MOST_TURNOVER_BYTES)) * _LIVE_SHARE
        blocks = live_bytes // self.block_bytes
        budget_blocks = self.write_budget_bytes and max(1, self.write_budget_bytes // self.block_bytes)
        target_tokens = self.target_tokens if self.policy == "t-lru" else 0
        return Tier(self.name, size_bytes, Cache(blocks, self.policy, target_tokens, budget_blocks, self.name == "gpu"))

    def of_blocks(self, blocks: int) -> Tier:
        size_bytes = Fraction(blocks * self.block_bytes)
        if self.name == "disk":
            size_bytes /= _LIVE_SHARE
            size_bytes = min(size_bytes / (1 - _TURNOVER_SHARE), size_bytes + _MOST_TURNOVER_BYTES)
        return self.of_size(math.ceil(size_bytes))
