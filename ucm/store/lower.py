"""What lies below a process's own tiers: a daemon, or the cluster's tiers."""

from collections.abc import Callable
from typing import Any, Protocol

from ucm.base.arrays import Bytes, Keys
from ucm.base.family import Family
from ucm.base.metrics import Stats
from ucm.store.lease import Lease
from ucm.store.local.placer import Placer
from ucm.store.request import Part
from ucm.transfer.device import Device


class Lower(Protocol):
    """Keys are stored keys. The first four calls treat any fault as a miss, within a deadline."""

    def locate(self, family: Family, keys: Keys, is_lookup: bool) -> Bytes:
        """Each block's fastest tier, or 0. With `is_lookup` the user asked, so it counts towards the hit rate."""

    def lease(self, part: Part, start: int, layers: range, device: Device) -> Lease:
        """For the part's blocks from `start` on, and these of its own layers."""

    def placers(self, parts: list[Part], device: Device) -> list[Placer]:
        """None at all if saves get here from the host tier."""

    def pin(self, family: Family, keys: Keys) -> Callable[[], None]:
        """Returns the function that releases the pin."""

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> None:
        """A fault loses the hint."""

    def check_fits(self, family: Family) -> None: ...

    def delete(self, family: Family, keys: Keys) -> None: ...

    def clear(self, model: str | None, tenant: str | None) -> int: ...

    def flush(self, closing: bool) -> None: ...

    def check(self) -> int: ...

    def stats(self, own: Stats) -> Stats:
        """The process's own figures, with these added."""

    def close(self) -> None: ...


class Daemon(Lower, Protocol):
    def configure(self, changes: dict[str, Any]) -> None: ...
