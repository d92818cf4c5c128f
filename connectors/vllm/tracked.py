"""What the scheduler's side knows of each live request."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from ucm.base.spec import KVSpec
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.lookups import Lookup
from ucm.connectors.vllm.media import MediaIds
from ucm.connectors.vllm.messages import Blocks
from ucm.connectors.vllm.origins import Inquiry, Origins
from ucm.connectors.vllm.shards import Found
from ucm.connectors.vllm.support import may_reuse_prefixes
from ucm.connectors.vllm.wishes import Wishes

ALL_TOKENS = sys.maxsize


class StandIn(NamedTuple):
    """Tokens that stand for a compressed context in a request's prompt."""

    name: bytes
    placeholders: list[int]
    prompt: list[int]  # as it came
    context_tokens: int


@dataclass
class Tracked:
    request: Request
    wishes: Wishes
    inquiry: Inquiry | None = None
    chain: Chain | None = None  # once the workers have named the weights
    media: list[bytes | None] = field(default_factory=list)
    was_bypassed: bool = False
    lookup: Lookup[Found] | None = None
    saved_tokens: int = 0  # these are stored, or on their way
    has_run: bool = False  # since it last waited. Before that, vLLM counts tokens that are still loading as computed.
    is_in_doubt: bool = False  # its last step may have run on another connector's failed load
    failed_loads: int = 0
    was_counted: bool = False
    was_admitted: bool = False
    was_prefetched: bool = False
    awaits_save_until: float | None = None
    exact_tokens: int = ALL_TOKENS  # the KV behind these is repaired or compressed, or computed on such KV
    stand_in: StandIn | None = None

    @property
    def is_exact(self) -> bool:
        return self.exact_tokens == ALL_TOKENS

    @property
    def parameters(self) -> dict[str, Any]:
        return self.request.kv_transfer_params or {}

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
    """It gives keys only to a request whose KV is sure to be what they name, and counts the others."""

    def __init__(self, config: VllmConfig, chain_spec: KVSpec, origins: Origins, counts: Counter[str]) -> None:
        self.lookahead_tokens = int(config.num_prefill_lookahead_tokens)
        self.unasked: dict[str, Tracked] = {}  # that vLLM has not tried to schedule yet, as they came
        self._may_reuse = may_reuse_prefixes(config)
        self._chain_spec = chain_spec
        self._origins = origins
        self._media_ids = MediaIds(config)
        self._counts = counts

    def add(self, request: Request) -> None:
        self[request.request_id] = self.unasked[request.request_id] = tracked = Tracked(request, Wishes.read(request))
        if self._may_reuse:
            self._name_media(tracked)
        else:
            self._bypass(tracked, "uncacheable")

    def awaits_weights(self, tracked: Tracked) -> bool:
        """For a request that has no KV yet, and so may take whichever weights there are now."""
        if not self._may_reuse:
            return False
        self._origins.notice_reset()
        if tracked.inquiry is None or tracked.inquiry.is_outdated:
            tracked.inquiry = self._origins.ask(tracked.request.lora_request)
            tracked.chain, tracked.lookup, tracked.saved_tokens = None, None, 0
        return tracked.inquiry.is_open

    def sound_chain(self, tracked: Tracked) -> Chain | None:
        request, inquiry = tracked.request, tracked.inquiry
        if inquiry is None or inquiry.is_open:
            return None
        self._name_media(tracked)
        origin = self._origins.origin_of(inquiry)
        if origin is None or request.prompt_embeds is not None:
            self._bypass(tracked, "weights" if origin is None else "embeddings")
            tracked.chain = None
        elif tracked.chain is None:
            name = tracked.stand_in.name if tracked.stand_in else None
            tracked.chain = Chain(self._chain_spec, request, origin, tracked.media, self.lookahead_tokens, name)
        return tracked.chain

    def savable_tokens(self, tracked: Tracked, chain: Chain) -> int:
        if not tracked.wishes.save:
            return 0
        end = min(chain.named_tokens, tracked.exact_tokens)
        for item in tracked.request.mm_features:
            if not self._media_ids.is_sound(item, chain.origin):
                self._bypass(tracked, "media")
                end = min(end, item.mm_position.offset - self.lookahead_tokens)
        return end

    def note_encodings(self, places_by_request: dict[str, list[int]]) -> None:
        for request_id, places in places_by_request.items():
            if (tracked := self[request_id]).inquiry:
                self._name_media(tracked)
                for place in places:
                    self._media_ids.note_encoding(tracked.request.mm_features[place], tracked.inquiry)

    def _name_media(self, tracked: Tracked) -> None:
        """A stream of inputs brings more of them later."""
        for item in tracked.request.mm_features[len(tracked.media) :]:
            tracked.media.append(digest := self._media_ids.name(item))
            if digest is None:
                self._bypass(tracked, "media")

    def _bypass(self, tracked: Tracked, reason: str) -> None:
        if not tracked.was_bypassed:
            tracked.was_bypassed = True
            self._counts[f"bypassed_requests_{reason}"] += 1
