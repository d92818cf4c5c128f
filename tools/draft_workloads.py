"""The prompts on which drafting is measured, and the model's greedy answers to them.

Prose and code come from the running Python: its help texts and its library. There are two halves that share no
passage, function, task or subject: weights are fitted on one, and figures are measured on the other.
"""

import ast
import importlib
import inspect
import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import ucm
from ucm.base.keys import digest_of
from ucm.connectors import models
from ucm.connectors.hf import Runner

HALVES = ("measuring", "fitting")
PROMPTS = 24  # of each kind, in each half
NEW_TOKENS = 160

_MODULES = "bisect calendar colorsys fnmatch ftplib getopt gettext glob heapq mimetypes netrc posixpath quopri sched"
_MODULES += " shlex shutil smtplib statistics string tarfile tempfile textwrap urllib.parse uuid wave zipfile"
_NEW_NAMES = ("source", "given", "item", "data_in", "subject", "raw_value", "entry", "target")
_FILES = ("billing", "parser", "session", "upload", "search", "invoice", "router", "mailer", "backup", "profile")
_FAULTS = ("a timeout", "a missing key", "a wrong total", "an empty reply", "a slow query", "a bad date")
_STEPS = (
    ("Read {path} to find the cause of {fault}.", "read_file", "I need to see the code before I can explain {fault}."),
    ("Run the tests of {path} to check for {fault}.", "run_tests", "The tests will show whether there is {fault}."),
    ("Search {path} for the line behind {fault}.", "search_text", "A search will find the line that causes {fault}."),
    ("Show the history of {path} since we saw {fault}.", "show_log", "A recent change may have brought {fault}."),
)
_FORMS = ("a short story about", "a poem about", "a letter to a friend about", "a travel diary entry about")
_SUBJECTS = (
    *("a lighthouse keeper", "the first snow", "a lost violin", "a night train", "an old bakery", "a robot gardener"),
    *("a desert market", "two rival chess players", "a flooded library", "a fox in the city", "a mountain village"),
    *("a broken clock", "a fishing trip", "a new neighbor", "the last bus home", "a paper boat", "a power cut"),
    *("a wedding in the rain", "a hidden garden", "a retired astronaut", "a street musician", "a long winter"),
    *("a map with no names", "an island school"),
)


class Prompt(NamedTuple):
    request: str
    answer_start: str = ""  # a model this small needs its first words to keep to the task
    stop: str = ""  # text that ends the answer


class Case(NamedTuple):
    prompt: list[int]
    answer: list[int]


def help_texts() -> dict[str, str]:
    """Topics repeat each other, so each keeps only the paragraphs that no earlier one has."""
    seen: set[str] = set()
    texts = {}
    for name in sorted(topics):
        paragraphs = [" ".join(part.split()) for part in topics[name].split("\n\n") if not part.startswith(" ")]
        if fresh := [part for part in dict.fromkeys(paragraphs) if part not in seen and len(part) > 80]:
            texts[name] = "\n\n".join(fresh)
            seen.update(fresh)
    return texts


def _passages(least_characters: int) -> Iterator[str]:
    for text in help_texts().values():
        passage = ""
        for paragraph in text.split("\n\n"):
            passage = f"{passage} {paragraph}".strip()
            if len(passage) >= least_characters:
                if len(passage) < 1.5 * least_characters:
                    yield passage
                passage = ""


def _copying() -> Iterator[Prompt]:
    for passage in _passages(520):
        start = " ".join(passage.split()[:3])
        yield Prompt(f"Copy this text word for word.\n\n{passage}", f"Here is the text, word for word:\n\n{start}")


def _edits() -> Iterator[Prompt]:
    new_names = itertools.cycle(_NEW_NAMES)
    for module in _MODULES.split():
        for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(module)))):
            if not isinstance(node, ast.FunctionDef) or node.decorator_list:
                continue
            node.body = node.body[1:] if ast.get_docstring(node) and node.body[1:] else node.body
            code, names = ast.unparse(node), [each.arg for each in node.args.args if each.arg not in ("self", "cls")]
            if names and 330 < len(code) < 520 and len(re.findall(rf"\b{names[0]}\b", code)) > 2:
                new = next(new_names)
                first_line = re.sub(rf"\b{names[0]}\b", new, code.partition("\n")[0])
                request = f"Rename `{names[0]}` to `{new}` in this function.\n\n```python\n{code}\n```"
                yield Prompt(request, f"```python\n{first_line}")


