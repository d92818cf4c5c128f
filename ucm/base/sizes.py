"""Byte counts as people write them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Any

from ucm.base.errors import InvalidArgumentError

KIB = 1 << 10
SECTOR_BYTES = 4096  # direct I/O moves whole ones, at aligned addresses
MIB = 1 << 20
GIB = 1 << 30
MAX_SIZE_BYTES = 1 << 60

_PREFIXES = "kmgtp"
_SIZE = re.compile(r"(\d{1,20}(?:_\d{3}){0,6}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgtp])(i?))?(?:b|bytes?)?", re.I)


def parse_size(name: str, value: object) -> int:
    """Bytes from a number or from text such as "8GiB" or "1.5 TB". GB and G are 10^9; GiB and Gi are 2^30."""
    size: Fraction | None = None
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = match.groups()
        size = Fraction(number.replace("_", ""))
        if prefix:
            size = Fraction(int(size * (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1)))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and _is_finite(value):
        size = Fraction(int(value)) if isinstance(value, numbers.Integral) else Fraction(float(value))
    if size is None or size.denominator != 1 or not 0 <= size <= MAX_SIZE_BYTES:
        raise InvalidArgumentError(
            f"{name} must be a whole number of bytes or a size such as '8GiB' or '1.5 TB', "
            f"from 0 to 1024 PiB, not {value!r:.60}"
        )
    return int(size)


def _is_finite(number: Any) -> bool:
    return bool(abs(number) < math.inf)  # math.isfinite overflows on a huge int


def format_size(size_bytes: int) -> str:
    power = min(max(abs(size_bytes).bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size_bytes} B"
    return f"{size_bytes / 1024**power:.4g} {_PREFIXES[power - 1].upper()}iB"
