"""Multi-turn chats whose KV is four times vLLM's own cache, their figures, and UCM's aims for those."""

import random
import statistics
import time
from typing import NamedTuple

from vllm_engine import Answer, Engine

CHATS, NO_REUSE = "Chats", "No reuse"

_TIMES_THE_CACHE = 4
_MOST_LOSS = 0.02  # with no reuse


class Chats(NamedTuple):
    chats: int
    turns: int
    opening_tokens: int
    question_tokens: int
    answer_tokens: int
    concurrency: int
    requests_without_reuse: int
    resends: bool = True  # or else each turn starts new chats

    @property
    def tokens(self) -> int:
        """Of one chat at its end."""
        return self.opening_tokens + self.turns * (self.question_tokens + self.answer_tokens)

    @property
    def cache_tokens(self) -> int:
        return self.chats * self.tokens // _TIMES_THE_CACHE

    def without_reuse(self) -> "Chats":
        """In short turns, since contenders can only alternate between those."""
        chats = 2 * self.concurrency
        return self._replace(chats=chats, turns=self.requests_without_reuse // chats, resends=False)


class Figures(NamedTuple):
    median_ms: float
    p90_ms: float
    requests_per_s: float
    cached_percent: float

    def named(self) -> list[tuple[str, str, float]]:
        """Each with its unit."""
        names = "median first token", "P90 first token", "throughput", "prompt tokens not computed"
        return list(zip(names, ("ms", "ms", "requests/s", "%"), self, strict=True))


class Replay:
    """All chats take a turn before any takes its next, so vLLM's own cache has lost most of what comes back."""

    def __init__(self, engine: Engine, chats: Chats, vocabulary: int, seed: int) -> None:
        self._engine = engine
        self._chats = chats
        self._vocabulary = range(vocabulary)
        self._random = random.Random(seed)
        self._histories: list[list[int]] = []
        self._answers: list[Answer] = []
        self._prompt_tokens = 0
        self._busy_s = 0.0

    def take_turn(self) -> None:
        chats = self._chats
        if not (self._histories and chats.resends):
            self._histories = [self._text(chats.opening_tokens) for _ in range(chats.chats)]
        prompts = [history + self._text(chats.question_tokens) for history in self._histories]
        started_at = time.perf_counter()
        answers = self._engine.ask(prompts, chats.answer_tokens, chats.concurrency)
        self._busy_s += time.perf_counter() - started_at
        self._histories = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
        self._answers += answers
        self._prompt_tokens += sum(map(len, prompts))

    def figures(self) -> Figures:
        tenths = statistics.quantiles([1e3 * each.first_token_s for each in self._answers], n=10, method="inclusive")
        cached_share = sum(answer.cached_tokens for answer in self._answers) / self._prompt_tokens
        return Figures(tenths[4], tenths[8], len(self._answers) / self._busy_s, 100 * cached_share)

    def _text(self, tokens: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=tokens)


def misses_in_chats(figures: dict[str, Figures]) -> list[str]:
    """UCM has to be the best."""
    return [
        f"{CHATS}: {name} is {loss:.1%} worse than with {rival}"
        for rival, theirs in figures.items()
        for name, loss in _losses(figures["ucm"], theirs).items()
        if loss > 0
    ]


def misses_without_reuse(figures: dict[str, Figures]) -> list[str]:
    return [
        f"{NO_REUSE}: {name} is {loss:.1%} worse than with no connector"
        for name, loss in _losses(figures["ucm"], figures["plain"]).items()
        if loss > _MOST_LOSS
    ]


def _losses(own: Figures, theirs: Figures) -> dict[str, float]:
    return {
        "the median first token": own.median_ms / theirs.median_ms - 1,
        "the P90 first token": own.p90_ms / theirs.p90_ms - 1,
        "throughput": 1 - own.requests_per_s / theirs.requests_per_s,
    }
