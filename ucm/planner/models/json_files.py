"""JSON objects from a model's files, with errors that name the file and the line."""

import json
from pathlib import Path
from typing import Any

from ucm.base.errors import InvalidArgumentError

MAX_NESTING = 32


def parse_object(text: str | bytes, path: Path) -> dict[str, Any]:
    too_deep = InvalidArgumentError(f"{path}: values are nested more than {MAX_NESTING} deep")
    try:
        found = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise InvalidArgumentError(f"{path} must hold a JSON object")
    level: list[Any] = [found]
    for _ in range(MAX_NESTING):
        values = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return found
