"""Where blocks come from and go to: this process's own tiers, a daemon, or the remotes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ucm.base.arrays import Bytes, Int64s, Keys, Packed
from ucm.base.family import Family
from ucm.base.metrics import Stats, Usage
from ucm.base.misses import Cause, Wording
from ucm.base.recipe import Recipe
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.read import Run
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor
from ucm.transfer.plan import Fetch, Part


class Wanted(NamedTuple):
    """The blocks of a part from `start` on."""

    part: Part
    start: int
    layers: range  # the part's own
    reachable: int  # the bits of the tiers that may serve them
    is_counted: bool
    may_stay: bool  # whether blocks from a drive should stay in the host tier


class Lease:
    """The blocks before position `stop` stay where they are until `end`, or until `expires_at`. This one has none."""

    expires_at = math.inf
    in_memory: Sequence[Packed] = ()
    runs: Sequence[Run] = ()
    fetch: Fetch | None = None
    rooms: Int64s | None = None  # by position: the source's own place for a block of `runs` to stay, or 0

    def __init__(self, stop: int) -> None:
        self.stop = stop

    def end(self, intact: int) -> None:
        """Nothing is running any more, and the blocks before position `intact` were delivered."""


class Room(NamedTuple):
    part: Part
    blocks: Packed


class Reservation(Protocol):
    """Room for a save, a batch at a time. Each `take` is followed by copies, and then by `publish` or `release`."""

    def take(self, waiting_since: float | None) -> list[Room] | None:
        """Room for the next missing blocks: none if all are stored, and None if they find no room in time.

        With no time given, it takes what there is without waiting, for as many blocks as it can.
        """

    def publish(self) -> None: ...

    def release(self) -> None: ...


class Source(Protocol):
    """Keys are stored keys. The calls up to `hint` treat any fault as a miss, within a deadline."""

    learns_from_lookups: bool  # so it is told of whole prompts, also where an earlier source has them

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool) -> Bytes:
        """Each block's fastest tier, or 0. With `is_lookup` the user asked, so it counts towards the hit rate."""

    def lease(self, wanted: Wanted) -> Lease: ...

    def reserve(self, parts: list[Part], reachable: int, gate: Gate, executor: Executor) -> list[Reservation]:
        """None at all if saves get here from another source."""

    def pin(self, family: Family, keys: Keys) -> Callable[[], None]:
        """Returns the function that releases the pin."""

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> int:
        """Returns how many of the blocks it is known to have."""

    def attach(self, families: Sequence[Family], executor: Executor) -> None:
        """Readies the executor for this source. Raises if a block of some family could never fit."""

    def delete(self, family: Family, keys: Keys) -> int: ...

    def clear(self, model: str | None, tenant: str | None, owner: int | None) -> int:
        """None stands for any. An owner takes along the blocks whose owner is not known."""

    def flush(self, closing: bool) -> None: ...

    def check(self, on_progress: Callable[[int], None]) -> int: ...

    def configure(self, changes: dict[str, Any]) -> None: ...

    def stats(self, earlier: Stats) -> Stats:
        """The figures of the earlier sources, with these added."""

    def close(self) -> bool:
        """False if a thread is stuck, and may still use the store's memory."""


class Arena(NamedTuple):
    name: bytes  # the same in each process that maps it
    mapping: Mapping


class Held(NamedTuple):
    arena: Arena
    offsets: Int64s


class Holder(Protocol):
    def add(self, family: Family, keys: Keys) -> Held | None:
        """The leading blocks that are in host memory. None after a fault."""

    def release(self, was_loaded: bool) -> None: ...


class Daemon(Source, Protocol):
    def has_remotes(self) -> bool: ...

    def arena(self) -> Arena | None:
        """None while it is away, or if it shares no memory with this process. So is the next call's result."""

    def start_holding(self) -> Holder | None: ...

    def diagnose(self, family: Family, keys: Keys, wording: Wording | None) -> Bytes: ...

    def count_misses(self, tokens: Counter[Cause]) -> None: ...

    def announce(self, recipe: Recipe) -> None: ...

    def recipes(self) -> list[Recipe]: ...

    def usage(self, model: str | None, tenant: str | None, owner: int) -> Usage: ...

    def on_erasure(self, tell: Callable[[int], None]) -> None:
        """`tell` hears of each owner that any client erases from now on."""

    def pin_for(self, part: Part, seconds: float) -> int:
        """Within the setting `hint_share`, as is `recall`. Both return how many leading blocks that allowed."""

    def recall(self, part: Part) -> int: ...
