"""Chunk reuse on the scheduler's side: it has documents stored, and finds them in prompts."""

import math
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ucm.connectors.vllm.documents import prompts
from ucm.connectors.vllm.documents.chores import Chores, Pending
from ucm.connectors.vllm.documents.prompts import END_MARGIN_TOKENS, START_MARGIN_TOKENS
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.lookups import Lookup, Lookups
from ucm.connectors.vllm.messages import DocumentTraits, Rebuilt, StoreChunks
from ucm.connectors.vllm.tracked import ALL_TOKENS, Tracked
from ucm.reuse import ChunkReuse
from ucm.reuse.chunks import Chunks, Found, behind
from ucm.reuse.learner import Learner
from ucm.store.store import Store

_LEAST_CHUNK_TOKENS = 32  # a shorter match is likely to be a common phrase
_LEAST_REUSED_SHARE = 0.25  # of what is left to compute. vLLM's own passes are faster than a repair's, and exact.
_PAUSE_S = 60  # of learning, after a document could not be stored


class _Search(NamedTuple):
    found: list[Found]
    recurring: list[list[int]]  # texts that are worth storing


@dataclass
class _State:
    chain: Chain  # which the search is for
    search: Lookup[_Search] | None = None
    chore: Pending | None = None
    was_seen: bool = False  # by the learner
    was_exact: bool = True  # before the rebuild that is under way
    has_failed: bool = False


class Reuse:
    def __init__(
        self,
        setting: ChunkReuse,
        store: Store,
        ranks: list[DocumentTraits],
        page_tokens: int,
        chores: Chores,
        lookups: Lookups,
        counts: Counter[str],
    ) -> None:
        self._setting = setting
        self._store = store
        self._ranks = ranks
        self._page_tokens = page_tokens
        self._chores = chores
        self._lookups = lookups
        self._counts = counts
        self._learner = Learner(ranks[0].chunk_spec.block_tokens)
        self._paused_until = -math.inf
        self._states: dict[str, _State] = {}

    def chunks_behind(self, tracked: Tracked, exact_tokens: int) -> list[Found] | None:
        """Those to rebuild the prompt from, behind its exact hit. None for "ask again"."""
        request, chain = tracked.request, tracked.chain
        if chain is None or tracked.stand_in:
            return []
        state = self._states.get(request.request_id)
        if state is None or state.chain is not chain:
            self.forget(request.request_id)
            state = self._states[request.request_id] = _State(chain)
            if tracked.wishes.chunk:
                self._have_stored(tracked, state, self._documents_in(request.prompt_token_ids))
        if state.chore and not state.chore.is_over:
            return None
        is_exact = tracked.wishes.chunk or not tracked.wishes.reuse or self._setting.recomputed_share == 1
        if is_exact or state.has_failed or request.num_prompt_tokens - exact_tokens <= _LEAST_CHUNK_TOKENS:
            return []
        if state.search is None:
            may_learn = self._setting.learn and tracked.wishes.save
            learns = may_learn and not state.was_seen and time.monotonic() > self._paused_until
            tokens, state.was_seen = request.prompt_token_ids, True
            state.search = self._lookups.start(lambda: self._search(tokens, chain.root, exact_tokens, learns))
        if (search := state.search.result()) is None:
            return None
        if search.recurring:
            state.search = None
            self._have_stored(tracked, state, search.recurring)
            return None
        return self._usable(tracked, search.found, exact_tokens)

    def begin_rebuild(self, tracked: Tracked, found: list[Found]) -> None:
        """A repair depends on its question, so no other request gets its blocks."""
        self._states[tracked.request.request_id].was_exact = tracked.is_exact
        tracked.exact_tokens = min(found[0].start, tracked.exact_tokens)
        prompts.fork_hashes(tracked.request, found[0].start // self._page_tokens, secrets.token_bytes(32))

    def end_rebuild(self, tracked: Tracked | None, rebuilt: Rebuilt | None) -> None:
        if rebuilt:
            self._counts.update(reused_tokens=rebuilt.chunk_tokens, lost_documents=rebuilt.lost_chunks)
        elif tracked:  # vLLM starts it again
            state = self._states[tracked.request.request_id]
            state.has_failed = True
            self._counts["failed_loads"] += 1
            if state.was_exact:
                tracked.exact_tokens = ALL_TOKENS
                prompts.unfork_hashes(tracked.request)

    def forget(self, request_id: str) -> None:
        if state := self._states.pop(request_id, None):
            self._chores.cancel(state.chore)

    def _documents_in(self, tokens: list[int]) -> list[list[int]]:
        size, documents = self._ranks[0].chunk_spec.block_tokens, []
        for text in prompts.texts_in(tokens, self._ranks[0].special_tokens):
            count = (len(text) - START_MARGIN_TOKENS - END_MARGIN_TOKENS) // size * size
            if count >= _LEAST_CHUNK_TOKENS:
                documents.append(tokens[text.stop - END_MARGIN_TOKENS - count : text.stop - END_MARGIN_TOKENS])
        return documents

    def _have_stored(self, tracked: Tracked, state: _State, documents: list[list[int]]) -> None:
        def on_end(stored: int | None) -> None:
            self._counts.update(stored_documents_chunk=stored or 0, dropped_documents=stored is None)
            if stored is None:
                self._paused_until = time.monotonic() + _PAUSE_S

        traits, size = self._ranks[0], self._ranks[0].chunk_spec.block_tokens
        most_tokens = max(0, traits.positions - len(traits.lead_in)) // size * size
        if documents:
            task = StoreChunks([each[:most_tokens] for each in documents], state.chain.root)
            state.chore = self._chores.add(tracked, task, on_end)

    def _search(self, tokens: list[int], scope: bytes, exact_tokens: int, learns: bool) -> _Search:
        """On another thread."""
        by_rank = [Chunks(self._store, each.chunk_spec, scope, each.lead_in) for each in self._ranks]
        found = list(by_rank[0].search(tokens[:-1]))  # the last token is computed for its logits
        for chunks in by_rank[1:]:
            found = [chunks.stored_part(each) for each in found]
        found = [each for each in found if each.stop - each.start >= _LEAST_CHUNK_TOKENS]
        covered = [range(exact_tokens), *(range(each.start, each.stop) for each in found)]
        recurring = self._learner.recurring(tokens[:-1], scope, covered) if learns else []
        for chunks in by_rank:
            chunks.prefetch([each for each in found if each.stop > exact_tokens])
        return _Search(found, [tokens[each.start : each.stop] for each in recurring])

    def _usable(self, tracked: Tracked, found: list[Found], exact_tokens: int) -> list[Found]:
        request = tracked.request
        found = behind(found, max(1, exact_tokens))  # a prompt's first tokens are its attention sinks
        reused_tokens = sum(each.stop - each.start for each in found)
        if not found or reused_tokens < _LEAST_REUSED_SHARE * (request.num_prompt_tokens - exact_tokens):
            return []
        has_hash_to_fork = found[0].start // self._page_tokens < request.num_tokens // self._page_tokens
        return found if has_hash_to_fork else []
