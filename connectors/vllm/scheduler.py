"""The scheduler's side: it follows each request, plans each step's transfers, and moves no KV."""

import logging
import math
import time
from collections import Counter

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ucm.base.errors import UCMError
from ucm.base.spec import KVSpec
from ucm.connectors.vllm import proposer
from ucm.connectors.vllm.events import Events
from ucm.connectors.vllm.hints import Hints
from ucm.connectors.vllm.loads import Loads
from ucm.connectors.vllm.messages import Plan, Report
from ucm.connectors.vllm.origins import Origins
from ucm.connectors.vllm.roster import list_requests
from ucm.connectors.vllm.saves import PendingSave, Saves
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.support import may_write_before_cancelling, read_load_mode
from ucm.connectors.vllm.timing import StepTimer
from ucm.connectors.vllm.tracked import Requests, Tracked
from ucm.store.cost import CostModel
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_DECODE_SAVE_EVERY_S = 0.05  # each costs a worker about 1 ms of Python, so a crowd's blocks are saved in batches


class Scheduler:
    def __init__(
        self, config: VllmConfig, manager: KVCacheManager, store: Store, shards: Shards, chain_spec: KVSpec
    ) -> None:
        cache, transfer = manager.kv_cache_config, config.kv_transfer_config
        cost = CostModel(shards.hit_tokens, store.runtime.settings.load_when)
        load_mode = read_load_mode(config, cache) if transfer.is_kv_consumer else None
        self._manager = manager
        self._shards = shards
        self._has_proposer = proposer.is_wanted(config)
        self._saves_blocks = transfer.is_kv_producer
        self.counts = Counter[str]()
        self._origins = Origins(config, manager.block_pool, shards.workers)
        self._requests = Requests(config, chain_spec, self._origins, self.counts)
        self._timer = StepTimer(cost)
        self._decode_saved_at = -math.inf
        hash_tokens = manager.block_pool.hash_block_size
        holds_from_start = shards.has_windows or may_write_before_cancelling(cache, hash_tokens)
        self.saves = Saves(manager.block_pool, shards.workers, holds_from_start)
        self.loads = Loads(manager, self._requests, shards, self.saves, cost, self.counts, load_mode)
        self._hints = Hints(shards, self.saves, self.loads.lookups.threads)
        self.events: Events | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            has_disk = "disk" in store.stats().tiers
            self.events = Events(shards, hash_tokens, has_disk, self.loads.lookups.threads)

    def add(self, request: Request) -> None:
        self._requests.add(request)
        self.saves.set_idle(False)

    def plan(self, output: SchedulerOutput) -> Plan:
        self.saves.cancel_unheld(output.preempted_req_ids or ())
        if self.loads.offered:  # a request found no room
            self.saves.yield_memory()
        self._requests.note_encodings(output.scheduled_encoder_inputs)
        plan, spans = Plan(roster=list_requests(output, self._requests) if self._has_proposer else None), []
        for request_id, count in output.num_scheduled_tokens.items():
            tracked = self._requests[request_id]
            spans.append((start := tracked.request.num_computed_tokens, count))
            # A rank cannot see another's load fail, so with several, the save waits until all have reported.
            if request_id not in self.loads.running or self._shards.workers == 1:
                self._save_up_to(tracked, start + count, may_wait=count < self._shards.hit_tokens)
        self.loads.write_into(plan)
        self.saves.write_into(plan)
        self._origins.write_into(plan, (self._requests[each].request for each in output.num_scheduled_tokens))
        plan.starts_requests = bool(output.scheduled_new_reqs or output.scheduled_cached_reqs.resumed_req_ids)
        if not plan.questions and all(job.is_async for job in plan.loads):
            plan.timed_step = self._timer.start(spans)
        return plan

    def take_report(self, report: Report) -> None:
        self._timer.on_output(report.timed_steps)
        self._origins.take_report(report)
        if self.events and self._origins.latest:
            self.events.keep_to(self._origins.latest.base)
        for number in report.refused_saves:
            self.saves.take_refusal(number)
        for load in report.loads:
            self.loads.take_report(load)
        for number, is_whole in report.saves:
            if save := self.saves.take_report(number, is_whole):
                self._end_save(save)
                self._hints.send_if_saved(save.job.request_id)

    def finish(self, request: Request) -> None:
        """vLLM calls this before it passes on the step's reports, but after it has acted on any failed load."""
        if (tracked := self._requests.pop(request.request_id, None)) is None:
            return
        hit = self.loads.running.get(request.request_id)
        if hit is None or not (hit.is_async or request.num_in_flight_tokens):
            self._save_up_to(tracked, request.num_computed_tokens - request.num_in_flight_tokens, may_wait=False)
        elif not hit.is_async:  # aborted in the step of its load
            self.loads.forget_locally(request.request_id, hit.start_token)
        self.saves.set_idle(not self._requests)
        self.saves.outlive(request.request_id)
        self._hints.add(tracked)

    def reset(self) -> None:
        """vLLM may now discard its KV memory, as when it sleeps, or take new weights. What is stored stays valid."""
        self.saves.cancel_unsent()
        self._origins.forget()

    def close(self) -> None:
        self.loads.lookups.threads.stop(0)

    def _save_up_to(self, tracked: Tracked, computed_tokens: int, may_wait: bool) -> None:
        """Only tokens that the request really has get keys, so a draft is saved only once it is accepted."""
        request, size = tracked.request, self._shards.hit_tokens
        final_tokens = computed_tokens - max(0, self._requests.lookahead_tokens - 1)  # later MTP modules redo the rest
        if not self._saves_blocks or final_tokens < tracked.saved_tokens + size:
            return
        if not (chain := self._requests.sound_chain(tracked)):
            return
        end = min(final_tokens, self._requests.savable_tokens(tracked, chain))
        if not (tokens := range(tracked.saved_tokens, end // size * size)):
            return
        if may_wait and tokens.stop > request.num_prompt_tokens and not self._shards.has_windows:
            if time.monotonic() < self._decode_saved_at + _DECODE_SAVE_EVERY_S:
                return
            self._decode_saved_at = time.monotonic()
        groups = tracked.blocks(self._manager.get_blocks(request.request_id), self._shards.block_tokens, tokens)
        groups = {group: blocks for group, blocks in groups.items() if blocks.keys}
        events = self.events.prepare(request, groups, tokens.stop) if self.events else []
        self.saves.add(request.request_id, groups, chain.origin, len(tokens), events)
        tracked.saved_tokens = tokens.stop

    def _end_save(self, save: PendingSave) -> None:
        if save.is_whole:
            self.counts["saved_tokens"] += save.tokens
            if self.events:
                self.events.announce(save.events, save.job)
            return
        self.counts["dropped_saves"] += 1
        if 0 < save.refusals < self._shards.workers:  # the other ranks saved what they made of the new weights' output
            try:
                self._shards.delete(save.job.groups)
            except UCMError as error:
                _log.warning("blocks from the step in which the weights changed were not deleted: %s", error)
