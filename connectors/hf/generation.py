"""The one generation loop, and the interface behind which the ways to run a model differ."""

import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Protocol

from ucm.connectors.hf.sampling import Sampler
from ucm.connectors.hf.watch import Watch
from ucm.reuse import ReuseStats
from ucm.sparse import SparseStats
from ucm.speculation import DraftStats

Prompt = list[list[int]]  # its parts, of which the last is the question


@dataclass
class Result:
    tokens: list[int] = field(default_factory=list)  # the new ones, with the end-of-sequence token
    reused_tokens: int = 0  # prompt tokens that were loaded; chunk reuse computes some of them again
    ttft_s: float = 0.0  # from the call to the first token
    kv_bytes: int = 0  # of this sequence, in the model's own memory at the end
    log_probs: list[float] = field(default_factory=list)  # only from `Runner.log_probs`
    sparse: SparseStats | None = None  # unless the request stayed dense
    reuse: ReuseStats | None = None  # from a runner that reuses chunks
    draft: DraftStats | None = None  # if it was decoded with drafting
    sequences: list[list[int]] | None = None  # if several were asked for. The rest of the result is the first's.


class Decoder(Protocol):
    """Computes one request. It owns the KV, and knows which of it is exact enough to store.

    Chunk reuse and compression are other ways to `prefill`, and sparse attention and drafting other ways to
    `step`. Stopping, streaming and timing stay in `generate`.
    """

    def prefill(self, row: int) -> int:
        """Reads one prompt, and returns its first new token."""

    def step(self, last_tokens: list[int]) -> list[list[int]]:
        """One or more further tokens for each row. Those of rows that have ended are ignored."""

    def finish(self, results: list[Result]) -> None:
        """Saves what it can, and fills in the figures. Also called after an error."""

    def learn(self) -> None:
        """Work that only serves later requests. Not called after an error or Ctrl-C."""


def generate(
    decoder: Decoder, watch: Watch, results: list[Result], samplers: list[Sampler], started_at: float
) -> Generator[tuple[int, int], None, None]:
    """Fills `results`, one for each prompt, and yields (row, token) as soon as each token is known."""

    def is_running(row: int) -> bool:
        return len(results[row].tokens) < samplers[row].answer_tokens

    def accept(row: int, tokens: list[int]) -> Generator[tuple[int, int], None, None]:
        for token in tokens:
            if is_running(row):
                results[row].tokens.append(token)
                yield row, token

    has_failed = False
    try:
        for row, result in enumerate(results):
            first = decoder.prefill(row)
            result.ttft_s = time.perf_counter() - started_at
            yield from accept(row, [first])
        while any(map(is_running, range(len(results)))):
            watch.holds()  # what changes the model for a few steps may be gone by the end
            for row, tokens in enumerate(decoder.step([result.tokens[-1] for result in results])):
                yield from accept(row, tokens)
    except BaseException as error:
        has_failed = not isinstance(error, GeneratorExit)
        raise
    finally:
        decoder.finish(results)
        if not has_failed:
            decoder.learn()
