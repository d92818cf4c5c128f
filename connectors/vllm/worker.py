"""The worker's side: it copies what the scheduler has decided, and reports how that went."""

import logging
import socket
from collections.abc import Collection
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.forward_context import ForwardContext
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from ucm.base.owners import owned
from ucm.connectors.vllm import pages
from ucm.connectors.vllm.arenas import ArenaKeeper
from ucm.connectors.vllm.documents.work import Work
from ucm.connectors.vllm.handoff import HandOff
from ucm.connectors.vllm.layerwise import LayerWaits
from ucm.connectors.vllm.messages import ArenaCall, Description, LoadJob, LoadReport, Origin, Plan, Report
from ucm.connectors.vllm.support import can_keep_part_of_load
from ucm.connectors.vllm.weights import Weights
from ucm.store.load import Load
from ucm.store.save import Save
from ucm.store.store import Store
from ucm.store.view import KV

_log = logging.getLogger(__name__)


class _Share(NamedTuple):
    """Some of a KV cache group's bytes on this worker: all of them, as a rule."""

    group: int
    kv: KV
    layers: dict[str, int]


class _Loading(NamedTuple):
    job: LoadJob
    loads: list[Load]  # for each share
    is_outdated: bool  # its keys name weights that are gone


class Worker:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, store: Store, codec: str | None = None) -> None:
        self._config = config
        self._cache = cache
        self._store = store
        self._codec = codec
        self._keeps_intact_part = can_keep_part_of_load(cache)
        self._shares: list[_Share] = []
        self._is_on_cpu = False
        self._waits = LayerWaits([], may_trust_hooks=False)
        self._keeper = ArenaKeeper(store.runtime)
        self._hand_off = HandOff(store)
        self._arena_call: ArenaCall | None = None
        self._outdated: set[Origin] = set()  # of this step's jobs
        self._is_step_sound = True
        self._loading: list[_Loading] = []
        self._saving: dict[int, list[tuple[Save, int]]] = {}  # each with its number of blocks
        self._invalid_pages: set[int] = set()
        self._report = Report()
        self.tensors: dict[str, Any] = {}  # in the order of the model's layers
        self.documents: Work | None = None

    def register(self, tensors: dict[str, Any], draft_layers: Collection[str] = ()) -> None:
        described = pages.describe(self._config, self._cache, tensors, self._codec)
        self._shares = [
            _Share(each.group, self._store.attach(each.spec, each.pages), {n: i for i, n in enumerate(each.names)})
            for each in described
        ]
        self.tensors = {name: tensors[name] for each in described for name in each.names}
        self._is_on_cpu = all(each.pages[0].is_cpu for each in described)
        names = {name for share in self._shares for name in share.layers}
        # Other layers, such as sparse attention's indexers, read their cache without asking first.
        modules = self._config.compilation_config.static_forward_context
        asks_first = all(type(modules[name]) in (Attention, MLAAttention) for name in names)
        self._waits = LayerWaits(names - set(draft_layers), asks_first)

    def describe(self) -> Description:
        specs = [(share.group, share.kv.spec) for share in self._shares]
        return Description(specs, socket.gethostname(), self.documents.describe() if self.documents else None)

    def close(self) -> None:
        self._hand_off.close()

    def cancel_saves(self, numbers: list[int] | None) -> None:
        """None stands for all. When it returns, the pages may be written to."""
        for number in self._saving if numbers is None else numbers:
            for save, _ in self._saving.get(number, []):
                save.cancel()

    def begin_step(self, plan: Plan, weights: Weights) -> None:
        weights.review(plan, self._report)
        origins = [job.origin for job in plan.loads] + [job.origin for job in plan.saves]
        self._outdated = {origin for origin in origins if origin and not weights.holds(origin)}
        self._arena_call, self._is_step_sound = plan.arena_call, True
        if self.documents:
            self.documents.begin_step(plan)

    def start_loads(self, plan: Plan, context: ForwardContext) -> None:
        """vLLM calls this before the pass if the step has a layer-wise load, and otherwise after it."""
        for job in sorted(plan.loads, key=lambda job: job.is_async):
            loads = [self._start_load(job, share) for share in self._shares] if job.tokens else []
            if self.documents and job.rebuild:
                self.documents.add_rebuild(job, loads)
            else:
                self._loading.append(_Loading(job, loads, job.origin in self._outdated))
        if plan.timed_step is not None:
            self._report.timed_steps.append(plan.timed_step)
        self._waits.begin_pass(context)

    def await_layer(self, name: str) -> None:
        self._waits.await_layer(name)

    def start_saves(self, plan: Plan) -> None:
        self._end_pass()
        for job in plan.saves:
            if not self._is_step_sound or job.number in plan.cancelled_saves:
                self._report.saves.append((job.number, False))
                continue
            if job.origin in self._outdated:
                self._report.saves.append((job.number, False))
                self._report.refused_saves.append(job.number)
                continue
            own = [(share.kv, job.groups[share.group]) for share in self._shares if share.group in job.groups]
            self._saving[job.number] = [
                (kv.save(owned(blocks.keys, job.owner), blocks.page_ids, parent=blocks.parent), len(blocks.keys))
                for kv, blocks in (own if pages.is_writer(self._cache) else [])
            ]
        if plan.hands_off:
            self._hand_off.wait_for(save for saves in self._saving.values() for save, _ in saves)

    def poll_loads(self, finished_request_ids: set[str]) -> KVConnectorTransferResults:
        self._end_pass()
        results, still_loading = KVConnectorTransferResults(), []
        for loading in self._loading:
            job, request_id = loading.job, loading.job.request_id
            has_landed = not job.is_async and self._is_on_cpu  # there the pass itself has waited
            if job.is_async and request_id in finished_request_ids:  # vLLM keeps its blocks until it hears from here
                for load in loading.loads:
                    load.cancel()
                self._report.loads.append(LoadReport(request_id, 0, None))
            elif not (has_landed or all(load.done() for load in loading.loads)):
                still_loading.append(loading)
                continue
            elif not self._conclude(loading) and not self._may_keep_part(job):
                results.failed_recving.add(request_id)
            if job.is_async:
                results.finished_recving.add(request_id)
        self._loading = still_loading
        if self.documents:
            self.documents.advance(finished_request_ids, results, self._report)
        return results

    def take_invalid_pages(self) -> set[int]:
        invalid, self._invalid_pages = self._invalid_pages, set()
        return invalid

    def take_report(self) -> Report | None:
        self._keeper.follow(self._arena_call, self._report)
        for number, saves in list(self._saving.items()):
            if all(save.done() for save, _ in saves):
                self._report.saves.append((number, all(save.wait() == blocks for save, blocks in saves)))
                del self._saving[number]
        report, self._report = self._report, Report()
        return report if report != self._report else None

    def _start_load(self, job: LoadJob, share: _Share) -> Load:
        keys, page_ids, _ = job.groups[share.group]
        if job.places is None:
            return share.kv.load(owned(keys, job.owner), page_ids)
        load = share.kv.load_held(keys, page_ids, job.places[share.kv.spec.namespace])
        self._waits.add(load, share.layers, len(keys))
        return load

    def _may_keep_part(self, job: LoadJob) -> bool:
        return self._keeps_intact_part and not job.must_be_whole

    def _end_pass(self) -> None:
        """vLLM may ask for results before the saves or after them."""
        if not self._waits.end_pass():
            _log.error("a layer did not wait for its KV, as it had before; from now on each pass waits for all")
            self._is_step_sound = False

    def _conclude(self, loading: _Loading) -> bool:
        """Reports a load, and says whether it is whole."""
        job, counts = loading.job, [load.wait() for load in loading.loads]
        if loading.is_outdated and job.is_async:
            counts = [0] * len(counts)
        wanted = [len(job.groups[share.group].keys) for share in self._shares]
        intact_tokens = job.tokens if counts == wanted else 0
        if self._may_keep_part(job) and counts != wanted:
            self._invalid_pages.update(job.groups[0].page_ids[min(counts) :])
            intact_tokens = min(counts) * self._shares[0].kv.spec.block_tokens
        samples = [load.speed_sample_s() for load in loading.loads]
        seconds = None if None in samples else sum(filter(None, samples))
        self._report.loads.append(LoadReport(job.request_id, intact_tokens, seconds))
        return counts == wanted
