"""Decides how much of each hit is loaded, and follows those loads to their end."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.request import Request

from ucm.base.arrays import Bytes
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.lookups import Lookups
from ucm.connectors.vllm.messages import LoadJob, LoadReport, Plan
from ucm.connectors.vllm.saves import Saves
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.tracked import Requests, Tracked
from ucm.store.books.index import TIER_NAMES
from ucm.store.cost import CostModel
from ucm.store.match import Match

_MAX_FAILED_LOADS = 2  # for one request. A second try gets the blocks before a damaged one.
_AWAIT_SAVE_S = 1.0  # how long a request waits for a save in flight that would lengthen its hit


@dataclass
class Hit:
    request_id: str
    start_token: int
    tiers: Bytes  # of the blocks to load
    is_async: bool
    stored_tokens: int
    declined_tokens: int
    reports: list[LoadReport] = field(default_factory=list)


@dataclass
class Loads:
    manager: KVCacheManager
    requests: Requests
    shards: Shards
    saves: Saves
    cost: CostModel
    counts: Counter[str]
    mode: str | None  # None for an engine that only saves
    lookups: Lookups = field(default_factory=Lookups)
    offered: Hit | None = None  # vLLM admits it before it asks for the next, or it has no room
    running: dict[str, Hit] = field(default_factory=dict)
    _unsent: list[LoadJob] = field(default_factory=list)

    def offer(self, request: Request, local_tokens: int) -> tuple[int | None, bool]:
        """Tokens to load beyond vLLM's own hit, or None for "ask again"; and whether the load is asynchronous."""
        tracked, size = self.requests[request.request_id], self.shards.hit_tokens
        if self.requests.awaits_weights(tracked):
            return None, False
        if self._builds_on_unverified(request, local_tokens) or (match := self._look_up(tracked)) is None:
            return None, False
        may_load = self.mode and tracked.failed_loads < _MAX_FAILED_LOADS and not request.skip_reading_prefix_cache
        # The last token is always computed, for its logits.
        rest = match.between(local_tokens // size, (request.num_tokens - 1) // size if may_load else 0)
        blocks = self.cost.blocks_to_load(rest, local_tokens)
        # A layer-wise load gives the first token sooner, but its whole batch waits with it.
        is_async = blocks > 0 and (self.mode == "async" or (self.mode == "auto" and len(self.requests) > 1))
        sizes = match.blocks * size, (rest.blocks - blocks) * size
        self.offered = Hit(request.request_id, local_tokens, rest.tiers[:blocks], is_async, *sizes)
        return blocks * size, is_async

    def admit(self, request: Request, owned: KVCacheBlocks, tokens: int) -> None:
        if not self.offered or self.offered.request_id != request.request_id:
            return  # vLLM calls again after an asynchronous load
        hit, self.offered, tracked = self.offered, None, self.requests[request.request_id]
        tracked.saved_tokens, tracked.lookup, tracked.awaits_save_until = hit.stored_tokens, None, None
        if self.requests.lookahead_tokens:  # vLLM's own hashes do not say which tokens its draft layers read ahead
            tracked.saved_tokens = max(tracked.saved_tokens, hit.start_token)
        self.counts["declined_tokens"] += hit.declined_tokens
        if tokens:
            assert tracked.chain is not None
            hit.tiers = hit.tiers[: tokens // self.shards.hit_tokens]
            groups = tracked.blocks(owned, self.shards.block_tokens, range(hit.start_token, hit.start_token + tokens))
            self._unsent.append(LoadJob(request.request_id, groups, tokens, hit.is_async, tracked.chain.origin))
            self.running[request.request_id] = hit

    def write_into(self, plan: Plan) -> None:
        plan.loads, self._unsent, self.offered = self._unsent, [], None

    def take_report(self, report: LoadReport) -> None:
        hit = self.running[report.request_id]
        hit.reports.append(report)
        if len(hit.reports) == self.shards.workers:
            self._end(self.running.pop(report.request_id))

    def tokens_by_tier(self, tiers: Bytes) -> dict[int, int]:
        """Blocks before a window need not be stored, and count with the slowest."""
        found, blocks = np.unique(np.where(tiers, tiers, tiers.max(initial=0)), return_counts=True)
        return {int(tier): int(count) * self.shards.hit_tokens for tier, count in zip(found, blocks, strict=True)}

    def forget_locally(self, request_id: str, start_token: int) -> None:
        """vLLM's prefix cache would go on offering a failed layer-wise load's blocks, and those computed on them."""
        page_ids = self.manager.get_block_ids(request_id)[0]
        self.manager.block_pool.evict_blocks(set(page_ids[start_token // self.shards.hit_tokens :]))

    def _builds_on_unverified(self, request: Request, local_tokens: int) -> bool:
        """vLLM offers a layer-wise load's blocks to other requests before they have arrived."""
        for job in self._unsent:
            start = self.running[job.request_id].start_token
            if not job.is_async and local_tokens > start:
                block, loader = start // self.shards.hit_tokens, self.requests[job.request_id].request
                if request.block_hashes[block] == loader.block_hashes[block]:
                    return True
        return False

    def _look_up(self, tracked: Tracked) -> Match | None:
        chain, size = self.requests.sound_chain(tracked), self.shards.hit_tokens
        if not chain or not (end := chain.named_tokens // size * size):
            return Match.empty()
        if tracked.lookup is None or tracked.lookup.is_old:
            keys = {group: chain.keys(end, tokens) for group, tokens in self.shards.block_tokens.items()}
            is_counted, tracked.was_counted = not tracked.was_counted, True
            tracked.lookup = self.lookups.start(lambda: self.shards.look_up(keys, is_counted))
        match = tracked.lookup.result()
        if match and (next_end := (match.blocks + 1) * size) <= end and self._awaits_save(tracked, chain, next_end):
            tracked.lookup = None
            return None
        return match

    def _awaits_save(self, tracked: Tracked, chain: Chain, end_token: int) -> bool:
        """The next turn of a conversation may come before the last one is stored."""
        group, tokens = next(iter(self.shards.block_tokens.items()))
        if not self.saves.will_store(group, chain.keys(end_token, tokens)[-1]):
            return False
        tracked.awaits_save_until = tracked.awaits_save_until or time.monotonic() + _AWAIT_SAVE_S
        return time.monotonic() < tracked.awaits_save_until

    def _end(self, hit: Hit) -> None:
        size, intact_tokens = self.shards.hit_tokens, min(report.intact_tokens for report in hit.reports)
        for tier, tokens in self.tokens_by_tier(hit.tiers[: intact_tokens // size]).items():
            self.counts[f"loaded_tokens_{TIER_NAMES[tier]}"] += tokens
        if samples_s := [report.seconds for report in hit.reports if report.seconds is not None]:
            self.cost.observe_load(hit.tiers, max(samples_s))
        tracked = self.requests.get(hit.request_id)
        if tracked and intact_tokens < len(hit.tiers) * size:
            self.counts["failed_loads"] += 1
            tracked.failed_loads += 1
            tracked.saved_tokens = hit.start_token + intact_tokens
            if not hit.is_async:
                self.forget_locally(hit.request_id, tracked.saved_tokens)
