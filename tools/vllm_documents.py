"""Chunk reuse and compressed contexts in vLLM on a CPU, each beside the same engine's exact answers.

make bench-vllm CASES="reuse compress"

It ends with status 1 if a figure misses its aim. docs/measurements/vllm.md describes the cases.
"""

import argparse
import itertools
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tests.engines.servers import ENVIRONMENT, SMOL
from ucm.connectors import models
from ucm.evaluate import intervals, look_alikes
from ucm.evaluate.cases import Question, Reading
from ucm.evaluate.judge import verdict
from ucm.evaluate.needle import needle_case

_NEW_TOKENS = 24
_CONTEXT_TOKENS = 2000
_CACHE_TOKENS = 4 * (_CONTEXT_TOKENS + 150)  # four uncompressed requests
_AIMS = {"times sooner": 2.5, "reuse": 0.95, "times as many": 3, "compress": 0.9}


class Reply(NamedTuple):
    is_right: bool
    first_token_s: float


class Chat:
    """Plain text through the model's chat template, as `/v1/chat/completions` renders it."""

    def __init__(self, model: str, **options: str) -> None:
        from tests.engines.vllm.engine import BLOCK, Engine  # it imports vLLM, which takes long

        self._tokenizer = models.load_tokenizer(model)
        sizes = {"max_model_len": _CACHE_TOKENS // 3, "num_gpu_blocks_override": _CACHE_TOKENS // BLOCK + 1}
        sizes |= {"kv_cache_memory_bytes": 1 << 30, "max_num_seqs": 64}
        self.engine = Engine(model, {"host_size": "3GiB", **options}, enable_prefix_caching=True, **sizes)

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.tokenize(text))

    def add(self, text: str, answer_prefix: str, new_tokens: int, ignore_eos: bool = False, **wishes: bool) -> str:
        from vllm import SamplingParams

        messages = [{"role": "user", "content": text}]
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        extra = {"kv_transfer_params": {"ucm": wishes}}
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, detokenize=False, extra_args=extra)
        sampling.ignore_eos = ignore_eos
        return str(self.engine.add(self._tokenizer.encode(prompt + answer_prefix), sampling=sampling))

    def store(self, text: str, **wishes: bool) -> None:
        self.add(text, "", 1, **wishes)
        self._run_until(lambda: not self.engine.scheduler.has_requests())

    def ask(self, context: str, question: Question, **wishes: bool) -> Reply:
        def judged() -> bool | None:
            output = outputs[name]
            text = self._tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True)
            return verdict(question, text, output.finished)

        started_at, outputs = time.perf_counter(), self.engine.outputs
        name = self.add(f"{context}\n\n{question.text}", question.answer_prefix, _NEW_TOKENS, **wishes)
        self._run_until(lambda: name in outputs)
        first_token_s = time.perf_counter() - started_at
        self._run_until(lambda: judged() is not None)
        self.engine.abort(name)
        self._run_until(lambda: not self.engine.scheduler.has_requests())
        return Reply(bool(judged()), first_token_s)

    def most_running(self, cases: list[Reading], **wishes: bool) -> int:
        """With a question on each context sent at once. All answers are as long, so that none leaves early."""
        for case in cases:
            question = case.questions[0]
            self.add(
                f"{case.documents[0]}\n\n{question.text}",
                question.answer_prefix,
                _NEW_TOKENS,
                ignore_eos=True,
                **wishes,
            )
        most = 0
        while self.engine.scheduler.has_requests():
            self.engine.step()
            most = max(most, len(self.engine.scheduler.running))
        return most

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self.engine.step()


def reuse(options: argparse.Namespace) -> bool:
    chat, rights, times = Chat(options.model, reuse=options.reuse), [], []
    shapes = itertools.cycle(itertools.product(options.document_tokens, look_alikes.PROSES))
    for number, (tokens, style) in zip(range(options.cases), shapes, strict=False):
        rng = random.Random(f"{options.seed}/{number}")
        case = look_alikes.documents_case(rng, options.kind, 4 * tokens, chat.count_tokens, style)
        for document in case.documents:
            chat.store(document, chunk=True)
        context = "Notes: " + "\n\n".join(case.documents)  # or the first would be an exact prefix
        own, exact = ([chat.ask(context, each, reuse=may) for each in case.questions] for may in (True, False))
        rights.append([sum(reply.is_right for reply in replies) for replies in (own, exact)])
        times.append((tokens, own[0].first_token_s, exact[0].first_token_s))  # later exact ones hit the first
        print(f"{tokens} tokens of {style} prose: right {rights[-1]}, {times[-1][1]:.2f} and {times[-1][2]:.2f} s")
    is_met = _report("reuse", rights)
    for tokens in options.document_tokens:
        own_s, exact_s = (sum(each[column] for each in times if each[0] == tokens) for column in (1, 2))
        print(f"with documents of {tokens} tokens, the first token is {exact_s / own_s:.2f} times sooner")
        is_met &= exact_s / own_s >= _AIMS["times sooner"]
    chat.engine.close()
    return is_met


def compress(options: argparse.Namespace) -> bool:
    chat, rights = Chat(options.model, compress=options.compress), []
    rngs = (random.Random(f"{options.seed}/{number}") for number in range(options.cases))
    cases = [needle_case(rng, _CONTEXT_TOKENS, chat.count_tokens) for rng in rngs]
    for case in cases:
        chat.store(context := case.documents[0], compress=True)
        replies = ([chat.ask(context, each, reuse=may) for each in case.questions] for may in (True, False))
        rights.append([sum(reply.is_right for reply in each) for each in replies])
        print(f"right {rights[-1]}")
    own, exact = (chat.most_running(cases, reuse=may) for may in (True, False))
    print(f"{own} requests run at once, against {exact}")
    chat.engine.close()
    return _report("compress", rights) and own / exact >= _AIMS["times as many"]


def _report(name: str, rights: list[list[int]]) -> bool:
    own, exact = zip(*rights, strict=True)
    share = intervals.ratio(own, exact)
    interval = f" [{share.low:.0%}, {share.high:.0%}]" if share.low is not None else ""
    print(f"{name}: {sum(own)} of {4 * len(own)} are right, against {sum(exact)}: {share.value:.0%}{interval}")
    return bool(share.value >= _AIMS[name])


def main() -> int:
    cases: dict[str, Any] = {"reuse": reuse, "compress": compress}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=cases)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--cases", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reuse", default="adaptive")
    parser.add_argument("--kind", choices=look_alikes.KINDS, default=look_alikes.KINDS[0])
    parser.add_argument("--document-tokens", type=int, nargs="+", default=[300, 500])
    parser.add_argument("--compress", default="kvzip,ratio=0.7")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_LEVEL="WARNING")
    return int(not min(cases[name](options) for name in options.names))


if __name__ == "__main__":
    sys.exit(main())
