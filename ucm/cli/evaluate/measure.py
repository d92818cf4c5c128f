"""Runs one trial under one setting."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ucm.cli.evaluate.cases import Question
from ucm.cli.evaluate.judge import verdict
from ucm.cli.evaluate.prompts import Trial

if TYPE_CHECKING:
    from ucm.connectors.hf import Runner

_AUDITED_TOKENS = 7  # about the length of an answer


@dataclass(frozen=True)
class Outcome:
    """The lists have one entry for each probe."""

    scores: list[float]  # 1 for a right answer and 0 for a wrong one, or the negative log-likelihood of a window
    counts: list[int]  # what a score is summed over: one question, or the window's scored tokens
    replies: list[str]
    kv_bytes: int  # with the last probe's prompt in memory
    measures: dict[str, float] = field(default_factory=dict)  # those that only some settings have


def measure(runner: "Runner", trial: Trial, tokenizer: Any, max_new_tokens: int) -> Outcome:
    if trial.probes[0].question is None:
        results = [runner.log_probs(probe.parts) for probe in trial.probes]
        losses = [-math.fsum(result.log_probs) for result in results]
        return Outcome(losses, [len(result.log_probs) for result in results], [], results[-1].kv_bytes)
    answered = [
        _answer(runner, probe.parts, probe.question, tokenizer, max_new_tokens)
        for probe in trial.probes
        if probe.question
    ]
    # A call of its own, on the stored context: replies differ in length, and bytes must be for the same tokens.
    kv_bytes = runner.generate(trial.probes[-1].parts, 1).kv_bytes
    scores, replies = [float(right) for right, _ in answered], [text for _, text in answered]
    return Outcome(scores, [1] * len(answered), replies, kv_bytes, _audit(runner, trial))


def _audit(runner: "Runner", trial: Trial) -> dict[str, float]:
    if not runner._sparse:
        return {}
    auditing = runner.with_options(sparse=replace(runner._sparse, audit=True))
    stats = auditing.generate(trial.probes[-1].parts, _AUDITED_TOKENS).sparse
    return {} if not stats or stats.captured_attention is None else {"captured_attention": stats.captured_attention}


def _answer(
    runner: "Runner", parts: list[list[int]], question: Question, tokenizer: Any, max_new_tokens: int
) -> tuple[bool, str]:
    tokens, reply = [], ""
    with contextlib.closing(runner.stream(parts, max_new_tokens)) as stream:
        for token in stream:
            tokens.append(token)
            reply = tokenizer.decode(tokens, skip_special_tokens=True)
            if (is_right := verdict(question, reply, has_ended=False)) is not None:
                return is_right, reply
    return bool(verdict(question, reply, has_ended=True)), reply
