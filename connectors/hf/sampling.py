"""Turns one sequence's logits into tokens, by the rules that transformers makes for it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList


@dataclass(frozen=True)
class Rules:
    """For one sequence. Some processors keep a state, so no two sequences share them."""

    prompt_ids: torch.Tensor | None = None  # [1, tokens]
    max_new_tokens: int = sys.maxsize
    end_tokens: frozenset[int] = frozenset()
    draws: bool = False  # and does not take the likeliest
    processors: LogitsProcessorList = field(default_factory=LogitsProcessorList)
    criteria: StoppingCriteriaList = field(default_factory=StoppingCriteriaList)  # but for the length and end tokens


class Sampler:
    """It is called once for each new token, in order. Tokens behind the sequence's end mean nothing."""

    def __init__(self, make_rules: Callable[[], Rules] = Rules, seed: int | None = None) -> None:
        self._make_rules = make_rules
        self._rules = make_rules()
        self.answer_tokens = self._rules.max_new_tokens  # the most, until the sequence has ended
        self._made_tokens = 0
        self._ids = self._rules.prompt_ids if self._rules.processors or self._rules.criteria else None
        self._seed = seed
        self._generator: torch.Generator | None = None

    @property
    def has_ended(self) -> bool:
        return self._made_tokens >= self.answer_tokens

    @property
    def takes_likeliest(self) -> bool:
        return self.has_ended or not (self._rules.draws or self._rules.processors)

    @torch.inference_mode()
    def __call__(self, logits: torch.Tensor) -> list[int]:
        """The one token for [1, vocabulary]."""
        if self.takes_likeliest:
            return [self.take(int(logits.argmax()))]
        scores = logits.to(torch.float32, copy=True)  # some processors write to it
        if self._ids is not None:
            scores = self._rules.processors(self._ids, scores)  # type: ignore[arg-type]
        if not self._rules.draws:
            return [self.take(int(scores.argmax()))]
        if self._generator is None and self._seed is not None:
            self._generator = torch.Generator(logits.device).manual_seed(self._seed)
        return [self.take(int(torch.multinomial(scores.softmax(dim=-1), 1, generator=self._generator)))]

    def take(self, token: int) -> int:
        """In place of a call, for one who has found the likeliest token of many rows at once."""
        if self.has_ended:
            return token
        self._made_tokens += 1
        is_last = token in self._rules.end_tokens
        if self._ids is not None:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], 1)
            if self._rules.criteria:
                is_last |= bool(self._rules.criteria(self._ids, None))
        if is_last:
            self.answer_tokens = self._made_tokens
        return token

    def anew(self) -> "Sampler":
        """For the same sequence from its start. With a seed, it draws the same numbers."""
        return Sampler(self._make_rules, self._seed)


def chooser(samplers: Sequence[Sampler], logits: torch.Tensor) -> Callable[[int, int], int]:
    """Gives a row its next token, from one place in [places, vocabulary]."""
    if not all(sampler.takes_likeliest for sampler in samplers):
        return lambda row, place: samplers[row](logits[place : place + 1])[0]
    likeliest = logits.argmax(dim=-1).tolist()  # one wait for the device, and not one for each token
    return lambda row, place: samplers[row].take(likeliest[place])
