"""Which part of each hit is loaded, and which is of use."""

from collections.abc import Mapping

import numpy as np

from ucm.planner.deployment import Deployment
from ucm.planner.traces.trace import Counts

_LEAST_GAIN_S = 0.05  # as in the store's cost model: a hit is loaded whole unless cutting it gains this much


class Loads:
    """Given each request's hit in each tier, fastest first. A block comes from the fastest tier that has it."""

    def __init__(self, deployment: Deployment, hit_blocks: Mapping[str, Counts]) -> None:
        trace, prefill_s = deployment.trace, deployment.speeds.prefill_s
        stride = max(1, deployment.stored.block_tokens // trace.block_tokens)
        self._deployment = deployment
        self.stored_blocks = self.useful_blocks = np.zeros_like(trace.full_blocks)
        reach: dict[str, Counts] = {}
        loading_s, gain_s, best_gain_s = (np.zeros(trace.requests) for _ in range(3))
        for tier, blocks in hit_blocks.items():
            faster = self.stored_blocks
            reach[tier] = self.stored_blocks = np.maximum(faster, deployment.traffic.usable(blocks) // stride * stride)
            if tier != "gpu":
                loading_s = loading_s + deployment.load_s(tier, (reach[tier] - faster) * trace.block_tokens)
            gain_s = deployment.cold_s - prefill_s(trace.input_tokens, self._tokens(reach[tier])) - loading_s
            self.useful_blocks = np.where(gain_s > best_gain_s, reach[tier], self.useful_blocks)
            best_gain_s = np.maximum(best_gain_s, gain_s)
        self.hit_blocks = np.where(best_gain_s - gain_s < _LEAST_GAIN_S, self.stored_blocks, self.useful_blocks)

        self.blocks_by_tier: dict[str, Counts] = {}
        faster = np.zeros_like(self.hit_blocks)
        for tier, blocks in reach.items():
            self.blocks_by_tier[tier] = np.minimum(blocks, self.hit_blocks) - faster
            faster = faster + self.blocks_by_tier[tier]
        self.new_tokens = np.maximum(trace.input_tokens - self._tokens(self.hit_blocks), 1)
        self.prefill_s = prefill_s(trace.input_tokens, self._tokens(self.hit_blocks))
        # How long each request keeps the GPUs' links ("host"), the drives and the remote busy.
        self.read_s = {tier: deployment.read_s(tier, self._tokens_from(tier)) for tier in ("disk", "remote")}
        self.read_s["host"] = deployment.read_s("host", self._tokens_from("host", "disk", "remote"))
        waits_s = [latency_s * (self._tokens_from(tier) > 0) for tier, latency_s in deployment.latency_s.items()]
        self.latency_s = np.max(waits_s, axis=0)

    def _tokens(self, blocks: Counts) -> Counts:
        """The last token is always computed, for its logits."""
        trace = self._deployment.trace
        return np.minimum(blocks * trace.block_tokens, np.maximum(trace.input_tokens - 1, 0))

    def _tokens_from(self, *tiers: str) -> Counts:
        nothing = np.zeros_like(self.hit_blocks)
        blocks = sum((self.blocks_by_tier.get(tier, nothing) for tier in tiers), nothing)
        return blocks * self._deployment.trace.block_tokens
