"""What a linker must know of the scheduler, and is not told."""

from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from ucm.base.owners import UNKNOWN_OWNER, owner_of
from ucm.connectors.sglang.engine import Engine
from ucm.connectors.sglang.linker_saves import Lineage

_STATES_OF_NEW_REQUEST = 3  # its own, and two that take turns to keep a checkpoint


class LinkedEngine(Engine):
    _was_waiting_at: int | None = None  # the count of passes when requests waited and none ran

    def lineage_of_save(self, place: int) -> Lineage:
        tree = self._scheduler.tree_cache
        first_node = tree.linker.pending_offloads[place].publish_node_ids[0]  # the node may have been split since
        hashes: list[str] = tree.get_prefix_hash_values(first_node)
        _, salt = tree.tree_core.prefetch_anchor_info(first_node)
        return Lineage(hashes[-1] if hashes else None, owner_of(salt))

    def owner_of_request(self, request_id: str) -> int:
        waiting = (request for request in self._scheduler.waiting_queue if request.rid == request_id)
        return next((owner_of(request.cache_salt) for request in waiting), UNKNOWN_OWNER)

    def is_short_of_slots(self) -> bool:
        """Whether the next step might need slots that are neither free nor evictable. To be asked once a step."""
        scheduler = self._scheduler
        tree, requests = scheduler.tree_cache, scheduler.req_to_token_pool
        allocator, free_rows = scheduler.token_to_kv_pool_allocator, requests.available_size()
        running = max(0, requests.size + requests.pre_alloc_size - free_rows)
        if scheduler.waiting_queue and not running:
            was_waiting_at, self._was_waiting_at = self._was_waiting_at, self.forward_passes
            if was_waiting_at == self.forward_passes:  # so SGLang could admit none
                return True
        if ComponentType.SWA in tree.components:
            spare = min(
                allocator.full_available_size() + tree.full_evictable_size(),
                allocator.swa_available_size() + tree.swa_evictable_size(),
            )
        else:
            spare = allocator.available_size() + tree.full_evictable_size()
        drafted = context.get_spec().speculative_num_draft_tokens or 0
        chunk = scheduler.chunked_prefill_size if scheduler.chunked_req else 0
        if spare < chunk + running * (tree.page_size + 2 * drafted):  # with overlap, drafts reserve two steps
            return True
        if ComponentType.MAMBA not in tree.components:
            return False
        states = running + _STATES_OF_NEW_REQUEST * min(len(scheduler.waiting_queue), free_rows)
        return bool(requests.mamba_allocator.available_size() + tree.mamba_evictable_size() < states)
