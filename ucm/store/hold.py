"""Loads that cannot fall short, for an engine that could not take back a step which ran on one."""

import math
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Int64s, Packed
from ucm.base.errors import InvalidArgumentError
from ucm.storage_backends.memory import Mapping
from ucm.store.load import Load
from ucm.store.runtime import Runtime
from ucm.transfer.job import Executor, Job
from ucm.transfer.plan import Copy, Part, TransferPlan


class Places(NamedTuple):
    """Where held blocks lie. It can be sent to any process that has this arena."""

    arena: bytes
    offsets: list[Int64s]  # for each layer group; a window group's are of its last blocks


class Hold:
    """Keeps blocks where they are in a daemon's memory until `release`, whatever is deleted or evicted meanwhile.

    The memory stays mapped here, so it also outlasts the daemon. One thread at a time uses it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.count = 0  # of the leading blocks of the last `add`
        self.places = Places(b"", [])  # of those
        self._runtime = runtime
        self._holder = runtime.daemon.start_holding() if runtime.daemon else None
        self._mappings: list[Mapping] = []

    def add(self, parts: list[Part]) -> None:
        self.count, self.places = 0, Places(b"", [])
        held = [self._holder.add(part.family, part.keys) for part in parts] if self._holder else []
        if not held or not all(held) or len({each.arena.name for each in held if each}) > 1:
            return
        arena, offsets = next(each.arena for each in held if each), [each.offsets for each in held if each]
        self._mappings.append(self._runtime.remember(arena))
        count = min(part.first + len(its) for part, its in zip(parts, offsets, strict=True))
        # A shorter prefix needs an earlier window than the one that is held.
        if all(not part.first or count == part.first + len(part.keys) for part in parts):
            self.count = count
            self.places = Places(arena.name, [its[: count - p.first] for p, its in zip(parts, offsets, strict=True)])

    def release(self, was_loaded: bool = True) -> None:
        """Nothing may be copying any more. Blocks count as hits if they were loaded."""
        holder, self._holder, self._mappings = self._holder, None, []
        if holder:
            holder.release(was_loaded)


class HeldLoad(Load):
    """It asks nobody and has no deadline. Only a fault of the device, or `cancel`, shortens its count."""

    def __init__(self, runtime: Runtime, executor: Executor, parts: list[Part], layers: range, places: Places) -> None:
        if (arena := runtime.arenas.get(places.arena)) is None:
            raise InvalidArgumentError("the blocks are held in memory that this process does not have")
        self._arena: Mapping | None = arena
        self._copies = []
        for part, offsets in zip(parts, places.offsets, strict=True):
            count = min(len(part.keys), part.window_blocks or len(part.keys))
            if len(offsets) < count:
                raise InvalidArgumentError(f"{count} blocks are to be loaded, but only {len(offsets)} are held")
            positions = np.arange(len(part.keys) - count, len(part.keys))
            own_offsets = offsets[len(offsets) - count :] if part.window_blocks else offsets[:count]
            if count:
                self._copies.append(Copy(part, part.own_layers(layers), Packed(positions, own_offsets + arena.address)))
        super().__init__(runtime, executor, 0, parts, layers, promote=False)

    def _admit(self) -> bool:
        """It is not among the store's transfers, which have a limit and which a clear cancels."""
        return True

    def _plan(self, parts: list[Part], reachable: int, promote: bool, skips_host: bool) -> TransferPlan:
        return TransferPlan(self._wanted, self._copies, timeout_s=math.inf)

    def _end(self, job: Job) -> None:
        self._arena, self._copies = None, []
        super()._end(job)
