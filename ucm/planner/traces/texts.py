"""Turns logged prompts into block ids. Nothing else is kept of their text."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np

from ucm.planner.traces.fields import input_tokens_field, name_id, output_tokens_field, tokens_field
from ucm.planner.traces.prompts import Chat, answer_of, prompts_of, responses_in
from ucm.planner.traces.tokenizer import Tokenizer
from ucm.planner.traces.trace import TraceBuilder, as_array, block_hashes

_log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 20  # a tokenizer spreads a batch over all cores
_MOST_LENGTH_ERROR = 0.1


class _Waiting(NamedTuple):
    arrival_s: float
    prompt: str | list[int]
    is_rendered: bool
    answer: str | int  # or its length
    scope: int
    stated_tokens: int  # of the prompt, by the log; 0 if it does not say


class Texts:
    def __init__(self, builder: TraceBuilder, tokenizer_source: str | None, block_tokens: int) -> None:
        self._builder = builder
        self._tokenizer_source = tokenizer_source
        self._block_tokens = block_tokens
        self._waiting: list[_Waiting] = []
        self._waiting_characters = 0
        self._has_warned_of_media = False
        self._stated_tokens = self._found_tokens = 0  # over the prompts whose length the log states

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_source)

    def add(self, arrival_s: float, record: dict[str, Any], request: dict[str, Any]) -> None:
        """`request` is the part of `record` with the prompt."""
        prompts = prompts_of(request)
        responses = responses_in(record)
        answer = self._answer(responses, request, len(prompts))
        stated_tokens = next(filter(None, map(input_tokens_field, responses)), 0) // len(prompts)
        scope = name_id(str(request["cache_salt"])) if request.get("cache_salt") else 0
        for prompt in prompts:
            plain = self._rendered(prompt) if isinstance(prompt, Chat) else prompt
            self._waiting.append(_Waiting(arrival_s, plain, isinstance(prompt, Chat), answer, scope, stated_tokens))
            self._waiting_characters += len(plain) + (len(answer) if isinstance(answer, str) else 0) + 1
        # The first goes alone, so that a missing tokenizer shows at once.
        if self._waiting_characters > _BATCH_CHARACTERS or not len(self._builder):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_characters = self._waiting, [], 0
        raw = self._encoded([each.prompt for each in waiting if not each.is_rendered], with_special_tokens=True)
        rendered = self._encoded([each.prompt for each in waiting if each.is_rendered], with_special_tokens=False)
        answers = self._encoded([each.answer for each in waiting], with_special_tokens=False)
        for each in waiting:
            tokens = (
                each.prompt if isinstance(each.prompt, list) else (rendered if each.is_rendered else raw)[each.prompt]
            )
            output_tokens = each.answer if isinstance(each.answer, int) else len(answers[each.answer])
            ids = block_hashes(np.array(tokens, dtype=np.uint64), self._block_tokens)
            self._builder.add(each.arrival_s, len(tokens), output_tokens, as_array(ids), each.scope)
            if each.stated_tokens:
                self._stated_tokens += each.stated_tokens
                self._found_tokens += len(tokens)

    def warn_of_other_lengths(self) -> None:
        if abs(self._found_tokens - self._stated_tokens) > _MOST_LENGTH_ERROR * self._stated_tokens:
            _log.warning(
                "the prompts have %d tokens, but the log says %d: it may cut or mask them, or be of another model",
                self._found_tokens,
                self._stated_tokens,
            )

    def _encoded(self, values: list[Any], with_special_tokens: bool) -> dict[str, list[int]]:
        """Of those that are text."""
        if not (texts := list({value for value in values if isinstance(value, str)})):
            return {}
        return dict(zip(texts, self._tokenizer.encode(texts, with_special_tokens), strict=True))

    def _answer(self, responses: list[dict[str, Any]], request: dict[str, Any], prompts: int) -> str | int:
        if tokens := next(filter(None, map(output_tokens_field, responses)), 0):
            return tokens // prompts
        if request.get("ignore_eos") is True:
            return tokens_field(request, "max_completion_tokens") or tokens_field(request, "max_tokens")
        return (answer_of(responses) if self._tokenizer_source else "") or 0

    def _rendered(self, chat: Chat) -> str:
        if chat.has_media and not self._has_warned_of_media:
            self._has_warned_of_media = True
            _log.warning("the log has pictures or sounds: they tell prompts apart, but their tokens are not counted")
        return self._tokenizer.render(chat)
