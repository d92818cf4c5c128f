"""`ucm demo`: questions about one long text, answered cold, from host memory, and from disk."""

import multiprocessing
import pydoc_data.topics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

import click

import ucm
from ucm.cli.options import json_flag, model_flags, scratch_folder
from ucm.connectors import models
from ucm.report.terminal import print_json, print_table, printable, progress

_TOPICS = ("exceptions", "assert", "pass", "while", "for", "break", "continue", "del", "global", "try", "with")
_QUESTIONS = (
    "What does the assert statement do?",
    "What does the break statement do in a loop?",
    "When is the pass statement useful?",
)
_ANSWER_TOKENS = 40


@dataclass(frozen=True)
class Answer:
    text: str
    ttft_s: float
    reused_tokens: int


@dataclass(frozen=True)
class Quiz:
    """Plain values, so that a new process can ask the same questions."""

    model: str
    device: str
    dtype: str
    context_tokens: int
    folder: str

    def prepare(self) -> tuple[Any, Any, list[list[int]]]:
        tokenizer = models.load_tokenizer(self.model)
        topics = pydoc_data.topics.topics
        text = "\n".join(topics[name] for name in _TOPICS)
        kept = tokenizer.encode(text, add_special_tokens=False, truncation=True, max_length=self.context_tokens)
        prompts = [
            models.prompt_tokens(tokenizer, f"{tokenizer.decode(kept)}\n\nQuestion: {question}", as_chat=True)
            for question in _QUESTIONS
        ]
        if (tokens := max(map(len, prompts))) > (limit := models.most_tokens(models.load_config(self.model))):
            raise click.UsageError(f"the prompts have {tokens:,} tokens, and the model takes {limit:,}")
        return models.load_model(self.model, self.device, self.dtype), tokenizer, prompts


@click.command()
@model_flags
@click.option("--context-tokens", default=4096, type=click.IntRange(64, 1 << 20), help="Length of the text.")
@json_flag
def demo(model: str, device: str, dtype: str, context_tokens: int, as_json: bool) -> None:
    """Ask a real model about Python's reference manual, with and without the cache.

    The exit status is 1 if an answer from the cache differs from the one without it.
    """
    with scratch_folder() as folder:
        quiz = Quiz(model, device, dtype, context_tokens, str(folder))
        answers, prompt_tokens = _cold_and_from_host(quiz)
        spawn = multiprocessing.get_context("spawn")
        with progress("From disk, in a new process"), ProcessPoolExecutor(1, spawn) as process:
            answers["disk"] = process.submit(_from_disk, quiz).result()
    equal = all(len({answer.text for answer in same}) == 1 for same in zip(*answers.values(), strict=True))
    if as_json:
        listed = {source: [asdict(answer) for answer in each] for source, each in answers.items()}
        print_json({"prompt_tokens": prompt_tokens, "answers": listed, "answers_equal": equal})
    else:
        _show(answers, prompt_tokens, equal)
    sys.exit(not equal)


def _cold_and_from_host(quiz: Quiz) -> tuple[dict[str, list[Answer]], int]:
    model, tokenizer, prompts = quiz.prepare()

    from ucm.connectors.hf import Runner

    with ucm.open(host_size="1GiB", disk_path=quiz.folder, disk_size="4GiB") as store:
        runner = Runner(model, store)
        with progress("Answering cold, then from host memory", 2 * len(prompts)) as advance:
            # Each question gets a salt of its own, so that it misses. Afterwards it reads another's KV.
            cold = _ask(runner, tokenizer, prompts, first_salt=0, advance=advance)
            store.flush()
            host = _ask(runner, tokenizer, prompts, first_salt=1, advance=advance)
    return {"cold": cold, "host": host}, len(prompts[0])


def _from_disk(quiz: Quiz) -> list[Answer]:
    from ucm.connectors.hf import Runner

    model, tokenizer, prompts = quiz.prepare()
    with ucm.open(host_size=0, disk_path=quiz.folder, disk_size="4GiB") as store:
        return _ask(Runner(model, store), tokenizer, prompts, first_salt=2, advance=lambda _: None)


def _ask(
    runner: Any, tokenizer: Any, prompts: list[list[int]], first_salt: int, advance: Callable[[int], None]
) -> list[Answer]:
    answers = []
    for number, prompt in enumerate(prompts, first_salt):
        result = runner.generate(prompt, _ANSWER_TOKENS, salt=str(number % len(prompts)))
        text = tokenizer.decode(result.tokens, skip_special_tokens=True)
        answers.append(Answer(text, result.ttft_s, result.reused_tokens))
        advance(1)
    return answers


def _show(answers: dict[str, list[Answer]], prompt_tokens: int, equal: bool) -> None:
    for question, answer in zip(_QUESTIONS, answers["disk"], strict=True):
        click.echo(f"Q: {question}\nA: {printable(' '.join(answer.text.split()))}\n")
    click.echo(f"Time to first token, for prompts of about {prompt_tokens:,} tokens:\n")
    rows = [
        [f"Question {number}", f"{cold.ttft_s:.2f} s"]
        + [f"{hit.ttft_s:.2f} s ({cold.ttft_s / hit.ttft_s:.0f}x sooner)" for hit in hits]
        for number, (cold, *hits) in enumerate(zip(*answers.values(), strict=True), 1)
    ]
    print_table(["", "Cold", "From host memory", "From disk, in a new process"], rows)
    click.echo("\nThe answers are equal." if equal else "\nThe answers DIFFER; --json shows them.")
