"""Decoding on compressed KV, and the guard's uncompressed control."""

import collections
import itertools
import logging
from dataclasses import replace

import torch

from ucm.compression.comparison import COMPARED_TOKENS, Comparison
from ucm.compression.guard import Guard, Sample
from ucm.compression.settings import Compress
from ucm.connectors.hf.compressed import CompressedCache
from ucm.connectors.hf.compressor import Compressor
from ucm.connectors.hf.decoders.exact import ExactDecoder
from ucm.connectors.hf.generation import Prompt, Result, generate
from ucm.connectors.hf.sampling import Sampler
from ucm.connectors.hf.sequence import Context

_log = logging.getLogger(__name__)


class CompressingDecoder:
    """For one prompt. All its parts but the last are the context; a prompt of one part is all context."""

    def __init__(self, context: Context, compressor: Compressor, prompt: Prompt, sampler: Sampler) -> None:
        self._context = context
        self._compressor = compressor
        self._prompt = prompt
        self._sampler = sampler
        self._cache = CompressedCache(context, compressor)
        has_question = bool(prompt[-1]) and any(prompt[:-1])
        self._context_parts, self._question = (prompt[:-1], prompt[-1]) if has_question else (prompt, [])

    def prefill(self, row: int) -> int:
        logits = self._cache.read_context(self._context_parts, not self._question, self._question)
        logits = self._cache.feed(self._question) if self._question or logits is None else logits
        self._cache.end_prompt()
        return self._choose(logits)

    def step(self, last_tokens: list[int]) -> list[list[int]]:
        self._cache.close()  # behind the first token
        return [[self._choose(self._cache.feed(last_tokens))]]

    def finish(self, results: list[Result]) -> None:
        self._cache.close()
        self._cache.report(results[0])

    def learn(self) -> None:
        self._cache.learn()

    def _choose(self, logits: torch.Tensor) -> int:
        return self._sampler(logits)[0]


class SampledDecoder(CompressingDecoder):
    """At its end, an uncompressed control reads the same tokens, and the last of them are compared."""

    def __init__(
        self,
        context: Context,
        compressor: Compressor,
        prompt: Prompt,
        sampler: Sampler,
        guard: Guard,
        max_new_tokens: int,
    ) -> None:
        super().__init__(context, compressor, prompt, sampler)
        self._guard = guard
        self._max_new_tokens = max_new_tokens
        self._likeliest: list[int] = []
        self._comparison = Comparison(self._cache.kv)

    def finish(self, results: list[Result]) -> None:
        super().finish(results)
        answer, self._cache.kv.watcher = results[0].tokens, None
        tokens = [*itertools.chain(*self._prompt), *answer[:-1]]
        count = min(COMPARED_TOKENS, len(self._question) + len(answer) - 1)
        is_whole = answer and len(answer) == self._sampler.answer_tokens
        if not is_whole or count < 1:
            return
        try:
            self._guard.add_sample(self._compressor.setting, self._compare(tokens, count, answer))
        except Exception:  # the control may not fit in memory, and the user's functions may fail
            _log.exception("the guard's sample was dropped")

    def _choose(self, logits: torch.Tensor) -> int:
        self._likeliest.append(int(logits.argmax()))
        return super()._choose(logits)

    def _answer_exactly(self) -> list[int]:
        context, samplers, result = self._context, [self._sampler.anew()], Result()
        decoder = ExactDecoder(context, [self._prompt], samplers, self._max_new_tokens)
        collections.deque(generate(decoder, context.watch, [result], samplers, 0), maxlen=0)
        return result.tokens

    def _compare(self, tokens: list[int], count: int, answer: list[int]) -> Sample:
        control = CompressedCache(self._context, replace(self._compressor, setting=Compress()))
        control.start_on_exact_prefix(tokens, len(tokens) - count)
        if before := tokens[control.get_seq_length() : -count]:
            control.feed(before)
        self._comparison.watch_control(control.kv)
        theirs = control.feed(tokens[-count:], min(count, len(answer))).argmax(-1).tolist()
        errors, evicted = self._comparison.errors, self._comparison.evicted_attention
        if score := self._guard.scoring:
            return Sample(
                errors, evicted, float(score(self._prompt, answer)), float(score(self._prompt, self._answer_exactly()))
            )
        agreed = sum(one == other for one, other in zip(theirs, self._likeliest[-len(theirs) :], strict=True))
        return Sample(errors, evicted, agreed / len(theirs), 1.0)
