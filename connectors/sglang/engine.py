"""The scheduler of this process, which SGLang does not hand to a storage backend."""

import inspect
import sys
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS


class Engine:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    @classmethod
    def of_caller(cls) -> "Engine | None":
        """A scheduler makes its backend on its own thread. None in a process that runs no model."""
        module = sys.modules.get("sglang.srt.managers.scheduler")
        frame = inspect.currentframe()
        while module and frame:
            if isinstance(caller := frame.f_locals.get("self"), module.Scheduler):
                return cls(caller)
            frame = frame.f_back
        return None

    @property
    def runners(self) -> list[Any]:
        """The model's runner, and then those of its drafts."""
        workers = [self._scheduler.tp_worker, self._scheduler.draft_worker]
        return [runner for worker in workers if worker for _, runner in worker.weight_update_runners()]

    @property
    def has_started(self) -> bool:
        return hasattr(self._scheduler, "weight_updater")

    @property
    def has_stages(self) -> bool:
        return bool(context.get_parallel().pp_size > 1)

    @property
    def reports_metrics(self) -> bool:
        """With --enable-metrics, one rank of each group does."""
        return bool(self._scheduler.metrics_collector_context.current_scheduler_metrics_enabled)

    @property
    def is_asleep(self) -> bool:
        """The memory of the weights is then unmapped."""
        return self.has_started and GPU_MEMORY_TYPE_WEIGHTS in self._scheduler.weight_updater.offload_tags

    @property
    def forward_passes(self) -> int:
        return int(self._scheduler.forward_ct)

    @property
    def flush_mark(self) -> object:
        """An object that each flush of SGLang's own cache replaces."""
        return getattr(self._scheduler.tree_cache, "ongoing_write_through", None)

    def holds_kv(self) -> bool:
        """On the device, in the host pool or on its way. Only for the scheduler's thread."""
        tree = self._scheduler.tree_cache
        if not self._scheduler.is_fully_idle(ignore_waiting=True):
            return True
        if self.flush_mark is None:  # a decode server that keeps no prefixes
            return False
        if any(tree.total_size()) or tree.session.slots:
            return True
        if tree.cache_controller is None:
            return False
        host_pool = tree.cache_controller.mem_pool_host
        return bool(host_pool.available_size() < host_pool.logical_size)

    def flush(self) -> bool:
        return bool(self._scheduler.flush_cache(empty_cache=False))

    def ask_for_prefix_keys(self) -> None:
        """They say which page follows which, so that the store evicts a prompt's end before its start."""
        self._scheduler.tree_cache.hicache_storage_pass_prefix_keys = True
