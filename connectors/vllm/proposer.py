"""Drafting for vLLM. The worker's connector does the work, since only it learns whose each request is."""

import time
import weakref
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.tokenizers import cached_tokenizer_from_config

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.connectors.vllm.messages import Member, Roster
from ucm.connectors.vllm.roster import match_rows
from ucm.speculation import PMRTree
from ucm.speculation._native import MAX_NODES
from ucm.speculation.drafter import Drafter

_NAME = "ucm.connectors.vllm.UCMProposer"
_OPTIONS = ("path", "max_bytes", "tokenizer", "adaptive", "remember")

_running: "list[weakref.ref[Drafts]]" = []  # at most one: a process holds one worker


class UCMProposer:
    """The class that vLLM loads with `"method": "custom_class"`."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        if "UCMConnector" not in repr(vllm_config.kv_transfer_config):
            raise InvalidArgumentError("UCMProposer needs UCMConnector, which tells it each request's cache_salt")
        if not is_wanted(vllm_config):
            raise InvalidArgumentError(f"name the proposer as {_NAME}")
        if vllm_config.model_config.enable_prompt_embeds:  # their rows hold what other requests left there
            raise InvalidArgumentError("UCMProposer needs token ids: drop --enable-prompt-embeds")

    def load_model(self, *_: Any, **__: Any) -> None:
        """There is no draft model."""

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: NDArray[Any],
        token_ids_cpu: NDArray[Any],
        **_: Any,
    ) -> list[list[int]]:
        drafts = _running[0]() if _running else None
        if drafts is None or get_tensor_model_parallel_rank():  # the scheduler asks only the first rank
            return [[] for _ in sampled_token_ids]
        return drafts.propose(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)


def is_wanted(config: VllmConfig) -> bool:
    return bool(config.speculative_config and config.speculative_config.model == _NAME)


class Drafts:
    """One worker's drafters. `options` is the connector's `draft`."""

    def __init__(self, config: VllmConfig, options: Any) -> None:
        if not isinstance(options, Mapping):
            raise InvalidArgumentError(f'draft must be an object, such as {{"path": FOLDER}}, not {options!r:.60}')
        given = {checks.one_of("draft option", name, _OPTIONS): value for name, value in options.items()}
        if given.get("path") is not None and given.get("tokenizer") is None:
            given["tokenizer"] = cached_tokenizer_from_config(config.model_config)
        tokens = config.speculative_config.num_speculative_tokens
        self._tree = PMRTree(max_tokens=checks.whole_number("num_speculative_tokens", tokens, 1, MAX_NODES), **given)
        self._planner = self._tree.new_planner(None, may_branch=False)  # vLLM verifies only chains
        self._vocabulary = config.model_config.get_vocab_size()
        self._model_tokens = config.model_config.max_model_len
        self._drafters: dict[str, Drafter] = {}
        self._private: set[str] = set()  # requests that leave nothing behind
        self._roster = Roster([], [], None)
        self._proposed_at = 0.0
        _running[:] = [weakref.ref(self)]

    def erase_owner(self, owner: int) -> None:
        self._tree.erase_owner(owner)

    def begin_step(self, roster: Roster) -> None:
        self._roster = roster
        for request_id in roster.finished:
            if (drafter := self._drafters.pop(request_id, None)) and request_id not in self._private:
                drafter.remember()
            self._private.discard(request_id)
        self._private.update(member.request_id for member in roster.members if not member.may_remember)

    def propose(self, sampled: list[list[int]], lengths: NDArray[Any], tokens: NDArray[Any]) -> list[list[int]]:
        roster, self._roster = self._roster, Roster([], [], None)
        if roster.draft_tokens is None:
            self._planner.forget_time()
        else:
            self._planner.note_time(len(sampled), roster.draft_tokens, time.perf_counter() - self._proposed_at)
        matched = list(match_rows(roster, sampled, lengths, tokens))
        drafters = [self._caught_up(member, tokens[row, : lengths[row]]) for row, member in matched]
        depths = [max(0, min(member.end_tokens, self._model_tokens) - int(lengths[row]) - 1) for row, member in matched]
        proposals: list[list[int]] = [[] for _ in sampled]
        for (row, _), draft in zip(matched, self._planner.plan(drafters, depths, len(sampled)), strict=True):
            proposals[row] = [token for token, _, _ in draft]
        self._proposed_at = time.perf_counter()
        return proposals

    def _caught_up(self, member: Member, tokens: NDArray[Any]) -> Drafter:
        drafter = self._drafters.get(member.request_id)
        if drafter is None or drafter.length > member.mark[0]:  # vLLM takes back the token of a failed load
            prompt = tokens[: member.prompt_tokens].tolist()
            drafter = self._drafters[member.request_id] = self._tree.new_drafter(prompt, self._vocabulary, member.salt)
        drafter.commit(tokens[drafter.length :].tolist())
        return drafter
