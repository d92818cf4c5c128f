"""Reads files of prompts: OpenAI-style requests, or plain text."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB
from ucm.base.text_files import read_text

MAX_FILE_BYTES = 256 * MIB

Request: TypeAlias = dict[str, Any]  # with `messages` or a `prompt`; or with `text`, which may be sent as either

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STARTS_OF_JSON = ('{"', "[{", '["')


def read_requests(path: Path, is_one_text: bool = False) -> list[Request]:
    """JSON Lines, one JSON value or a list of them. Of plain text, each line is a prompt, or else all of it."""
    text = read_text(path, MAX_FILE_BYTES)
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() not in _JSON_SUFFIXES and not "".join(text[:256].split()).startswith(_STARTS_OF_JSON):
        return [{"text": text.strip()}] if is_one_text else [{"text": line} for _, line in lines]
    if len(lines) > 1 and _is_json(lines[0][1]):
        return [_checked(_parsed(line, path, number), f"{path}, line {number}") for number, line in lines]
    if not isinstance(whole := _parsed(text, path, 1), list):
        return [_checked(whole, str(path))]
    if not whole:
        raise InvalidArgumentError(f"{path} lists no prompts")
    return [_checked(item, f"{path}, item {number}") for number, item in enumerate(whole, 1)]


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"{path}, line {first_line + error.lineno - 1}: not JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}, line {first_line}: a value is nested too deeply, or too long") from error


def _checked(value: Any, place: str) -> Request:
    if isinstance(value, dict) and isinstance(value.get("body"), dict):  # a line of a batch file
        value = value["body"]
    if isinstance(value, str) and value.strip():
        return {"text": value}
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{place}: a prompt must be text, or a request with `messages` or a `prompt`")
    messages, prompt = value.get("messages"), value.get("prompt")
    if messages is not None:
        is_sound = isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)
        if not (is_sound and messages):
            raise InvalidArgumentError(f"{place}: `messages` must be a list of objects, each with a `role`")
    elif not prompt or not (isinstance(prompt, str) or _are_token_ids(prompt)):
        raise InvalidArgumentError(f"{place}: a request needs `messages`, or a `prompt` of text or token ids")
    for name, kind in (("model", str), ("cache_salt", str), ("kv_transfer_params", dict)):
        if not isinstance(value.get(name), kind | None):
            raise InvalidArgumentError(f"{place}: `{name}` must be {'text' if kind is str else 'an object'}")
    return {name: field for name, field in value.items() if field is not None and name != "text"}


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**32 for token in value)
