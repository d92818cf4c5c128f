"""Chooses which of a request's blocks are saved, and when."""

import math
import time

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_block_hash

from ucm.connectors.vllm.answers import Answers
from ucm.connectors.vllm.events import Events
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.messages import Blocks
from ucm.connectors.vllm.saves import Saves
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.support import Traits
from ucm.connectors.vllm.tracked import Requests, Tracked

_DECODE_SAVE_EVERY_S = 0.05  # each costs a worker about 1 ms of Python, so a crowd's blocks are saved in batches


class Keeping:
    def __init__(
        self,
        traits: Traits,
        manager: KVCacheManager,
        requests: Requests,
        shards: Shards,
        saves: Saves,
        events: Events | None,
    ) -> None:
        self.answers = Answers(shards.hit_tokens)
        self._traits = traits
        self._manager = manager
        self._requests = requests
        self._shards = shards
        self._saves = saves
        self._events = events
        self._by_token = {
            group: size for group, size in shards.block_tokens.items() if group not in traits.state_groups
        }
        self._decode_saved_at = -math.inf

    def save_up_to(self, tracked: Tracked, computed_tokens: int, may_wait: bool) -> None:
        """Only tokens that the request really has get keys, so a draft is saved only once it is accepted."""
        request, size = tracked.request, self._shards.hit_tokens
        final_tokens = computed_tokens - max(0, self._requests.lookahead_tokens - 1)  # later MTP modules redo the rest
        if not self._traits.saves_answers:
            final_tokens = min(final_tokens, request.num_prompt_tokens)
        if not self._traits.is_saving or final_tokens < tracked.saved_tokens + size:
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
        groups = tracked.blocks(self._manager.get_blocks(request.request_id), self._by_token, tokens)
        self._save(tracked, chain, groups, tokens)
        tracked.saved_tokens = tokens.stop

    def save_states(self, tracked: Tracked, offers: list[tuple[int, int, int]]) -> None:
        """vLLM names the page of each recurrent state that it keeps, with its group and the token before which it is.
        The request's own table would not do: a running state moves from page to page."""
        if not self._traits.is_saving or not (chain := self._requests.sound_chain(tracked)):
            return
        last_end = min(self._requests.savable_tokens(tracked, chain), tracked.request.num_prompt_tokens)
        by_end: dict[int, dict[int, Blocks]] = {}
        for group, page_id, end in offers:
            if end <= last_end and end % self._shards.hit_tokens == 0 and self._is_state_of(tracked, page_id, end):
                key = chain.keys(end, self._shards.block_tokens[group])[-1]
                by_end.setdefault(end, {})[group] = Blocks([key], [page_id])
        for end, groups in by_end.items():
            self._save(tracked, chain, groups, range(end, end))

    def _is_state_of(self, tracked: Tracked, page_id: int, end: int) -> bool:
        """The page may have gone to another request since it was offered."""
        pool = self._manager.block_pool
        page_hash, hashes = pool.blocks[page_id].block_hash, tracked.request.block_hashes
        return page_hash is not None and [get_block_hash(page_hash)] == hashes[end // pool.hash_block_size - 1 :][:1]

    def _save(self, tracked: Tracked, chain: Chain, groups: dict[int, Blocks], tokens: range) -> None:
        request, shards = tracked.request, self._shards
        groups = {group: blocks for group, blocks in groups.items() if blocks.keys}
        if not groups:
            return
        expendable = {}
        if tokens.stop > request.num_prompt_tokens and not self.answers.will_return(chain):
            for group, blocks in groups.items():
                size = shards.block_tokens[group]
                expendable[group] = blocks.keys[request.num_prompt_tokens // size - tokens.stop // size :]
        last_runs = {}
        for group, blocks in groups.items():
            window, stride = shards.window_blocks[group], shards.hit_tokens // shards.block_tokens[group]
            last_runs[group] = blocks
            if 0 < window < stride:
                groups[group], last_runs[group] = _windows_only(blocks, window, stride), _last(blocks, window)
        events = self._events.prepare(request, last_runs, tokens.stop) if self._events else []
        self._saves.add(request.request_id, groups, chain, tokens, events, expendable)


def _windows_only(blocks: Blocks, window: int, stride: int) -> Blocks:
    """A hit ends every `stride` blocks, as these do, and needs only the `window` before that."""
    count = len(blocks.keys)
    places = [place for place in range(count) if (count - 1 - place) % stride < window]
    return Blocks([blocks.keys[place] for place in places], [blocks.page_ids[place] for place in places])


def _last(blocks: Blocks, count: int) -> Blocks:
    return Blocks(blocks.keys[-count:], blocks.page_ids[-count:])
