"""Compressed contexts on the scheduler's side.

A request whose context is stored compressed gets placeholders in its place, one for each entry that stayed. Their
pages then load as any hit does. They must never be computed: if they do not all arrive, it gets its own prompt back.
"""

import itertools
import logging
import secrets
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.request import RequestStatus

from ucm.base.keys import chain, digest_of, pack_tokens
from ucm.base.owners import owned, owner_in
from ucm.compression import Compress, Guard
from ucm.compression.guard import Sample
from ucm.connectors.vllm.documents import prompts
from ucm.connectors.vllm.documents.chores import Chores, Pending
from ucm.connectors.vllm.documents.prompts import END_MARGIN_TOKENS
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.lookups import Lookup, Lookups
from ucm.connectors.vllm.messages import CompressContext, Control, ControlResult, Plan
from ucm.connectors.vllm.shards import Shards
from ucm.connectors.vllm.tracked import ALL_TOKENS, StandIn, Tracked
from ucm.connectors.vllm.wishes import Wishes

_log = logging.getLogger(__name__)

_FORMAT = b"compressed-pages-1"  # a change to how they are made needs another
_STEP_TOKENS = 16  # a context's length is a multiple of this


class _Context(NamedTuple):
    task: CompressContext
    stand_in: StandIn
    is_stored: bool


@dataclass
class _State:
    chain: Chain  # which the search is for
    search: "Lookup[list[_Context]] | None"  # for one context at most
    chore: Pending | None = None
    task: CompressContext | None = None  # once its prompt is shortened


