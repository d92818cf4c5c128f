"""Private. Policies decide what a full tier drops. They know no torch, I/O or clock."""

from collections.abc import Callable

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
