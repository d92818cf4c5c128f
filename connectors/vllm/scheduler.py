"""The scheduler's side: it follows each request, plans each step's transfers, and moves no KV."""

import functools
import logging
from collections import Counter

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ucm.base.errors import UCMError
from ucm.base.spec import KVSpec
from ucm.connectors.vllm import proposer
from ucm.connectors.vllm.arenas import ArenaRoll
from ucm.connectors.vllm.callers import caller_of_type
from ucm.connectors.vllm.documents.chores import Chores
from ucm.connectors.vllm.documents.contexts import Contexts
from ucm.connectors.vllm.documents.features import Features
from ucm.connectors.vllm.documents.reuse import Reuse
from ucm.connectors.vllm.events import Events
from ucm.connectors.vllm.hints import Hints
from ucm.connectors.vllm.keeping import Keeping
from ucm.connectors.vllm.loads import Loads
from ucm.connectors.vllm.messages import Plan, Report
from ucm.connectors.vllm.origins import Origins
from ucm.connectors.vllm.overlap import Overlap
from ucm.connectors.vllm.recipes import Recipes
from ucm.connectors.vllm.roster import list_requests
from ucm.connectors.vllm.saves import PendingSave, Saves
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.support import Traits, may_write_before_cancelling
from ucm.connectors.vllm.timing import StepTimer
from ucm.connectors.vllm.tracked import Requests, Tracked
from ucm.store.cost import CostModel
from ucm.store.store import Store

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        config: VllmConfig,
        traits: Traits,
        manager: KVCacheManager,
        store: Store,
        shards: Shards,
        chain_spec: KVSpec,
        features: Features | None,
    ) -> None:
        cost = CostModel(shards.hit_tokens, store.runtime.settings.load_when)
        self._traits = traits
        self._shards = shards
        self._has_proposer = proposer.is_wanted(config)
        self.counts = Counter[str]()
        self._origins = Origins(config, manager.block_pool, shards.workers)
        self._requests = Requests(config, chain_spec, self._origins, self.counts)
        self._timer = StepTimer(cost)
        hash_tokens = manager.block_pool.hash_block_size
        holds_from_start = shards.has_windows or may_write_before_cancelling(manager.kv_cache_config, hash_tokens)
        self.saves = Saves(manager.block_pool, shards, holds_from_start)
        self._overlap = Overlap(traits.load_mode, shards, cost, ArenaRoll(store.runtime, shards.workers))
        self.loads = Loads(traits, self._requests, shards, self.saves, cost, self._overlap, self.counts)
        self._chores = Chores(shards.workers)
        shared = self._chores, self.loads.lookups, self.counts
        if features and features.reuse:
            self.loads.reuse = Reuse(features.reuse, store, shards.documents, shards.hit_tokens, *shared)
        if features and features.compress:
            self.loads.contexts = Contexts(config, features.compress, features.guard, shards, *shared)
        self._hints = Hints(shards, self.saves, self.loads.lookups.threads)
        self._recipes = Recipes(config, chain_spec, shards)
        self.events: Events | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self.events = Events(caller_of_type(SchedulerInterface), shards, chain_spec)
        self._keeping = Keeping(traits, manager, self._requests, shards, self.saves, self.events)

    @property
    def has_transfers(self) -> bool:
        return bool(len(self.saves) or self.loads.running or len(self._chores))

    def add(self, request: Request) -> None:
        self._requests.add(request)
        self.saves.set_idle(False)

    def admit(self, request: Request, owned: KVCacheBlocks, tokens: int) -> None:
        tracked = self._requests[request.request_id]
        if self.loads.offered and tracked.chain:
            self._keeping.answers.note_prompt(tracked.chain)
            self._recipes.note(tracked)
            self._hints.begin(tracked)
        self.loads.admit(request, owned, tokens)

    def plan(self, output: SchedulerOutput) -> Plan:
        self.saves.cancel_unheld(output.preempted_req_ids or ())
        if self.loads.offered:  # a request found no room
            self.saves.yield_memory()
        self._requests.note_encodings(output.scheduled_encoder_inputs)
        plan, spans = Plan(roster=list_requests(output, self._requests) if self._has_proposer else None), []
        # Another connector's load may fail under this step, and then all that the step computes is in doubt.
        may_save = not (self._traits.is_beside_others and output.has_sync_kv_loads)
        for request_id, count in output.num_scheduled_tokens.items():
            tracked = self._requests[request_id]
            spans.append((start := tracked.request.num_computed_tokens, count))
            tracked.has_run, tracked.is_in_doubt = True, not may_save
            if may_save:
                self._keeping.save_up_to(tracked, start + count, may_wait=count < self._shards.hit_tokens)
            if start < tracked.request.num_prompt_tokens <= start + count and self._is_handed_off(tracked):
                plan.hands_off = True
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            if may_save and request_id in self._requests:
                self._keeping.save_states(self._requests[request_id], offers)
        plan.starts_requests = bool(output.scheduled_new_reqs or output.scheduled_cached_reqs.resumed_req_ids)
        self.loads.write_into(plan)
        self.saves.write_into(plan)
        self._origins.write_into(plan, (self._requests[each].request for each in output.num_scheduled_tokens))
        if self._shards.documents:
            self._plan_documents(plan, output)
        if not (plan.questions or plan.hands_off or plan.has_document_work or output.has_sync_kv_loads):
            plan.timed_step = self._timer.start(spans)
        if spans:
            self.loads.look_ahead()
        return plan

    def take_report(self, report: Report) -> None:
        self._timer.on_output(report.timed_steps)
        self._origins.take_report(report)
        self._overlap.roll.take_report(report)
        if self.events and self._origins.latest:
            self.events.keep_to(self._origins.latest.base)
        for number in report.refused_saves:
            self.saves.take_refusal(number)
        for number, result in report.chores:
            self._chores.take_report(number, result)
        for load in report.loads:
            self.loads.take_report(load)
        for number, is_whole in report.saves:
            if save := self.saves.take_report(number, is_whole):
                self._end_save(save)
                self._hints.send_if_saved(save.job.request_id)

    def take_figures(self) -> dict[str, float]:
        """What was counted since the last call, and the gauges that have changed."""
        figures: dict[str, float] = dict(+self.counts)
        self.counts.clear()
        if self.loads.prefill_saved_s:
            figures["prefill_saved_seconds"], self.loads.prefill_saved_s = self.loads.prefill_saved_s, 0.0
        if contexts := self.loads.contexts:
            figures, contexts.gauges = figures | contexts.gauges, {}
        return figures

    def finish(self, request: Request) -> None:
        """vLLM calls this before it passes on the step's reports, but after it has acted on any failed load."""
        if (tracked := self._requests.pop(request.request_id, None)) is None:
            return
        self._requests.unasked.pop(request.request_id, None)
        self._overlap.drop(request.request_id)
        if self.loads.reuse:
            self.loads.reuse.forget(request.request_id)
        if self.loads.contexts:
            self.loads.contexts.finish(tracked)
        if tracked.has_run and not (tracked.is_in_doubt and request.num_in_flight_tokens):
            computed_tokens = request.num_computed_tokens - request.num_in_flight_tokens
            self._keeping.save_up_to(tracked, computed_tokens, may_wait=False)
        if tracked.chain and not tracked.stand_in and tracked.wishes.save:
            self._keeping.answers.note_answer(tracked.chain, request.num_prompt_tokens, tracked.saved_tokens)
            if self.events:
                exact_tokens = tracked.exact_tokens // self._shards.hit_tokens * self._shards.hit_tokens
                self.events.recall(request, tracked.chain, min(tracked.saved_tokens, exact_tokens))
        if not self._requests:
            self._overlap.roll.end()
        self.saves.set_idle(not self._requests)
        self.saves.outlive(request.request_id)
        self._hints.end(tracked)

    def reset(self) -> None:
        """vLLM may now discard its KV memory, as when it sleeps, or take new weights. What is stored stays valid."""
        self.saves.cancel_unsent()
        self._origins.forget()

    def close(self) -> None:
        self.loads.lookups.threads.stop(0)
        self._overlap.threads.stop(0)
        self._hints.prefetches.close()
        if self.events:
            self.events.close()

    def _plan_documents(self, plan: Plan, output: SchedulerOutput) -> None:
        self._chores.write_into(plan)
        if self.loads.contexts:
            self.loads.contexts.write_into(plan)
        plan.has_document_work = self._chores.has_wanted or any(
            hit.documents and name in self._requests for name, hit in self.loads.running.items()
        )
        if plan.has_document_work and output.num_scheduled_tokens:
            adapters = (self._requests[each].request.lora_request for each in output.num_scheduled_tokens)
            plan.batch_adapters = {adapter.lora_int_id for adapter in adapters if adapter}

    def _is_handed_off(self, tracked: Tracked) -> bool:
        """Whether another server will look for this prompt as soon as this one has answered."""
        is_asked = bool(tracked.parameters.get("do_remote_decode")) and not self._traits.is_beside_others
        return self._traits.is_saving and (self._traits.load_mode is None or is_asked)

    def _end_save(self, save: PendingSave) -> None:
        if save.expendable:
            self.loads.lookups.threads.submit(functools.partial(self._shards.hint, save.expendable, ended=True))
        if save.is_whole:
            self.counts["saved_tokens"] += len(save.tokens)
            if self.events:
                self.events.announce(save.events, save.job)
            return
        self.counts["dropped_saves"] += 1
        if 0 < save.refusals < self._shards.workers:  # the other ranks saved what they made of the new weights' output
            try:
                self._shards.delete(save.job.groups)
            except UCMError as error:
                _log.warning("blocks from the step in which the weights changed were not deleted: %s", error)
