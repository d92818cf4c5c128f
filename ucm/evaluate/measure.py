"""Runs one trial under every setting."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ucm.evaluate.judge import verdict
from ucm.evaluate.prompts import Probe, Trial

if TYPE_CHECKING:
    import torch

    from ucm.connectors.hf import Runner

_AUDITED_TOKENS = 7  # about the length of an answer
_TEMPLATE_TOKENS = 64


@dataclass(frozen=True)
class Outcome:
    """The lists have one entry for each probe."""

    scores: list[float]  # 1 for a right answer and 0 for a wrong one, or the negative log-likelihood of a window
    counts: list[int]  # what a score is summed over: one question, or the window's scored tokens
    replies: list[str]
    kv_bytes: int  # with the last probe's prompt in memory
    measures: dict[str, float] = field(default_factory=dict)  # those that only some settings have


@dataclass
class _Reply:
    text: str = ""
    is_right: bool = False
    ttft_s: float = 0.0
    computed_share: float = 1.0
    tokens: list[int] = field(default_factory=list)
    logits: list["torch.Tensor"] = field(default_factory=list)  # that each token was chosen from


def measure(runners: Sequence["Runner"], trial: Trial, tokenizer: Any, max_new_tokens: int) -> Iterator[Outcome]:
    """The first runner is the control."""
    control: list[_Reply] = []
    control_bytes = 0
    for runner in runners:
        salt = _prepare(runner, trial)
        if trial.probes[0].question is None:
            results = [runner.log_probs(probe.parts, salt=salt) for probe in trial.probes]
            losses = [-math.fsum(result.log_probs) for result in results]
            yield Outcome(losses, [len(result.log_probs) for result in results], [], results[-1].kv_bytes)
            continue
        replies = [_answer(runner, probe, salt, tokenizer, max_new_tokens) for probe in trial.probes]
        control = control or replies
        # A call of its own, on the stored context: replies differ in length, and bytes must be for the same tokens.
        kv_bytes = control_bytes if runner.reuse else runner.generate(trial.probes[-1].parts, 1).kv_bytes
        control_bytes, measures = control_bytes or kv_bytes, _audit(runner, trial)
        if runner.reuse or (replies is control and any(each.reuse for each in runners)):
            measures = {
                # Of the first question: for later ones, the control has the context in the store.
                "ttft_s": replies[0].ttft_s,
                "computed_share": replies[0].computed_share,
                "divergence": math.fsum(map(_divergence, replies, control)) / len(replies),
            }
        scores, texts = [float(reply.is_right) for reply in replies], [reply.text for reply in replies]
        yield Outcome(scores, [1] * len(replies), texts, kv_bytes, measures)


def _prepare(runner: "Runner", trial: Trial) -> str | None:
    """Stores the chunks of a runner that reuses them. Returns a salt, so that it meets no other's exact prefix."""
    if not runner.reuse:
        return None
    # Sharing spares the chunks' prefill, and is fair where only the chat template stays in place.
    is_shared = runner.reuse.recomputed_share < 1 and len(trial.probes[0].parts[0]) <= _TEMPLATE_TOKENS
    salt = "chunks" if is_shared else str(runner.reuse)
    if runner.reuse.recomputed_share < 1:
        runner.store_chunks([part for probe in trial.probes for part in probe.parts[:-1]], salt=salt)
    return salt


def _audit(runner: "Runner", trial: Trial) -> dict[str, float]:
    if not runner.sparse:
        return {}
    auditing = runner.with_options(sparse=replace(runner.sparse, audit=True))
    stats = auditing.generate(trial.probes[-1].parts, _AUDITED_TOKENS).sparse
    return {} if not stats or stats.captured_attention is None else {"captured_attention": stats.captured_attention}


def _answer(runner: "Runner", probe: Probe, salt: str | None, tokenizer: Any, max_new_tokens: int) -> _Reply:
    assert probe.question is not None
    reply, latest, is_right = _Reply(), dict[str, Any](), None
    (result,), stream = runner.start_generation([probe.parts], max_new_tokens, salt=salt)
    with (
        contextlib.closing(stream),
        runner.wrapped.module.register_forward_hook(lambda _, __, output: latest.update(logits=output.logits)),
    ):
        for _, token in stream:
            reply.tokens.append(token)
            reply.logits += [latest["logits"][0, -1].float().cpu()] if latest else []  # stored logits need no pass
            reply.text = tokenizer.decode(reply.tokens, skip_special_tokens=True)
            if (is_right := verdict(probe.question, reply.text, has_ended=False)) is not None:
                break
    reply.is_right = bool(verdict(probe.question, reply.text, has_ended=True)) if is_right is None else is_right
    reply.ttft_s, reply.computed_share = result.ttft_s, result.reuse.computed_share if result.reuse else 1.0
    return reply


def _divergence(own: _Reply, control: _Reply) -> float:
    """KL(control, own) in nats, summed over the reply for as long as both have read the same tokens."""
    total = 0.0
    for mine, theirs, token, their_token in zip(own.logits, control.logits, own.tokens, control.tokens, strict=False):
        total += float((theirs.softmax(0) * (theirs.log_softmax(0) - mine.log_softmax(0))).nansum())
        if token != their_token:
            break
    return total
