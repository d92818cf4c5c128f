"""What the scheduler's side knows of each live request."""

import secrets
from dataclasses import dataclass, replace

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from ucm.base.spec import KVSpec
from ucm.connectors.vllm.adapters import Adapters
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.lookups import Lookup
from ucm.connectors.vllm.messages import Blocks


@dataclass
class Tracked:
    request: Request
    chain: Chain | None  # None once the request must stay out of the store
    lookup: Lookup | None = None
    saved_tokens: int = 0  # these are stored, or on their way
    failed_loads: int = 0
    was_counted: bool = False
    awaits_save_until: float | None = None

    def blocks(self, owned: KVCacheBlocks, block_tokens: dict[int, int], tokens: range) -> dict[int, Blocks]:
        """For each group. A window's earlier blocks are left out where vLLM has freed them, or never made them."""
        assert self.chain is not None
        groups = {}
        for group, size in block_tokens.items():
            keys, pages = self.chain.keys(tokens.stop, size), owned.blocks[group]
            first = len(keys)
            while first > tokens.start // size and not pages[first - 1].is_null:
                first -= 1
            page_ids = [page.block_id for page in pages[first : len(keys)]]
            groups[group] = Blocks(keys[first:], page_ids, keys[first - 1] if first else None)
        return groups


class Requests(dict[str, Tracked]):
    def __init__(self, chain_spec: KVSpec, adapters: Adapters) -> None:
        self._chain_spec = chain_spec
        self._adapters = adapters

    def add(self, request: Request) -> None:
        self[request.request_id] = Tracked(request, self._new_chain(request))

    def sound_chain(self, tracked: Tracked) -> Chain | None:
        if tracked.chain and not self._adapters.is_unchanged(tracked.request.lora_request, tracked.chain.adapter):
            tracked.chain = None
        return tracked.chain

    def take_private_keys(self) -> None:
        """From here on, no restart and no other engine has the same keys."""
        self._chain_spec = replace(self._chain_spec, weights=secrets.token_hex(32))
        for tracked in self.values():
            tracked.chain = None if tracked.request.num_computed_tokens else self._new_chain(tracked.request)
            tracked.lookup = None

    def _new_chain(self, request: Request) -> Chain | None:
        adapter = self._adapters.identify(request.lora_request)
        return None if adapter is None else Chain(self._chain_spec, request, adapter)
