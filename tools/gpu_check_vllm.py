"""A step of gpu_check.py: times one vLLM engine on a random model, compares its hits with resident prompts,
and replays the chats of vllm_chats.py.

The report is written anew after each figure, so that a step which runs out of time keeps what it has.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check_models import LLAMA_8B, TINY
from vllm_chats import CHATS, NO_REUSE, Chats, Replay
from vllm_contenders import CONTENDERS, transfer_config, why_not_run
from vllm_engine import NEW_TOKENS, Answer, Engine, cpu_arguments

_TAIL_TOKENS = 8  # beyond a prompt's last whole block, so that a hit and a resident prompt compute the same ones
_PROMPTS_OF_A_LENGTH = 3
_DOCUMENT_OPTIONS = {"reuse": "adaptive", "compress": "kvzip,ratio=0.75"}
_MOST_SUM_ERROR = 0.001  # rounding cancels out in the sums, and keys that were not turned move them by more


class Sizes(NamedTuple):
    model: dict[str, Any]
    short_tokens: int
    long_tokens: int  # one such prompt fits in vLLM's cache
    chats: Chats
    tier_bytes: int  # all that is asked for again fits


_ON_A_GPU = Sizes(LLAMA_8B, 2048, 16384, Chats(32, 6, 1024, 224, 32, 4, 48), 20 << 30)
_IN_REHEARSAL = Sizes(TINY, 128, 512, Chats(8, 2, 256, 60, 4, 2, 8), 64 << 20)


@dataclass
class Report:
    path: str
    setup: str = ""
    why_not_run: str | None = None
    faults: list[str] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, value: float, unit: str) -> None:
        self.figures.append({"name": name, "value": value, "unit": unit})
        self.write()

    def expect(self, condition: bool, fault: str) -> None:
        if not condition:
            self.faults.append(fault)
            self.write()

    def write(self) -> None:
        (draft := Path(f"{self.path}.new")).write_text(json.dumps(asdict(self)))
        draft.replace(self.path)


class Trials:
    def __init__(self, engine: Engine, sizes: Sizes, contender: str, report: Report) -> None:
        self._engine = engine
        self._sizes = sizes
        self._contender = contender
        self._has_tier = contender != "plain"
        self._report = report
        self._random = random.Random(0)

    def run(self) -> None:
        self._warm_up()
        if self._contender != "lmcache":  # there is no time for more than its replay
            self._first_tokens(self._sizes.short_tokens)
            self._first_tokens(self._sizes.long_tokens)
        self._replay(CHATS, self._sizes.chats, seed=1)
        self._replay(NO_REUSE, self._sizes.chats.without_reuse(), seed=2)

    def _warm_up(self) -> None:
        """One save and one load, which may compile kernels. It also shows that other KV would change an answer."""
        prompt = self._prompt(self._sizes.short_tokens)
        half = len(prompt) // 2
        answer, other = self._engine.ask_in_turn([prompt, prompt[:half][::-1] + prompt[half:]])
        self._report.expect(answer.tokens != other.tokens, "the model's answers do not depend on the KV")
        self._engine.reset()
        self._engine.ask([prompt])
        self._report.add("First request after a reset", self._engine.reset() * 1e3, "ms")

    def _first_tokens(self, tokens: int) -> None:
        prompts = [self._prompt(tokens) for _ in range(_PROMPTS_OF_A_LENGTH)]
        twice = self._engine.ask_in_turn([prompt for prompt in prompts for _ in range(2)])
        cold, resident = twice[::2], twice[1::2]
        self._engine.reset()
        evicted = self._engine.ask_in_turn(prompts)
        for kind, answers in (("new", cold), ("resident", resident), ("evicted", evicted)):
            median_s = statistics.median(answer.first_token_s for answer in answers)
            self._report.add(f"First token, {tokens:,} tokens, {kind}", median_s * 1e3, "ms")
        self._expect_cached(resident, tokens, "resident")
        self._expect_cached(evicted, tokens if self._has_tier else 0, "evicted")
        # A new prompt, or one in a batch, goes through other kernels and may round differently.
        if self._has_tier:
            are_same = [hit.tokens for hit in evicted] == [own.tokens for own in resident]
            self._report.expect(are_same, f"a hit of {tokens:,} tokens gave other tokens than the resident prompt")

    def _replay(self, title: str, chats: Chats, seed: int) -> None:
        replay = Replay(self._engine, chats, self._sizes.model["vocab_size"], seed)
        for _ in range(chats.turns):
            replay.take_turn()
        for name, unit, value in replay.figures().named():
            self._report.add(f"{title}, {name}", value, unit)

    def _expect_cached(self, answers: list[Answer], tokens: int, kind: str) -> None:
        cached = [answer.cached_tokens for answer in answers]
        self._report.expect(set(cached) == {tokens}, f"{kind} prompts had {cached} cached tokens, and not {tokens}")

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._sizes.model["vocab_size"]), k=tokens + _TAIL_TOKENS)


def try_documents(engine: Engine, sizes: Sizes, report: Report) -> None:
    """A random model has no right answers, so this looks at what reaches the pages."""
    dice, size = random.Random(0), sizes.long_tokens // 8
    *documents, opening, question = (
        dice.choices(range(sizes.model["vocab_size"]), k=tokens) for tokens in [size] * 4 + [_TAIL_TOKENS] * 2
    )
    prompt = [*opening, *itertools.chain(*reversed(documents)), *question]
    engine.ask(documents, 1, chunk=True)
    engine.ask([prompt], 1)  # it may compile kernels
    answers, sums = {}, {}
    for kind in ("reused", "computed"):
        engine.reset()
        (answers[kind],), sums[kind] = engine.ask([prompt], 1, reuse=kind == "reused"), engine.first_layer_sums()
        report.add(f"First token, four documents of {size:,} tokens, {kind}", answers[kind].first_token_s * 1e3, "ms")
    report.expect(answers["reused"].cached_tokens > 3 * size, "reordered documents were not reused")
    error = math.dist(sums["reused"], sums["computed"]) / math.hypot(*sums["computed"])
    report.expect(error < _MOST_SUM_ERROR, f"the first layer's reused KV is off by {error:.2%}")

    (first,) = engine.ask([prompt], compress=4 * size)
    report.add(f"First token, {4 * size:,} tokens, while they are compressed", first.first_token_s * 1e3, "ms")
    engine.reset()
    (later,) = engine.ask([prompt])
    report.add(f"First token, {4 * size:,} tokens, stored compressed", later.first_token_s * 1e3, "ms")
    report.expect(later.cached_tokens == size, f"{later.cached_tokens} entries were loaded, and not {size}")
    report.expect(later.tokens == first.tokens, "a compressed context gave other tokens the second time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=[*CONTENDERS, "documents"])
    parser.add_argument("report", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    sizes, scratch = _IN_REHEARSAL if options.rehearse else _ON_A_GPU, options.report.parent
    has_documents = options.contender == "documents"
    contender = "ucm" if has_documents else options.contender
    report = Report(str(options.report), why_not_run=why_not_run(contender, sizes.tier_bytes, options.rehearse))
    report.write()
    if report.why_not_run:
        return
    arguments = cpu_arguments() if options.rehearse else {}
    arguments["max_model_len"] = sizes.long_tokens + 2 * _TAIL_TOKENS + NEW_TOKENS
    with transfer_config(contender, sizes.tier_bytes, options.rehearse) as transfer:
        if options.rehearse and contender == "ucm":  # a tiny model computes faster than it loads
            transfer["kv_connector_extra_config"]["load_when"] = "always"
        if has_documents:
            transfer["kv_connector_extra_config"] |= _DOCUMENT_OPTIONS
        engine = Engine(sizes.model, scratch, sizes.chats.cache_tokens, kv_transfer_config=transfer, **arguments)
        with contextlib.closing(engine):
            report.setup = engine.describe()
            if has_documents:
                try_documents(engine, sizes, report)
            else:
                Trials(engine, sizes, contender, report).run()


if __name__ == "__main__":
    main()
