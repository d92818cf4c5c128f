"""The class that vLLM loads. It passes each call on to the scheduler's side or the worker's."""

import logging
import socket
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.forward_context import ForwardContext
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerBase

from ucm.base.errors import InvalidArgumentError, UCMError
from ucm.connectors.options import Options, check_version
from ucm.connectors.vllm import VERSIONS, coded, heads, keys, proposer, support
from ucm.connectors.vllm.callers import caller_of_type
from ucm.connectors.vllm.documents import features
from ucm.connectors.vllm.documents.tapped import TappedModel
from ucm.connectors.vllm.documents.tasks import Tasks
from ucm.connectors.vllm.documents.work import Work
from ucm.connectors.vllm.messages import Description, Plan, Report
from ucm.connectors.vllm.metrics import Metrics, Stats
from ucm.connectors.vllm.scheduler import Scheduler
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.weights import Weights
from ucm.connectors.vllm.worker import Worker
from ucm.store.books.index import DISK, HOST

_log = logging.getLogger(__name__)

_SOURCES = {HOST: CacheHitSource.HOST, DISK: CacheHitSource.DISK}


class UCMConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: Scheduler  # once the workers have described their caches
    _worker: Worker
    _weights: Weights

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = _read_options(vllm_config)
        support.check_engine(vllm_config, kv_cache_config)
        self._features = features.Features.read(vllm_config, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            whole = caller_of_type(SchedulerInterface).vllm_config.kv_transfer_config
            # vLLM reads this right after it has made the connector. Its default answers a failed load with HTTP 500.
            whole.kv_load_failure_policy = "recompute"
            is_beside_others = len(whole.get_from_extra_config("connectors", [])) > 1
            if self._features and is_beside_others:
                raise features.refusal("another KV connector would take their KV for exact")
            self._traits = support.Traits.of(vllm_config, kv_cache_config, is_beside_others)
        self._drafts: proposer.Drafts | None = None
        draft_options = self._kv_transfer_config.get_from_extra_config("draft", {})
        if not proposer.is_wanted(vllm_config) and draft_options:
            raise InvalidArgumentError("the option `draft` needs UCMProposer in --speculative-config")
        if proposer.is_wanted(vllm_config) and role == KVConnectorRole.WORKER:
            self._drafts = proposer.Drafts(vllm_config, draft_options)
        if role == KVConnectorRole.WORKER:
            if shares_tp := heads.is_wanted(vllm_config):
                kv_cache_config = heads.checked(vllm_config, kv_cache_config)
            is_named = self._options.weights is not None
            self._weights = Weights(vllm_config, caller_of_type(WorkerBase), is_named, shares_tp)
            self._workers_cache = kv_cache_config
        self._store = self._options.connect()
        if role == KVConnectorRole.WORKER:
            self._worker = Worker(vllm_config, kv_cache_config, self._store, self._options.codec)
        if self._drafts:
            self._store.runtime.on_erasure(self._drafts.erase_owner)

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler") and self._store.runtime.is_usable:
            self._scheduler.close()
        if hasattr(self, "_worker"):
            self._worker.close()
        try:
            self._store.close()
        except UCMError as error:
            _log.warning("the last blocks were not flushed: %s", error)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, float] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, vllm_config: VllmConfig, *arguments: Any) -> Metrics:
        return Metrics(_read_options(vllm_config), vllm_config, *arguments)

    # The scheduler's calls

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        options, config = self._options, self._vllm_config
        # A MultiConnector has only one handshake, which NIXL needs.
        descriptions = caller_of_type(EngineCore).model_executor.collective_rpc(_describe_worker)
        spans_hosts = any(description.host != socket.gethostname() for description in descriptions)
        if spans_hosts and options.starts_daemon and not options.settings.remote:
            raise InvalidArgumentError("the ranks are on several hosts: give UCM one daemon's `address`, or a `remote`")
        shards = Shards(self._store, descriptions)
        version = check_version("vllm", VERSIONS)
        chain_spec = keys.chain_spec(config, version, options.weights, shards.specs, shards.key_tokens)
        self._scheduler = Scheduler(
            config, self._traits, kv_cache_manager, self._store, shards, chain_spec, self._features
        )

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        return self._scheduler.loads.offer(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[CacheHitSource, int]:
        loads = self._scheduler.loads
        by_tier = loads.tokens_by_tier(loads.running[request.request_id].tiers) if num_external_tokens else {}
        sources = {_SOURCES[tier]: tokens for tier, tokens in by_tier.items() if tier in _SOURCES}
        others = num_external_tokens - sum(sources.values())  # from a remote, or rebuilt from chunks
        return sources | ({CacheHitSource.EXTERNAL_UNSPECIFIED: others} if others else {})

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.saves.yield_memory()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_transfers

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.take_report(connector_output.kv_connector_worker_meta or Report())

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    request_finished = request_finished_all_groups

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role == KVConnectorRole.WORKER:
            return None
        figures = self._scheduler.take_figures()
        return Stats(figures) if figures else None

    def take_events(self) -> list[Any]:
        return self._scheduler.events.take() if self._scheduler.events else []

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # The workers' calls

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._options.codec:
            coded.check_alone(self)
        self._worker.register(kv_caches, self._weights.draft_layers())

    def unregister_kv_caches(self) -> None:
        self._worker.cancel_saves(None)
        if self._worker.documents:
            self._worker.documents.drop_all()

    @torch.inference_mode()
    def describe_worker(self, worker: WorkerBase) -> Description:
        """All ranks are here at once, with their caches made, so they can try the model."""
        if self._features:
            config, tensors = self._vllm_config, self._worker.tensors
            attentions = [config.compilation_config.static_forward_context[name] for name in tensors]
            model = TappedModel(config, worker.get_model(), attentions)
            tasks = Tasks(config, self._workers_cache, self._store, self._options.codec, self._features, model, tensors)
            self._worker.documents = Work(config, worker.model_runner, tasks, self._weights)
        return self._worker.describe()

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata, self._weights)
        if self._drafts and connector_metadata.roster:
            self._drafts.begin_step(connector_metadata.roster)

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        self._worker.cancel_saves(kv_connector_metadata.cancelled_saves)

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata(), forward_context)

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.await_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Saves start after the pass: they then work under full CUDA graphs, and cost no Python in each layer."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.poll_loads(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_pages()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()


def _read_options(config: VllmConfig) -> Options:
    own_options = ["load_mode", "draft", "share_tp", *features.OPTIONS]
    return Options.read(config.kv_transfer_config.kv_connector_extra_config, own_options)


def _describe_worker(worker: WorkerBase) -> Description:
    """Runs in each worker."""
    own = [each for each in coded.members(get_kv_transfer_group()) if isinstance(each, UCMConnector)]
    if len(own) > 1:
        raise InvalidArgumentError("list UCM once in a MultiConnector; one store can have several disks and remotes")
    return own[0].describe_worker(worker)
