"""Private. Policies decide what a full tier drops. They know no torch, I/O or clock."""

from collections.abc import Callable, Collection

from ucm import checks
from ucm.eviction.arc import ARC
from ucm.eviction.auto import Auto
from ucm.eviction.hit_density import HitDensity
from ucm.eviction.lfu import LFU
from ucm.eviction.policy import Policy, Tuning
from ucm.eviction.s3fifo import S3FIFO
from ucm.eviction.t_lru import TailLRU

POLICIES: dict[str, Callable[[Tuning], Policy]] = {
    "auto": Auto,
    "lru": Policy,
    "lfu": LFU,
    "arc": ARC,
    "s3fifo": S3FIFO,
    "t-lru": TailLRU,
    "hit-density": HitDensity,
}
_OTHER_NAMES = {"s3-fifo": "s3fifo", "tlru": "t-lru", "learned": "hit-density", "lhd": "hit-density"}
_OTHER_NAMES |= dict.fromkeys(["opt", "optimal", "belady"], "optimum")


def parse_policy(name: str, value: object, choices: Collection[str] = tuple(POLICIES)) -> str:
    if isinstance(value, str):
        value = value.strip().lower().replace("_", "-")
        value = _OTHER_NAMES.get(value, value)
    return checks.one_of(name, value, choices)