class Contexts:
    def __init__(
        self,
        config: VllmConfig,
        setting: Compress,
        guard: Guard | None,
        shards: Shards,
        chores: Chores,
        lookups: Lookups,
        counts: Counter[str],
    ) -> None:
        self._most_tokens = int(config.model_config.max_model_len)
        self._settings = [setting]  # the one in force, and then those that the guard has rolled back from
        self._guard = guard
        self._special_tokens = shards.documents[0].special_tokens
        self._shards = shards
        self._chores = chores
        self._lookups = lookups
        self._counts = counts
        self._secret = secrets.token_bytes(32)  # so that no prompt has the hashes of a shortened one
        self._states: dict[str, _State] = {}
        self._control: Pending | None = None
        self._restored: dict[str, list[int]] = {}
        self.gauges = {"compression_ratio": setting.removed_share}  # those that have changed
        if guard:
            guard.watch(setting)

    def is_settled(self, tracked: Tracked) -> bool:
        """False for "ask again", as after its prompt has changed: vLLM's own hit was for the old one."""
        request = tracked.request
        if tracked.stand_in or tracked.chain is None or request.num_preemptions or tracked.failed_loads:
            return True
        state = self._states.get(request.request_id)
        if state is None or (state.search and state.chain is not tracked.chain):
            self._chores.cancel(state.chore if state else None)
            state = self._states[request.request_id] = _State(tracked.chain, self._start_search(tracked, tracked.chain))
        if state.search is None:
            return True
        if (contexts := state.search.result()) is None or (state.chore and not state.chore.is_over):
            return False
        if contexts and not contexts[0].is_stored and not state.chore:
            state.chore = self._chores.add(tracked, contexts[0].task, self._count_stored)
            return False
        state.search = None
        if not contexts or (state.chore and not state.chore.results[0]):
            return True
        state.task = contexts[0].task
        self._shorten(tracked, contexts[0].stand_in)
        return False

    def restore(self, tracked: Tracked) -> None:
        """Its context is missing or damaged, so all of it is computed."""
        assert tracked.stand_in is not None
        prompts.replace_prompt(tracked.request, prompt := tracked.stand_in.prompt)
        tracked.stand_in, tracked.exact_tokens, tracked.chain, tracked.lookup = None, ALL_TOKENS, None, None
        self._counts["lost_documents"] += 1
        if tracked.request.num_preemptions:
            self._restored[tracked.request.request_id] = prompt

    def write_into(self, plan: Plan) -> None:
        plan.restored_prompts, self._restored = self._restored, {}

    def finish(self, tracked: Tracked) -> None:
        request, state = tracked.request, self._states.pop(tracked.request.request_id, None)
        self._chores.cancel(state.chore if state else None)
        if not (state and state.task and tracked.stand_in and tracked.chain and request.num_output_tokens):
            return
        self._counts.update(compressed_requests=1, evicted_tokens=len(state.task.context) - state.task.kept_tokens)
        is_whole = request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
        is_free = self._control is None or self._control.is_over
        if self._guard and is_whole and is_free and tracked.wishes.save and self._guard.takes_sample():
            self._start_control(tracked, state.task, self._guard)

    def _start_search(self, tracked: Tracked, own: Chain) -> "Lookup[list[_Context]] | None":
        wishes, tokens, settings = tracked.wishes, tracked.request.prompt_token_ids, list(self._settings)
        if not wishes.reuse or wishes.chunk or settings[0].changes_nothing:
            return None
        return self._lookups.start(lambda: self._search(tokens, own.root, wishes, settings))

    def _search(self, tokens: list[int], root: bytes, wishes: Wishes, settings: list[Compress]) -> list[_Context]:
        """On another thread. Unless one is asked for, it is the longest whose first block is stored."""
        links = chain(_FORMAT, pack_tokens(tokens[:-1]), _STEP_TOKENS, ())  # the last token is computed for its logits
        if (wish := wishes.compress) is True:
            wish = max(prompts.texts_in(tokens, self._special_tokens), key=len).stop - END_MARGIN_TOKENS
        is_due = bool(wish)
        steps = max(0, min(wish // _STEP_TOKENS, len(links)))
        for setting in () if is_due else settings:
            if steps := self._longest_stored(tokens, root, links, setting):
                is_due = wishes.save and setting is not settings[0]  # it was asked for before a rollback
                break
        length, size = steps * _STEP_TOKENS, self._shards.hit_tokens
        kept_tokens = round(length * (1 - settings[0].removed_share) / size) * size
        if not 0 < kept_tokens < length:
            return []
        name, placeholders = (
            _name(str(settings[0]), links[steps - 1]),
            _placeholders(tokens[:length], kept_tokens, size),
        )
        keys = owned(chain(digest_of(root, name), pack_tokens(placeholders), size, ()), owner_in([root]))
        is_stored = self._shards.look_up({0: keys}, is_counted=False).match.blocks == len(keys)
        task = CompressContext(tokens[:length], settings[0], kept_tokens, keys)
        return [_Context(task, StandIn(name, placeholders, tokens, length), is_stored)] if is_stored or is_due else []

    def _longest_stored(self, tokens: list[int], root: bytes, links: list[bytes], setting: Compress) -> int:
        """In steps."""
        size, label = self._shards.hit_tokens, str(setting)
        if len(tokens) <= size:
            return 0
        first_block = pack_tokens(tokens[:size])
        keys = [chain(digest_of(root, _name(label, link)), first_block, size, ())[0] for link in links]
        stored = np.flatnonzero(self._shards.views[0][1].locate(keys))
        return int(stored[-1]) + 1 if len(stored) else 0

    def _shorten(self, tracked: Tracked, stand_in: StandIn) -> None:
        request = tracked.request
        request.max_tokens = min(request.max_tokens, self._most_tokens - request.num_prompt_tokens)
        prompts.replace_prompt(request, [*stand_in.placeholders, *stand_in.prompt[stand_in.context_tokens :]])
        prompts.fork_hashes(request, 0, digest_of(self._secret, stand_in.name))
        tracked.stand_in, tracked.exact_tokens, tracked.chain, tracked.lookup = stand_in, 0, None, None

    def _count_stored(self, stored: int | None) -> None:
        self._counts["stored_documents_compressed" if stored else "dropped_documents"] += 1

    def _start_control(self, tracked: Tracked, task: CompressContext, guard: Guard) -> None:
        assert tracked.stand_in is not None
        request, sampling = tracked.request, tracked.request.sampling_params
        question, answer = tracked.stand_in.prompt[len(task.context) :], list(request.output_token_ids)

        def on_end(result: ControlResult | None) -> None:
            if result is None:
                return
            try:
                scores = [result.agreement, 1.0]
                if guard.scoring:
                    scores = [float(guard.scoring([task.context, question], each)) for each in (answer, result.answer)]
            except Exception:  # it is the user's function
                _log.exception("the guard's sample was dropped")
                return
            self._add_sample(guard, task.setting, Sample(result.errors, result.evicted_attention, *scores))

        end_tokens = frozenset(filter(lambda each: each is not None, [sampling.eos_token_id, *sampling.stop_token_ids]))
        control = Control(task, question, answer, request.max_tokens if guard.scoring else 0, end_tokens)
        self._control = self._chores.add(tracked, control, on_end)

    def _add_sample(self, guard: Guard, setting: Compress, sample: Sample) -> None:
        before = guard.report()
        guard.add_sample(setting, sample)
        after = guard.report()
        for name in ("samples", "alerts", "rollbacks"):
            self._counts[f"guard_{name}"] += getattr(after, name) - getattr(before, name)
        if guard.current_setting and guard.current_setting is not self._settings[0]:
            self._settings.insert(0, guard.current_setting)
            self.gauges["compression_ratio"] = guard.current_setting.removed_share
        if after.score is not None and after.control_score is not None:
            self.gauges |= {"guard_score": after.score, "guard_control_score": after.control_score}
            self.gauges |= {"guard_error": max(after.errors), "guard_evicted_attention": max(after.evicted_attention)}


def _name(setting: str, link: bytes) -> bytes:
    return digest_of(setting.encode(), link)


def _placeholders(context: list[int], count: int, page_tokens: int) -> list[int]:
    """The first page's are the context's own, so its key is known before the length is. The others are its distinct
    tokens, as far as they fit, since a repetition penalty looks at those."""
    distinct = itertools.cycle(dict.fromkeys(context[page_tokens:]))
    return [*context[:page_tokens], *itertools.islice(distinct, count - page_tokens)]
