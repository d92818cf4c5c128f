"""The class that SGLang loads to move pages straight between its device pools and a daemon's memory."""

import contextlib
import logging
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.utils import get_device_module

from ucm.base.errors import InvalidArgumentError, UCMError, UnsupportedModelError
from ucm.base.settings import parse_delay
from ucm.connectors.options import Options
from ucm.connectors.sglang.identity import has_hidden_weights
from ucm.connectors.sglang.linker_engine import LinkedEngine
from ucm.connectors.sglang.linker_hits import Hits
from ucm.connectors.sglang.linker_links import Links, Rank
from ucm.connectors.sglang.linker_loads import Loads
from ucm.connectors.sglang.linker_pools import DevicePool, device_pools
from ucm.connectors.sglang.linker_saves import Saves
from ucm.connectors.sglang.metrics import start_mirror
from ucm.connectors.sglang.weights import follow
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_FETCH_WAIT_S = 2
_STEP_PATIENCE_S = 0.5  # for saves that hold up a step
_INSTEAD = "Use UCM beneath HiCache (UCMStorage) instead"


class UCMLinker(UnifiedCacheLinker):
    """SGLang calls it on the scheduler's thread, and in the same order on all ranks."""

    def __init__(
        self, server_args: Any, params: Any, *, components: Any, extra_config: dict[str, Any], forward_stream: Any
    ) -> None:
        options = _read_options(extra_config)
        fetch_wait_s = parse_delay("fetch_wait_s", extra_config.get("fetch_wait_s", _FETCH_WAIT_S))
        self.forward_stream = forward_stream
        self.pools = _served_pools(params, components)
        self._groups = params.attn_tp_cache_group, params.attn_cp_cache_group
        self._may_sleep = bool(context.get_context().config_leaf("enable_memory_saver"))
        with contextlib.ExitStack() as undo:
            self._store = undo.enter_context(options.connect())
            _check_shares_memory(self._store)
            if not isinstance(engine := LinkedEngine.of_caller(), LinkedEngine):
                raise InvalidArgumentError("UCMLinker works only in SGLang's scheduler")
            self._engine, rank = engine, _rank_in(*self._groups)
            links = Links(self._store, self.pools, params.page_size, rank, follow(engine), options.weights or "")
            undo.pop_all()
        self._mirror = start_mirror(engine, options, self._store)
        layers = 1 + max(pool.buffers[-1].layer for pool in self.pools.values())
        self._hits, self._saves = Hits(links, fetch_wait_s), Saves(links)
        self._loads = self.layer_done_counter = Loads(links, layers, self._on_all_ranks)
        if PoolName.MAMBA in self.pools:  # SGLang gives the counter only to the attention pools
            params.req_to_token_pool.register_layer_transfer_counter(self._loads)

    def lookup(self, rid: str, transfers: list[PoolTransfer]) -> list[int]:
        return self._hits.ends(rid, transfers, self._engine.owner_of_request(rid))

    def load(self, rid: str, transfers: list[PoolTransfer]) -> bool:
        self._hits.forget(rid)  # it may come back after a retraction
        return self._loads.queue(rid, transfers)

    def cancel_queued_load(self, rid: str) -> bool:
        return self._loads.cancel(rid)

    def start_layer_wise_loading(self) -> int:
        # The copies follow the last forward pass, which may still write to slots that have just been freed.
        with get_device_module().stream(self.forward_stream):
            self._loads.start()
        return self._loads.consumer_index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self._loads.finish()

    def offload(self, transfers: list[PoolTransfer], session_id: str | None = None) -> bool:
        """Always true, since the ranks' trees must lock the same nodes. SGLang names the node only after this call."""
        self._saves.queue(transfers, self.record_offload_ready())
        return True

    def num_completed_offloads(self) -> int:
        """SGLang asks before each step."""
        self._saves.start(self._engine.lineage_of_save)
        # A sleep unmaps the pools with no regard for saves. And SGLang aborts a running request that lacks slots,
        # even if only saves have locked them.
        if self._saves and (self._may_sleep or self._engine.is_short_of_slots()):
            self._saves.settle(_STEP_PATIENCE_S)
        return self._saves.count_ended()

    def pop_completed_offload(self) -> bool:
        return self._saves.pop()

    def reset(self) -> None:
        self._hits.forget_all()
        self._loads.reset()
        if not self._may_sleep:  # a sleep flushes after it has unmapped the pools
            self._saves.start(self._engine.lineage_of_save)
        self._saves.reset(self._store.runtime.settings.save_timeout_s)

    def close(self) -> None:
        if self._mirror:
            self._mirror.stop()
        self.reset()
        self._saves.close()
        try:
            self._store.close()
        except UCMError as error:
            _log.warning("the last pages were not flushed: %s", error)

    def _on_all_ranks(self, is_so: bool) -> bool:
        verdict = torch.tensor([int(is_so)], device="cpu")
        for group in self._groups:
            if group.size() > 1:
                dist.all_reduce(verdict, dist.ReduceOp.MIN, group)
        return bool(verdict)


def _rank_in(tp_group: dist.ProcessGroup, cp_group: dist.ProcessGroup) -> Rank:
    return Rank(tp_group.rank(), tp_group.size(), cp_group.rank(), cp_group.size())


def _read_options(given: dict[str, Any]) -> Options:
    options = Options.read(given, ["fetch_wait_s"])
    if options.codec:
        raise InvalidArgumentError(f"UCMLinker takes no codec. {_INSTEAD}")
    if options.starts_daemon and not options.settings.host_size:
        raise InvalidArgumentError("UCMLinker loads only from host memory: give it a host_size")
    if has_hidden_weights() and not options.weights:
        raise UnsupportedModelError("UCM cannot read this model's experts. Name them with the option `weights`")
    return options


def _served_pools(params: Any, components: Any) -> dict[str, DevicePool]:
    try:
        if params.pp_size > 1:
            raise UnsupportedModelError("SGLang does not make pipeline stages agree on a hit")
        if context.get_parallel().dcp_enabled:
            raise UnsupportedModelError("decode context parallelism splits pages among ranks")
        for flag in ("enable_unified_memory", "enable_hisparse"):
            if context.get_context().config_leaf(flag):
                raise UnsupportedModelError(f"--{flag.replace('_', '-')} moves pages on the device")
        return device_pools(params, components)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"UCMLinker cannot serve this set-up: {error}. {_INSTEAD}") from error


def _check_shares_memory(store: Store) -> None:
    stats, daemon = store.stats(), store.runtime.daemon
    if not stats.tiers:  # the daemon is away; a load is refused if it turns out to share no memory
        return
    if not (holder := daemon and daemon.start_holding()):
        reason = next(iter(stats.io_paths.values()))
        raise InvalidArgumentError(f"UCMLinker must share the daemon's memory, but its path is: {reason}. {_INSTEAD}")
    holder.release(False)
    if "host" not in stats.tiers:
        raise InvalidArgumentError("UCMLinker loads only from host memory: give the daemon a host_size")
