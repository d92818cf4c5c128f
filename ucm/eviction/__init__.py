"""Private. Policies decide what a full tier drops. They know no torch, I/O or clock."""

from collections.abc import Callable

from ucm.eviction.lru import LeafFirstLRU
from ucm.eviction.policy import Policy

POLICIES: dict[str, Callable[[], Policy]] = {"lru": LeafFirstLRU}

__all__ = ["POLICIES", "Policy"]
