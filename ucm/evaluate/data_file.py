"""Reads a user's cases from JSON Lines. docs/eval.md lists the fields."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB
from ucm.base.text_files import read_text
from ucm.evaluate.cases import Case, Dialog, Passage, Question, Reading, Turn
from ucm.evaluate.judge import words

_MAX_FILE_BYTES = 64 * MIB
_MAX_CASES = 100_000

Record = dict[str, Any]


def read_cases(path: Path, task: str) -> dict[str, Case]:
    """By the place of each, which later errors name too."""
    cases = {}
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path, _MAX_FILE_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            # A number stays as it was written, since it can only be an answer or a kind.
            cases[place] = _READERS[task](_record(json.loads(line, parse_int=str, parse_float=str), "the line"))
        except json.JSONDecodeError as error:
            problem = f"not JSON at column {error.colno} ({error.msg}); write one whole object on each line"
            raise InvalidArgumentError(f"{place}: {problem}") from error
        except RecursionError as error:
            raise InvalidArgumentError(f"{place}: values are nested too deeply") from error
        except ValueError as error:
            raise InvalidArgumentError(f"{place}: {error}") from error
        if len(cases) > _MAX_CASES:
            raise InvalidArgumentError(f"{path} has more than the limit of {_MAX_CASES:,} cases")
    if not cases:
        raise InvalidArgumentError(f"{path} is empty")
    return cases


def _reading(record: Record) -> Reading:
    questions = _questions(record)
    if not questions:
        raise ValueError('"question" or "questions" is missing')
    return Reading(_texts(record, "context"), questions, _optional_text(record, "kind"))


def _passage(record: Record) -> Passage:
    return Passage(_text(record.get("text"), "text"), _optional_text(record, "kind"))


def _dialog(record: Record) -> Dialog:
    turns = []
    for number, turn in enumerate(_records(record, "turns"), 1):
        try:
            if not isinstance(shifts := turn.get("shift"), bool | None):
                raise ValueError('"shift" must be true or false')
            said = [_text(turn.get(side), side) for side in ("user", "assistant")]
            turns.append(Turn(said[0], said[1], _questions(turn), bool(shifts)))
        except ValueError as error:
            raise ValueError(f"turn {number}: {error}") from error
    if not any(turn.questions for turn in turns):
        raise ValueError('"turns" must hold a turn with "question" or "questions"')
    return Dialog(tuple(turns), _optional_text(record, "kind"))


def _questions(record: Record) -> tuple[Question, ...]:
    is_inline = record.get("question") is not None or record.get("answer") is not None
    return tuple(map(_question, [record] * is_inline + _records(record, "questions")))


def _question(record: Record) -> Question:
    text, answers = _text(record.get("question"), "question"), _texts(record, "answer")
    if not all(map(words, answers)):
        raise ValueError('"answer" must hold a letter or a digit')
    return Question(text, answers, _optional_text(record, "answer_prefix"))


def _record(value: object, name: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object in braces")
    return value


def _records(record: Record, field: str) -> list[Record]:
    if not isinstance(values := record.get(field), list | None):
        raise ValueError(f'"{field}" must be a list')
    return [_record(value, f'each of "{field}"') for value in values or []]


def _texts(record: Record, field: str) -> tuple[str, ...]:
    value = record.get(field)
    return tuple(_text(each, field) for each in (value if value and isinstance(value, list) else [value]))


def _optional_text(record: Record, field: str) -> str:
    return "" if record.get(field) in (None, "") else _text(record[field], field)


def _text(value: object, field: str) -> str:
    if value is None:
        raise ValueError(f'"{field}" is missing')
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'"{field}" must be text that is not empty')
    if "\0" in value or value.encode(errors="replace").decode() != value:
        raise ValueError(f'"{field}" holds a NUL or half of a surrogate pair')
    return value.strip()


_READERS: dict[str, Callable[[Record], Case]] = {
    "needle": _reading,
    "documents": _reading,
    "perplexity": _passage,
    "dialog": _dialog,
}