def _answers() -> Iterator[Prompt]:
    for passage in _passages(1100):
        if terms := re.findall(r'"([\w.()]{3,})"', passage[300:]) or re.findall(r"\*([\w ]{4,})\*", passage):
            question = f'What does the document say about "{terms[0]}"? Answer from the document.'
            yield Prompt(f"Document:\n{passage}\n\nQuestion: {question}", "The document says:")


def _agent_steps() -> Iterator[Prompt]:
    def call(step: tuple[str, str, str], **slots: str) -> str:
        arguments = {"path": slots["path"], "max_lines": 200}
        return json.dumps({"thought": step[2].format(**slots), "tool": step[1], "arguments": arguments}, indent=2)

    tools = ", ".join(step[1] for step in _STEPS)
    shown = [{"path": "app/cache.py", "fault": "a stale page"}, {"path": "app/login.py", "fault": "a lost cookie"}]
    examples = "\n\n".join(
        f"Task: {step[0].format(**slots)}\n{call(step, **slots)}" for step, slots in zip(_STEPS, shown, strict=False)
    )
    rules = f"You are a coding agent with the tools {tools}. Answer each task with one JSON object.\n\n{examples}"
    for number, (name, fault) in enumerate(itertools.product(_FILES, _FAULTS)):
        task = _STEPS[number % len(_STEPS)][0].format(path=f"app/{name}.py", fault=fault)
        yield Prompt(f"{rules}\n\nTask: {task}", "{", stop="\n}")


def _open_writing() -> Iterator[Prompt]:
    for number, subject in enumerate(_SUBJECTS):
        yield from (Prompt(f"Write {_FORMS[(number + turn) % len(_FORMS)]} {subject}.") for turn in range(2))


KINDS = {
    "copying": _copying,
    "code edits": _edits,
    "answers from documents": _answers,
    "agent steps": _agent_steps,
    "open writing": _open_writing,
}


def prompts(kind: str, half: str) -> list[Prompt]:
    found = list(dict.fromkeys(KINDS[kind]()))
    own = found[len(found) // 2 :] if HALVES.index(half) else found[: len(found) // 2]
    return random.Random(kind).sample(own, PROMPTS)


def documents(tokenizer: Any) -> dict[str, list[int]]:
    return {name: tokenizer.encode(text, verbose=False) for name, text in help_texts().items()}


def load_cases(model: str, half: str, folder: Path) -> dict[str, list[Case]]:
    """Greedy answers are generated once, and kept in `folder`. One that is the same as an earlier one is left out."""
    tokenizer, cases = models.load_tokenizer(model), {}
    runner: Any = None
    with ucm.open(host_size="256MiB") as store:
        for kind in KINDS:
            asked = prompts(kind, half)
            inputs = [_tokens(tokenizer, prompt) for prompt in asked]
            path = folder / f"{digest_of(repr((model, NEW_TOKENS, inputs)).encode()).hex()[:16]}.json"
            if not path.exists():
                runner = runner or Runner(models.load_model(model, "cpu", "float32"), store)
                folder.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps([result.tokens for result in runner.generate_batch(inputs, NEW_TOKENS)]))
            cases[kind] = []
            for prompt, tokens, uncut in zip(asked, inputs, json.loads(path.read_text()), strict=True):
                if (answer := _cut(tokenizer, uncut, prompt.stop)) not in [case.answer for case in cases[kind]]:
                    cases[kind].append(Case(tokens, answer))
    return cases


def _tokens(tokenizer: Any, prompt: Prompt) -> list[int]:
    start = tokenizer.encode(prompt.answer_start, add_special_tokens=False)
    return models.prompt_tokens(tokenizer, prompt.request, as_chat=True) + start


def _cut(tokenizer: Any, answer: list[int], stop: str) -> list[int]:
    ends = (end for end in range(len(answer)) if stop and stop in tokenizer.decode(answer[:end]))
    return answer[: next(ends, len(answer))]
