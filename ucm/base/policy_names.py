"""The names of the eviction policies, as settings and flags take them."""

from collections.abc import Collection

from ucm.base import checks

POLICY_NAMES = ("auto", "lru", "lfu", "arc", "s3fifo", "t-lru", "hit-density")

_OTHER_NAMES = {"s3-fifo": "s3fifo", "tlru": "t-lru", "learned": "hit-density", "lhd": "hit-density"}
_OTHER_NAMES |= dict.fromkeys(["opt", "optimal", "belady"], "optimum")


def parse_policy(name: str, value: object, choices: Collection[str] = POLICY_NAMES) -> str:
    if isinstance(value, str):
        value = value.strip().lower().replace("_", "-")
        value = _OTHER_NAMES.get(value, value)
    return checks.one_of(name, value, choices)
