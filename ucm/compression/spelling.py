"""Compression settings as text, in files, and by the names of presets."""

import fnmatch
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ucm import checks
from ucm.compression.scorers import SCORERS
from ucm.errors import InvalidArgumentError
from ucm.quantize import FORMATS
from ucm.text_files import read_toml

_Setting = TypeVar("_Setting")

PRESETS: dict[str, dict[str, Any]] = {
    "document-qa": {"method": "kvzip", "ratio": 0.75, "quantize": "int8"},
    "reasoning": {"method": "expected-attention", "max_tokens": 4096},
    "streaming-chat": {"method": "fd-kvc", "max_tokens": 2048, "interval": 128},
}

_BEFORE_A_NAME = re.compile(r",(?=\s*[A-Za-z_]|\s*$)")  # and so not within a list


def from_text(text: str) -> dict[str, Any]:
    name, *pairs = _BEFORE_A_NAME.split(checks.text("a compression setting", text))
    given = _named(name)
    for pair in filter(str.strip, pairs):
        key, has_value, value = pair.partition("=")
        if not has_value:
            raise InvalidArgumentError(f"{pair.strip()!r} is not NAME=VALUE, as in 'keydiff,ratio=0.5'")
        given[key.strip().replace("-", "_")] = _value(value)
    return given


def to_text(given: dict[str, Any]) -> str:
    given = {name: value for name, value in given.items() if value is not None}
    first = given.pop("method", None) or given.pop("quantize", "none")
    texts = {
        name: value if isinstance(value, str) else json.dumps(value).replace(" ", "") for name, value in given.items()
    }
    return ",".join([first, *(f"{name}={text}" for name, text in texts.items())])


def from_file(path: str | os.PathLike[str], model: str, make: Callable[[dict[str, Any]], _Setting]) -> _Setting | None:
    def interpret(tables: dict[str, Any]) -> _Setting | None:
        settings = {}  # all are checked, so that a mistake shows before its model is used
        for pattern, table in tables.items():
            if not isinstance(table, dict):
                raise InvalidArgumentError(f'{pattern!r} must be a table for a model, such as ["Qwen/*"]')
            given = {name: _value(value) if isinstance(value, str) else value for name, value in table.items()}
            settings[pattern] = make(_named(str(given.pop("preset", "none"))) | given)
        return next(
            (each for pattern, each in settings.items() if fnmatch.fnmatchcase(model.lower(), pattern.lower())), None
        )

    return read_toml(Path(path), interpret)


def _named(name: str) -> dict[str, Any]:
    name = checks.one_of("compression", name.strip().lower().replace("_", "-"), [*SCORERS, *FORMATS, *PRESETS, "none"])
    return dict(PRESETS.get(name, {} if name == "none" else {"quantize" if name in FORMATS else "method": name}))


def _value(text: str) -> Any:
    text = text.strip()
    try:
        return None if text.lower() == "none" else json.loads(re.sub(r"^\.", "0.", text.lower()))
    except (ValueError, RecursionError):
        return text
