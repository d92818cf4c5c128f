"""Counts as people write them."""

import re
from fractions import Fraction

from ucm.base.errors import InvalidArgumentError

MAX_COUNT = 1 << 50

_SUFFIXES = "kmg"
_COUNT = re.compile(r"((?:\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,20})(?:\.\d{1,20})?(?:e\+?\d{1,2})?)\s*(?:([kmg])i?)?", re.I)


def parse_count(name: str, value: object, low: int = 0, high: int = MAX_COUNT) -> int:
    """A whole number from 4096, "4,096", "1e6" or "128k". As in context lengths, k is 1,024 and M is 1,024 k."""
    count: Fraction | None = None
    if isinstance(value, int) and not isinstance(value, bool):
        count = Fraction(value)
    elif isinstance(value, str | float) and (match := _COUNT.fullmatch(str(value).strip())):
        number, suffix = match.groups()
        count = Fraction(number.replace(",", "").replace("_", ""))
        if suffix:
            count *= 1024 ** (_SUFFIXES.index(suffix.lower()) + 1)
    if count is None or count.denominator != 1 or not low <= count <= high:
        raise InvalidArgumentError(
            f"{name} must be a whole number from {low:,} to {high:,}, such as 4096 or 128k, not {value!r:.60}"
        )
    return int(count)
