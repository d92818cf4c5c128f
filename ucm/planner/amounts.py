"""Prices, times, shares and speeds, as people write them and for people to read."""

import re

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import parse_size

_MOST = 1e15
_AMOUNT = re.compile(r"\$?((?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)?\.?\d*(?:e[+-]?\d{1,3})?)\s*(\S*)", re.I)


def parse_amount(name: str, value: object, low: float = 0) -> float:
    return _parse(name, value, {"": 1}, low, _MOST, "2.5")


def parse_share(name: str, value: object, low: float = 0) -> float:
    return _parse(name, value, {"": 1, "%": 100}, low, 1, "0.3 or 30%")


def parse_rate(name: str, value: object) -> int:
    """Bytes a second, from a size with or without "/s"."""
    if isinstance(value, float) and 0 <= value <= _MOST:
        value = int(value)
    rate = parse_size(name, value.strip().removesuffix("/s") if isinstance(value, str) else value)
    if rate < 1000:  # such as 7 for 7 GB/s
        raise InvalidArgumentError(f"{name} must be a speed with its unit, such as '7GB/s', not {value!r}")
    return rate


def _parse(name: str, value: object, divisors: dict[str, int], low: float, high: float, example: str) -> float:
    match = _AMOUNT.fullmatch(str(value).strip()[:100]) if isinstance(value, str | int | float) else None
    try:
        if match and low <= (amount := float(match[1].replace(",", "")) / divisors[match[2].lower()]) <= high:
            return amount
    except (KeyError, ValueError):
        pass
    bounds = f"from {low:g} to {high:g}" if high < _MOST else f"of at least {low:g}"
    raise InvalidArgumentError(f"{name} must be a number {bounds}, such as {example}, not {value!r:.60}")


def format_amount(amount: float) -> str:
    return f"{amount:,.0f}" if abs(amount) >= 100 else f"{amount:.3g}"


def format_money(amount: float) -> str:
    return ("-" if amount < 0 else "") + f"${abs(amount):,.{0 if abs(amount) >= 100 else 2}f}"


def format_seconds(seconds: float) -> str:
    for least_s, unit_s, unit in ((172_800, 86_400, "days"), (7200, 3600, "hours"), (120, 60, "minutes"), (1, 1, "s")):
        if seconds >= least_s:
            return f"{format_amount(seconds / unit_s)} {unit}"
    return f"{format_amount(seconds * 1000)} ms"


def format_rate(bytes_per_s: float) -> str:
    return f"{format_amount(bytes_per_s / 1e9)} GB/s" if bytes_per_s >= 1e8 else f"{bytes_per_s / 1e6:.3g} MB/s"
