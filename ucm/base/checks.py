"""Checks of single arguments, with messages that name them."""

import difflib
import numbers
from collections.abc import Collection

from ucm.base.errors import InvalidArgumentError


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InvalidArgumentError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return int(value)


def share(name: str, value: object, may_be_zero: bool = True) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= value <= 1  # type: ignore[operator]
        or not (value or may_be_zero)
    ):
        raise InvalidArgumentError(
            f"{name} must be {'from 0 to' if may_be_zero else 'above 0 and at most'} 1, not {value!r}"
        )
    return float(value)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgumentError(f"{name} must be true or false, not {value!r}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{name} must be text, not {value!r}")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value), choices, n=1)
    hint = f"did you mean {close[0]!r}? The choices" if close else "the choices"
    raise InvalidArgumentError(f"unknown {name} {value!r}; {hint} are {', '.join(choices)}")
