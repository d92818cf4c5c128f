"""An algorithm's setting as one line of text: a name, and then NAME=VALUE pairs."""

import json
import re
from dataclasses import fields
from typing import Any, TypeVar

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError

_Setting = TypeVar("_Setting")

_BEFORE_A_NAME = re.compile(r",(?=\s*[A-Za-z_]|\s*$)")  # and so not within a list


def split(text: str, example: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = _BEFORE_A_NAME.split(checks.text("a setting", text))
    given = {}
    for pair in filter(str.strip, pairs):
        key, has_value, value = pair.partition("=")
        if not has_value:
            raise InvalidArgumentError(f"{pair.strip()!r} is not NAME=VALUE, as in {example!r}")
        given[key.strip().replace("-", "_")] = value_of(value)
    return name.strip().lower().replace("_", "-"), given


def join(name: str, given: dict[str, Any]) -> str:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value).replace(" ", "") for key, value in given.items()
    }
    return ",".join([name, *(f"{key}={text}" for key, text in texts.items())])


def value_of(text: str) -> Any:
    text = text.strip()
    try:
        return None if text.lower() == "none" else json.loads(re.sub(r"^\.", "0.", text.lower()))
    except (ValueError, RecursionError):
        return text


def read(kind: type[_Setting], text: str, example: str) -> _Setting:
    """For a dataclass whose first field is the name."""
    name, given = split(text, example)
    first, *others = (each.name for each in fields(kind))  # type: ignore[arg-type]
    return kind(**{first: name}, **{checks.one_of("option", key, others): value for key, value in given.items()})


def write(setting: Any) -> str:
    first, *others = fields(setting)
    changed = {each.name: value for each in others if (value := getattr(setting, each.name)) != each.default}
    return join(getattr(setting, first.name), changed)
