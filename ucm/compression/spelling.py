"""Compression settings as text, in files, and by the names of presets."""

import fnmatch
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ucm.attention.scorers import SCORERS
from ucm.base import checks, spelling
from ucm.base.errors import InvalidArgumentError
from ucm.base.quantize import FORMATS
from ucm.base.text_files import read_toml

_Setting = TypeVar("_Setting")

PRESETS: dict[str, dict[str, Any]] = {
    "document-qa": {"method": "kvzip", "ratio": 0.75, "quantize": "int8"},
    "compact": {"method": "kvzip", "ratio": 0.65, "quantize": "int8"},
    "reasoning": {"method": "expected-attention", "max_tokens": 4096},
    "streaming-chat": {"method": "fd-kvc", "max_tokens": 2048, "interval": 128},
}


def from_text(text: str) -> dict[str, Any]:
    name, given = spelling.split(text, "keydiff,ratio=0.5")
    return _named(name) | given


def to_text(given: dict[str, Any]) -> str:
    given = {name: value for name, value in given.items() if value is not None}
    return spelling.join(given.pop("method", None) or given.pop("quantize", "none"), given)


def from_file(path: str | os.PathLike[str], model: str, make: Callable[[dict[str, Any]], _Setting]) -> _Setting | None:
    def interpret(tables: dict[str, Any]) -> _Setting | None:
        settings = {}  # all are checked, so that a mistake shows before its model is used
        for pattern, table in tables.items():
            if not isinstance(table, dict):
                raise InvalidArgumentError(f'{pattern!r} must be a table for a model, such as ["Qwen/*"]')
            given = {
                name: spelling.value_of(value) if isinstance(value, str) else value for name, value in table.items()
            }
            settings[pattern] = make(_named(str(given.pop("preset", "none"))) | given)
        return next(
            (each for pattern, each in settings.items() if fnmatch.fnmatchcase(model.lower(), pattern.lower())), None
        )

    return read_toml(Path(path), interpret)


def _named(name: str) -> dict[str, Any]:
    name = checks.one_of("compression", name.strip().lower().replace("_", "-"), [*SCORERS, *FORMATS, *PRESETS, "none"])
    return dict(PRESETS.get(name, {} if name == "none" else {"quantize" if name in FORMATS else "method": name}))
