"""Generated traffic, for those who have no trace yet. The shapes are assumptions; docs/planner.md lists them."""

import heapq
import itertools
import math
import random
from array import array
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.trace import MAX_BLOCK_IDS, MAX_BLOCK_TOKENS, MAX_REQUESTS, Trace, TraceBuilder, check_pace

DEFAULT_BLOCK_TOKENS = 256

_SAMPLE_REQUESTS = 2000  # enough to tell how many ids all will have
_CHAT_TURNS = 5
_CHAT_SYSTEM_PROMPTS = 20
_AGENT_STEPS = 30
_AGENT_KINDS = 4
_CONTEXT_TOKENS = 128_000  # a longer history is summarized
_RAG_DOCUMENTS = 5000
_RAG_TOPICS = 20_000
_RAG_DOCUMENTS_PER_PROMPT = 4


class _Turn(NamedTuple):
    prompt: "_Prompt"
    output_tokens: int
    pause_s: float  # until the session's next turn


class _Prompt:
    """Text that grows at its end. Each full block is named after all the pieces up to its last token."""

    def __init__(self, block_tokens: int, numbers: dict[Hashable, int], fresh: Iterator[int]) -> None:
        self._block_tokens, self._numbers, self._fresh = block_tokens, numbers, fresh
        self.clear()

    def clear(self) -> None:
        self.ids, self.tokens, self._so_far = array("Q"), 0, 0

    def extend(self, tokens: int, shared_as: Hashable = None) -> None:
        number = next(self._fresh)
        self._so_far = number if shared_as is None else self._numbers.setdefault((self._so_far, shared_as), number)
        self.tokens += tokens
        self.ids.extend([self._so_far] * (self.tokens // self._block_tokens - len(self.ids)))


def _spread(rng: random.Random, median: float, sigma: float = 0.8) -> float:
    """Log-normal, cut at three deviations."""
    return median * math.exp(sigma * max(-3, min(3, rng.gauss(0, 1))))


def _tokens(rng: random.Random, median: int, sigma: float = 0.8) -> int:
    return math.ceil(_spread(rng, median, sigma))


def _popular(rng: random.Random, choices: int) -> int:
    """Close to Zipf's law: choice k has a chance in proportion to 1 / k."""
    return int((choices + 1) ** rng.random())


def _shared_tokens(name: str, median: int) -> int:
    return _tokens(random.Random(name), median, sigma=0.4)


def _dialogue(
    rng: random.Random, prompt: _Prompt, system: tuple[str, int], turns: int, medians: tuple[int, int, float]
) -> Iterator[_Turn]:
    (name, system_tokens), (new_tokens, output_tokens, pause_s) = system, medians
    while True:
        if not 0 < prompt.tokens < _CONTEXT_TOKENS:
            prompt.clear()
            prompt.extend(_shared_tokens(name, system_tokens), shared_as=name)
        prompt.extend(_tokens(rng, new_tokens, sigma=1.2))
        turn = _Turn(prompt, _tokens(rng, output_tokens), _spread(rng, pause_s, sigma=1.0))
        yield turn
        if rng.random() < 1 / turns:
            return
        prompt.extend(turn.output_tokens)


def _chat(rng: random.Random, prompt: _Prompt) -> Iterator[_Turn]:
    system = f"assistant {_popular(rng, _CHAT_SYSTEM_PROMPTS)}", 1000
    return _dialogue(rng, prompt, system, _CHAT_TURNS, medians=(200, 300, 60.0))


def _agent(rng: random.Random, prompt: _Prompt) -> Iterator[_Turn]:
    system = f"tools {_popular(rng, _AGENT_KINDS)}", 12_000
    return _dialogue(rng, prompt, system, _AGENT_STEPS, medians=(600, 200, 10.0))


def _rag(rng: random.Random, prompt: _Prompt) -> Iterator[_Turn]:
    """Questions on one topic retrieve the same documents, but now and then in another order."""
    topic = random.Random(_popular(rng, _RAG_TOPICS))
    documents = [f"document {_popular(topic, _RAG_DOCUMENTS)}" for _ in range(_RAG_DOCUMENTS_PER_PROMPT)]
    if rng.random() < 0.3:
        rng.shuffle(documents)
    prompt.extend(500, shared_as="instructions")
    for document in documents:
        prompt.extend(_shared_tokens(document, 1500), shared_as=document)
    prompt.extend(_tokens(rng, 50))
    yield _Turn(prompt, _tokens(rng, 250), 0.0)


class _Workload(NamedTuple):
    session: Callable[[random.Random, _Prompt], Iterator[_Turn]]
    mean_turns: int
    requests_per_s: float


WORKLOADS = {
    "chat": _Workload(_chat, _CHAT_TURNS, 2.0),
    "agent": _Workload(_agent, _AGENT_STEPS, 1.0),
    "rag": _Workload(_rag, 1, 2.0),
}


def generate(
    kind: str,
    requests: int,
    seed: int = 0,
    *,
    requests_per_s: float | None = None,
    block_tokens: int = DEFAULT_BLOCK_TOKENS,
) -> Trace:
    """Sessions start at random, at the pace that gives `requests_per_s` once the first of them have ended."""
    workload = WORKLOADS[checks.one_of("workload", kind, WORKLOADS)]
    checks.whole_number("requests", requests, 1, MAX_REQUESTS)
    checks.whole_number("block_tokens", block_tokens, 1, MAX_BLOCK_TOKENS)
    rate = workload.requests_per_s if requests_per_s is None else requests_per_s
    check_pace(rate)
    rng, builder, fresh = random.Random(seed), TraceBuilder(), itertools.count(1)
    numbers: dict[Hashable, int] = {}
    waiting: list[tuple[float, int, Iterator[_Turn]]] = []
    next_session_s = 0.0
    while len(builder) < requests:
        if not waiting or next_session_s <= waiting[0][0]:
            session = workload.session(rng, _Prompt(block_tokens, numbers, fresh))
            heapq.heappush(waiting, (next_session_s, next(fresh), session))
            next_session_s += rng.expovariate(rate / workload.mean_turns)
        now_s, number, session = heapq.heappop(waiting)
        if turn := next(session, None):
            builder.add(now_s, turn.prompt.tokens, turn.output_tokens, turn.prompt.ids)
            heapq.heappush(waiting, (now_s + turn.pause_s, number, session))
            if len(builder) % _SAMPLE_REQUESTS == 0:
                _refuse_too_many_ids(builder, requests)
    return builder.build(block_tokens)


def _refuse_too_many_ids(builder: TraceBuilder, requests: int) -> None:
    """Before they are all made. Prompts grow as sessions go on, so the estimate is low."""
    if (expected_ids := builder.block_ids * requests // len(builder)) > MAX_BLOCK_IDS:
        raise InvalidArgumentError(
            f"a trace may have {MAX_BLOCK_IDS:,} block ids, and these requests would have about {expected_ids:,}; "
            "lower --requests, or raise --block-tokens"
        )
