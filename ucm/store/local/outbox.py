"""What a save in this process's tiers knows of the remotes."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from ucm.base.arrays import Keys
from ucm.base.family import Family

HasArrived: TypeAlias = Callable[[], bool | None]  # at some remote; None while any is still being written to


class Outbox(Protocol):
    """It keeps only keys, so it takes no room in a tier. The store's lock is notified as uploads end."""

    @property
    def progress_at(self) -> float: ...

    @property
    def is_behind(self) -> bool: ...

    def add(self, family: Family, keys: Keys) -> HasArrived: ...

    def add_if_lacking(self, family: Family, keys: Keys) -> None:
        """A remote may have missed or evicted blocks that this host still has."""
