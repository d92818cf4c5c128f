"""Decides how much of each hit is loaded, and follows those loads to their end."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from ucm.base.arrays import Bytes
from ucm.base.misses import Cause, Wording, token_marks
from ucm.connectors.vllm.documents.contexts import Contexts
from ucm.connectors.vllm.documents.reuse import Reuse
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.lookups import Lookups
from ucm.connectors.vllm.messages import LoadJob, LoadReport, Plan, Rebuild
from ucm.connectors.vllm.misses import missed_tokens
from ucm.connectors.vllm.overlap import Overlap
from ucm.connectors.vllm.saves import Saves
from ucm.connectors.vllm.shards import Found, HeldHit, Shards
from ucm.connectors.vllm.support import Traits
from ucm.connectors.vllm.tracked import Requests, Tracked
from ucm.reuse import chunks
from ucm.store.books.index import HOST, TIER_NAMES
from ucm.store.cost import CostModel
from ucm.store.match import Match

_MAX_FAILED_LOADS = 2  # for one request. A second try gets the blocks before a damaged one.
_AHEAD_REQUESTS = 2  # of the queue's next. Further back, a lookup would be old when its turn came.
_AWAIT_SAVE_S = 1.0  # how long a request waits for a save in flight that would lengthen its hit


@dataclass
class Hit:
    request_id: str
    start_token: int
    tiers: Bytes  # of the blocks to load
    stored_tokens: int
    declined_tokens: int
    found: Found
    held: HeldHit | None = None  # for a layer-wise load
    documents: list[chunks.Found] = field(default_factory=list)  # to rebuild the prompt from, behind those blocks
    reports: list[LoadReport] = field(default_factory=list)


@dataclass
class Loads:
    traits: Traits
    requests: Requests
    shards: Shards
    saves: Saves
    cost: CostModel
    overlap: Overlap
    counts: Counter[str]
    lookups: Lookups = field(default_factory=Lookups)
    reuse: Reuse | None = None
    contexts: Contexts | None = None
    offered: Hit | None = None  # vLLM admits it before it asks for the next, or it has no room
    running: dict[str, Hit] = field(default_factory=dict)
    prefill_saved_s: float = 0.0  # since the scheduler last took the figures
    _unsent: list[LoadJob] = field(default_factory=list)

    def offer(self, request: Request, local_tokens: int) -> tuple[int | None, bool]:
        """Tokens to load beyond vLLM's own hit, or None for "ask again"; and whether the load is asynchronous."""
        tracked, size = self.requests[request.request_id], self.shards.hit_tokens
        tracked.has_run = False
        self.requests.unasked.pop(request.request_id, None)
        was_preempted_in_load = request.request_id in self.running
        if self.requests.awaits_weights(tracked) or was_preempted_in_load:
            return None, False
        if self.contexts and self.requests.sound_chain(tracked) and not self.contexts.is_settled(tracked):
            return None, False
        if (found := self._look_up(tracked, local_tokens)) is None:
            return None, False
        first = local_tokens // size
        rest = found.match.between(first, self._loadable_tokens(tracked) // size)
        blocks = rest.blocks if tracked.stand_in else self.cost.blocks_to_load(rest, local_tokens)
        if self.contexts and tracked.stand_in and local_tokens + blocks * size < len(tracked.stand_in.placeholders):
            self.contexts.restore(tracked)
            return None, False
        sizes = found.match.blocks * size, (rest.blocks - blocks) * size
        hit = Hit(request.request_id, local_tokens, found.tiers_read(first, first + blocks), *sizes, found)
        if (documents := self.reuse.chunks_behind(tracked, local_tokens + blocks * size) if self.reuse else []) is None:
            return None, False
        if documents:
            hit.documents, self.offered = documents, hit
            return documents[-1].stop - local_tokens, True
        if blocks and not self._choose_mode(tracked, hit):
            return None, False
        if self.traits.state_groups:
            self._ask_for_state(request, found, local_tokens + blocks * size)
        self.offered = hit
        return blocks * size, blocks > 0 and hit.held is None

    def admit(self, request: Request, owned: KVCacheBlocks, tokens: int) -> None:
        if not self.offered or self.offered.request_id != request.request_id:
            return  # vLLM calls again after an asynchronous load
        hit, self.offered, tracked = self.offered, None, self.requests[request.request_id]
        tracked.saved_tokens, tracked.lookup, tracked.awaits_save_until = hit.stored_tokens, None, None
        if self.requests.lookahead_tokens:  # vLLM's own hashes do not say which tokens its draft layers read ahead
            tracked.saved_tokens = max(tracked.saved_tokens, hit.start_token)
        self.counts["declined_tokens"] += hit.declined_tokens
        if not tracked.was_admitted and tracked.chain and not tracked.stand_in:
            served_tokens = hit.start_token + tokens
            sizes = self.shards.hit_tokens, request.num_prompt_tokens, served_tokens, hit.declined_tokens
            self._count_misses(missed_tokens(hit.found, *sizes))
        tracked.was_admitted = True
        if tokens and hit.held:
            self.overlap.hand_over(request.request_id)
        self.overlap.drop(request.request_id)
        if not tokens:
            return
        assert tracked.chain is not None
        hit.tiers = hit.tiers[: tokens // self.shards.hit_tokens]
        tokens, rebuild = len(hit.tiers) * self.shards.hit_tokens, None
        if self.reuse and hit.documents:
            self.reuse.begin_rebuild(tracked, hit.documents)
            table = [page.block_id for page in owned.blocks[0]]
            rebuild = Rebuild(request.prompt_token_ids, table, hit.start_token, hit.documents, tracked.chain.root)
        groups = tracked.blocks(owned, self.shards.block_tokens, range(hit.start_token, hit.start_token + tokens))
        places = hit.held.places if hit.held else None
        origin, owner, must_be_whole = tracked.chain.origin, tracked.chain.owner, bool(tracked.stand_in)
        self._unsent.append(LoadJob(request.request_id, groups, tokens, places, origin, rebuild, must_be_whole, owner))
        self.running[request.request_id] = hit
        self.counts["loads_layerwise" if hit.held else "loads_async"] += 1

    def look_ahead(self) -> None:
        """Hashes and looks up the queue's next prompts while the model runs, so that no step waits for that."""
        for tracked in itertools.islice(self.requests.unasked.values(), _AHEAD_REQUESTS):
            if tracked.lookup or tracked.request.lora_request or self.requests.awaits_weights(tracked):
                continue
            if (chain := self.requests.sound_chain(tracked)) and chain.named_tokens >= self.shards.hit_tokens:
                tracked.lookup = self.lookups.start_early(self._search(tracked, chain))

    def write_into(self, plan: Plan) -> None:
        plan.loads, self._unsent, self.offered = self._unsent, [], None
        self.overlap.drop_forgotten()
        self.overlap.roll.write_into(plan)

    def take_report(self, report: LoadReport) -> None:
        hit = self.running[report.request_id]
        hit.reports.append(report)
        if len(hit.reports) == self.shards.workers:
            self._end(self.running.pop(report.request_id))

    def tokens_by_tier(self, tiers: Bytes) -> dict[int, int]:
        """Blocks before a window need not be stored, and count with the slowest."""
        blocks = np.bincount(tiers, minlength=1).tolist()
        unstored, blocks[0] = blocks[0], 0
        blocks[-1] += unstored
        return {tier: count * self.shards.hit_tokens for tier, count in enumerate(blocks) if count}

    def _loadable_tokens(self, tracked: Tracked) -> int:
        request = tracked.request
        is_sent_by_another = self.traits.is_beside_others and tracked.parameters.get("do_remote_prefill")
        may_load = self.traits.load_mode and tracked.failed_loads < _MAX_FAILED_LOADS
        if not may_load or request.skip_reading_prefix_cache or is_sent_by_another:
            return 0
        end = int(request.num_tokens) - 1  # the last token is always computed, for its logits
        return end if self.traits.saves_answers else min(end, int(request.num_prompt_tokens))

    def _choose_mode(self, tracked: Tracked, hit: Hit) -> bool:
        """False while that is not known yet."""
        assert tracked.chain is not None
        end = hit.start_token + len(hit.tiers) * self.shards.hit_tokens
        step_tokens = min(tracked.request.num_tokens - end, self.traits.step_tokens)
        if not self.overlap.is_wanted(hit.tiers, end, step_tokens, is_alone=len(self.requests) == 1):
            return True
        keys = self.shards.keys_of(tracked.chain, range(hit.start_token, end))
        if not self.overlap.is_settled(hit.request_id, keys, hit.tiers):
            return False
        hit.held = self.overlap.held(hit.request_id)
        return True

    def _ask_for_state(self, request: Request, found: Found, hit_end: int) -> None:
        """vLLM keeps a recurrent state at the prompt's end, and at one more place that it is told of."""
        size = self.shards.hit_tokens
        last = (request.num_prompt_tokens - max(1, self.requests.lookahead_tokens)) // size * size
        parting = min(found.shared_blocks * size, last)  # where this prompt leaves an earlier one
        if parting > max(hit_end, found.match.blocks * size, request.shared_prefix_boundary):
            request.shared_prefix_boundary = parting
        elif self.traits.misses_prompt_end and request.shared_prefix_boundary <= hit_end < last:
            request.shared_prefix_boundary = last

    def _look_up(self, tracked: Tracked, local_tokens: int) -> Found | None:
        chain, size = self.requests.sound_chain(tracked), self.shards.hit_tokens
        if not chain or not (end := chain.named_tokens // size * size):
            return Found(Match.empty())
        if tracked.lookup is None or tracked.lookup.is_old:
            tracked.lookup = self.lookups.start(self._search(tracked, chain))
        if (found := tracked.lookup.result()) is None:
            return None
        beyond = range(max(found.match.blocks * size, local_tokens), self._loadable_tokens(tracked) // size * size)
        if self._awaits_save(tracked, chain, range(beyond.start, min(beyond.stop, end))):
            tracked.lookup = None
            return None
        return found

    def _search(self, tracked: Tracked, chain: Chain) -> Callable[[], Found]:
        """For another thread."""
        end = chain.named_tokens // self.shards.hit_tokens * self.shards.hit_tokens
        is_counted, tracked.was_counted = tracked.wishes.save and not tracked.was_counted, True
        size, request = self.shards.hit_tokens, tracked.request

        def search() -> Found:
            keys = {group: chain.keys(end, tokens) for group, tokens in self.shards.block_tokens.items()}
            found = self.shards.look_up(keys, is_counted)
            if tracked.was_admitted or found.match.blocks * size == end:
                return found
            wording = Wording(token_marks(request.all_token_ids[:end], size, chain.owner), tracked.wishes.save)
            return found._replace(causes=self.shards.why_missed(keys, found, wording))

        return search

    def _awaits_save(self, tracked: Tracked, chain: Chain, tokens: range) -> bool:
        """The next turn of a conversation may come before the last one is stored."""
        if not tokens or not self.saves.will_store(chain, tokens):
            return False
        tracked.awaits_save_until = tracked.awaits_save_until or time.monotonic() + _AWAIT_SAVE_S
        return time.monotonic() < tracked.awaits_save_until

    def _end(self, hit: Hit) -> None:
        if hit.held:
            hit.held.hold.release()
        size, intact_tokens = self.shards.hit_tokens, min(report.intact_tokens for report in hit.reports)
        for tier, tokens in self.tokens_by_tier(hit.tiers[: intact_tokens // size]).items():
            self.counts[f"loaded_tokens_{TIER_NAMES[tier]}"] += tokens
        loaded_tokens = min(len(hit.tiers) * size, intact_tokens)
        # Attention makes later tokens dearer, so they are priced at their middle.
        self.prefill_saved_s += self.cost.prefill_s(hit.start_token + loaded_tokens // 2, loaded_tokens)
        samples_s = [report.seconds for report in hit.reports if report.seconds is not None]
        if samples_s and len(hit.tiers):
            tiers = np.full_like(hit.tiers, HOST) if hit.held else hit.tiers
            self.cost.observe_load(tiers, max(samples_s))
            self.overlap.observe_load(tiers, max(samples_s))
        tracked = self.requests.get(hit.request_id)
        if self.reuse and hit.documents:
            self.reuse.end_rebuild(tracked, hit.reports[0].rebuilt)
        if tracked and intact_tokens < len(hit.tiers) * size:
            self.counts["failed_loads"] += not hit.documents  # a rebuild counts its own
            tracked.failed_loads += 1
            tracked.saved_tokens = hit.start_token + intact_tokens
            if tracked.chain and tracked.failed_loads == 1:
                self._count_loss(tracked.chain, range(tracked.saved_tokens, hit.start_token + len(hit.tiers) * size))

    def _count_loss(self, chain: Chain, tokens: range) -> None:
        keys = self.shards.keys_of(chain, tokens)
        cause = self.lookups.start(lambda: self.shards.why_lost(keys)).result()
        self._count_misses(Counter({cause or Cause.STORE_AWAY: len(tokens)}))

    def _count_misses(self, tokens: Counter[Cause]) -> None:
        self.counts.update({cause.counter: count for cause, count in tokens.items()})
        self.shards.runtime.count_misses(tokens)
