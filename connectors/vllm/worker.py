"""The worker's side: it copies what the scheduler has decided, and reports how that went."""

import socket
from collections.abc import Collection
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.forward_context import ForwardContext
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from ucm.connectors.vllm import pages
from ucm.connectors.vllm.messages import Handshake, LoadJob, LoadReport, Origin, Plan, Report
from ucm.connectors.vllm.support import can_keep_part_of_load
from ucm.connectors.vllm.weights import Weights
from ucm.store.load import Load
from ucm.store.save import Save
from ucm.store.store import Store
from ucm.store.view import KV


class _Loading(NamedTuple):
    job: LoadJob
    loads: dict[int, Load]  # by group
    is_outdated: bool  # its keys name weights that are gone


class Worker:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig, store: Store, codec: str | None = None) -> None:
        self._config = config
        self._cache = cache
        self._store = store
        self._codec = codec
        self._keeps_intact_part = can_keep_part_of_load(cache)
        self._groups: dict[int, KV] = {}
        self._layers: dict[str, int] = {}
        self._draft_layers: set[str] = set()
        self._outdated: set[Origin] = set()  # of this step's jobs
        self._calls_layer_hooks = False
        self._unawaited_layers: set[str] = set()
        self._layerwise: list[_Loading] = []  # of this step
        self._async: list[_Loading] = []
        self._saving: dict[int, list[tuple[Save, int]]] = {}  # each with its number of blocks
        self._void_requests: set[str] = set()  # whose KV from this step rests on a failed load
        self._invalid_pages: set[int] = set()
        self._report = Report()

    def register(self, tensors: dict[str, Any], draft_layers: Collection[str] = ()) -> None:
        self._draft_layers = set(draft_layers)
        described = pages.describe(self._config, self._cache, tensors, self._codec)
        self._groups = {number: self._store.attach(each.spec, each.pages) for number, each in described.items()}
        self._layers = {name: layer for each in described.values() for layer, name in enumerate(each.names)}
        # Other layers, such as sparse attention's indexers, read their cache without asking first.
        modules = self._config.compilation_config.static_forward_context
        self._calls_layer_hooks = all(type(modules[name]) in (Attention, MLAAttention) for name in self._layers)

    def handshake(self) -> Handshake:
        return Handshake({number: kv.spec for number, kv in self._groups.items()}, socket.gethostname())

    def cancel_saves(self, numbers: list[int] | None) -> None:
        """None stands for all. When it returns, the pages may be written to."""
        for number in self._saving if numbers is None else numbers:
            for save, _ in self._saving.get(number, []):
                save.cancel()

    def begin_step(self, plan: Plan, weights: Weights) -> None:
        weights.review(plan, self._report)
        origins = [job.origin for job in plan.loads] + [job.origin for job in plan.saves]
        self._outdated = {origin for origin in origins if origin and not weights.holds(origin)}

    def start_loads(self, plan: Plan, context: ForwardContext) -> None:
        self._void_requests = set()
        for job in plan.loads:
            loads = {n: kv.load(job.groups[n].keys, job.groups[n].page_ids) for n, kv in self._groups.items()}
            (self._async if job.is_async else self._layerwise).append(
                _Loading(job, loads, job.origin in self._outdated)
            )
        if plan.timed_step is not None:
            self._report.timed_steps.append(plan.timed_step)
        if self._layerwise:
            replays_graph = context.attn_metadata is None or context.cudagraph_runtime_mode == CUDAGraphMode.FULL
            self._unawaited_layers = set(self._layers)
            for name in self._layers if replays_graph or not self._calls_layer_hooks else []:
                self.await_layer(name)

    def await_layer(self, name: str) -> None:
        if name in self._unawaited_layers:
            self._unawaited_layers.remove(name)
            for loading in self._layerwise:
                loading.loads[0].order_after(self._layers[name])

    def start_saves(self, plan: Plan) -> None:
        self._end_layerwise_loads()
        for job in plan.saves:
            if job.request_id in self._void_requests or job.number in plan.cancelled_saves:
                self._report.saves.append((job.number, False))
                continue
            if job.origin in self._outdated:
                self._report.saves.append((job.number, False))
                self._report.refused_saves.append(job.number)
                continue
            own = [(self._groups[n], blocks) for n, blocks in job.groups.items() if n in self._groups]
            self._saving[job.number] = [
                (kv.save(blocks.keys, blocks.page_ids, parent=blocks.parent), len(blocks.keys))
                for kv, blocks in (own if pages.is_writer(self._cache) else [])
            ]

    def poll_loads(self, finished_request_ids: set[str]) -> KVConnectorTransferResults:
        self._end_layerwise_loads()
        results, still_loading = KVConnectorTransferResults(), []
        for loading in self._async:
            request_id = loading.job.request_id
            if request_id in finished_request_ids:  # aborted; vLLM keeps its blocks until it hears from here
                for load in loading.loads.values():
                    load.cancel()
                self._report.loads.append(LoadReport(request_id, 0, None))
            elif not all(load.done() for load in loading.loads.values()):
                still_loading.append(loading)
                continue
            elif not self._conclude(loading) and not self._keeps_intact_part:
                results.failed_recving.add(request_id)
            results.finished_recving.add(request_id)
        self._async = still_loading
        return results

    def take_invalid_pages(self) -> set[int]:
        invalid, self._invalid_pages = self._invalid_pages, set()
        return invalid

    def take_report(self) -> Report | None:
        for number, saves in list(self._saving.items()):
            if all(save.done() for save, _ in saves):
                self._report.saves.append((number, all(save.wait() == blocks for save, blocks in saves)))
                del self._saving[number]
        report, self._report = self._report, Report()
        return report if report != self._report else None

    def _end_layerwise_loads(self) -> None:
        """After the forward pass. vLLM may ask for results before the saves or after them."""
        loadings, self._layerwise = self._layerwise, []
        # A drafter may not have run yet, but then it runs after the wait for the whole load below.
        may_have_read_early = bool(self._unawaited_layers - self._draft_layers)
        if may_have_read_early:  # from now on the whole load comes first
            self._calls_layer_hooks = False
        for loading in loadings:
            if not self._conclude(loading, is_void=may_have_read_early):
                self._void_requests.add(loading.job.request_id)
        self._unawaited_layers = set()

    def _conclude(self, loading: _Loading, is_void: bool = False) -> bool:
        """Reports a load, and says whether it is whole."""
        job, counts = loading.job, {n: load.wait() for n, load in loading.loads.items()}
        if is_void or loading.is_outdated:
            counts = dict.fromkeys(counts, 0)
        is_whole = all(count == len(job.groups[n].keys) for n, count in counts.items())
        intact_tokens = job.tokens if is_whole else 0
        if self._keeps_intact_part and not is_whole:
            self._invalid_pages.update(job.groups[0].page_ids[counts[0] :])
            intact_tokens = counts[0] * self._groups[0].spec.block_tokens
        samples = [load.speed_sample_s() for load in loading.loads.values()]
        seconds = None if None in samples else sum(filter(None, samples))
        self._report.loads.append(LoadReport(job.request_id, intact_tokens, seconds))
        return is_whole
