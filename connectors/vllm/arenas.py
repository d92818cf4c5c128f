"""A layer-wise load copies from the daemon's memory with no call. So the scheduler first has each worker keep it."""

import itertools
import time
from dataclasses import dataclass

from ucm.connectors.vllm.messages import ArenaCall, Plan, Report
from ucm.storage_backends.memory import Mapping
from ucm.store.runtime import Runtime

_CALL_AGAIN_S = 1.0  # a worker may be slower than the scheduler to find a new daemon


@dataclass
class _Roll:
    call: ArenaCall
    made_at: float
    is_sent: bool = False
    answers: int = 0
    is_kept: bool = True


class ArenaRoll:
    """The scheduler's side. A call stands until the engine is idle or the daemon has gone, whose memory is then let
    go. The workers also look at their weights for it, which may have changed while the engine was idle."""

    def __init__(self, runtime: Runtime, workers: int) -> None:
        self._runtime = runtime
        self._workers = workers
        self._numbers = itertools.count()
        self._roll: _Roll | None = None

    def kept_arena(self) -> bytes | None:
        """The name of the one that all workers keep, which is empty if there is none. None until they have said."""
        if not (name := _arena_name(self._runtime)):
            return b""
        roll = self._roll
        is_stale = roll and not roll.is_kept and time.monotonic() > roll.made_at + _CALL_AGAIN_S
        if roll is None or roll.call.arena != name or is_stale:
            self._roll = roll = _Roll(ArenaCall(next(self._numbers), name), time.monotonic())
        if not roll.is_kept:
            return b""
        return name if roll.answers == self._workers else None

    def end(self) -> None:
        self._roll = None

    def write_into(self, plan: Plan) -> None:
        if self._roll and self._roll.call.arena != _arena_name(self._runtime):
            self.end()
        if roll := self._roll:
            plan.arena_call = roll.call
            plan.starts_requests |= not roll.is_sent
            roll.is_sent = True

    def take_report(self, report: Report) -> None:
        for number, is_kept in report.arenas:
            if self._roll and self._roll.call.number == number:
                self._roll.answers += 1
                self._roll.is_kept &= is_kept


class ArenaKeeper:
    """A worker's side."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._call: ArenaCall | None = None
        self._kept: Mapping | None = None

    def follow(self, call: ArenaCall | None, report: Report) -> None:
        """After the step's loads have started, since they may name the arena of the call before."""
        if call == self._call:
            return
        self._call, self._kept = call, None
        if call:
            arena = self._runtime.daemon.arena() if self._runtime.daemon else None
            if arena and arena.name == call.arena:
                self._kept = self._runtime.remember(arena)
            report.arenas.append((call.number, self._kept is not None))


def _arena_name(runtime: Runtime) -> bytes:
    arena = runtime.daemon.arena() if runtime.daemon else None
    return arena.name if arena else b""
