"""The layer pipeline: runs a load's steps in layer order, a bounded way ahead, and tells who waits."""

import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ucm.transfer.gate import Gate

_log = logging.getLogger(__name__)


class Executor(Protocol):
    def start(self, task: Callable[[], None]) -> None:
        """Queues the task. Tasks start in the order given."""


class Step(NamedTuple):
    """Brings some blocks of `layer`, and perhaps of the layers after it. It is done when it returns."""

    layer: int
    workers: Executor
    run: Callable[[], None]


class Pipeline:
    """Steps with the same first layer are one stage. A layer is there when all stages up to it are done.

    Only `lookahead` stages beyond the oldest unfinished one are in flight. That bounds the queues, keeps the
    next layer from waiting behind later ones, and lets concurrent loads take turns.
    """

    def __init__(self, count: int, lookahead: int, timeout_s: float) -> None:
        self.gate = Gate()
        self.intact = count  # leading blocks with no fault so far
        self.timed_out = False
        self._lookahead = lookahead
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._awaited: list[int | None] = []  # waking a thread too soon takes a core from the copies
        self._stages: list[list[Step]] = []
        self._layers: list[int] = []
        self._unfinished: list[int] = []  # steps, for each stage that was started
        self._oldest = 0
        self._progress_at = time.monotonic()
        self._ended = False
        self._on_end: list[Callable[[], None]] = []

    def start(self, steps: Iterable[Step], on_end: Callable[[], None]) -> None:
        """`on_end` runs once no step is left running, even if that is long after a timeout."""
        self._on_end.append(on_end)
        by_layer = itertools.groupby(sorted(steps, key=lambda step: step.layer), lambda step: step.layer)
        self._stages = [list(stage) for _, stage in by_layer]
        self._layers = [stage[0].layer for stage in self._stages]
        with self._lock:
            over = self._advance()
        if over:
            self._end()

    def cut(self, count: int) -> None:
        """No more than `count` leading blocks are intact."""
        with self._lock:
            self.intact = min(self.intact, count)

    def wait(self, layer: int | None) -> int:
        """Waits for a layer, or with None for the end."""
        with self._lock:
            self._awaited.append(layer)
            while not self._has(layer) and (left_s := self._left_s()) > 0:
                self._changed.wait(left_s)
            self._awaited.remove(layer)
            if self._has(layer):
                return self.intact
        self._abandon(timed_out=True)
        return self.intact

    def first_missing_layer(self) -> int | None:
        with self._lock:
            return self._layers[self._oldest] if self._oldest < len(self._layers) else None

    def done(self) -> bool:
        if not self._ended and self._left_s() <= 0:
            self._abandon(timed_out=True)
        return self._ended

    def cancel(self) -> None:
        self._abandon(timed_out=False)

    def _has(self, layer: int | None) -> bool:
        if self._ended or layer is None:
            return self._ended
        return self._oldest == len(self._layers) or self._layers[self._oldest] > layer

    def _left_s(self) -> float:
        return self._progress_at + self._timeout_s - time.monotonic()

    def _abandon(self, timed_out: bool) -> None:
        with self._lock:
            if self._ended:
                return
            self.intact = 0  # before the gate closes, or a step that it turns away could pass for done
            self.timed_out |= timed_out
        self.gate.close()
        with self._lock:
            self._ended = True
            self._changed.notify_all()

    def _advance(self) -> bool:
        """Starts the stages that are due. True when nothing is running and nothing is left to start."""
        while self._oldest < len(self._unfinished) and not self._unfinished[self._oldest]:
            self._oldest += 1
        due = min(len(self._stages), self._oldest + 1 + self._lookahead)
        while len(self._unfinished) < due and self.gate.is_open:
            stage = len(self._unfinished)
            self._unfinished.append(len(self._stages[stage]))
            for step in self._stages[stage]:
                step.workers.start(functools.partial(self._run, stage, step))
        return self._oldest == len(self._unfinished)

    def _run(self, stage: int, step: Step) -> None:
        try:
            if self.gate.is_open:
                step.run()
        except Exception:
            _log.exception("a load failed at layer %d, and counts as a miss", step.layer)
            self.cut(0)
        with self._lock:
            self._progress_at = time.monotonic()
            self._unfinished[stage] -= 1
            if self._unfinished[stage] or stage != self._oldest:
                return
            over = self._advance()
            if any(map(self._has, self._awaited)):
                self._changed.notify_all()
        if over:
            self._end()

    def _end(self) -> None:
        self._stages = []  # the steps refer to the engine's tensors, and back to this pipeline
        try:
            self._on_end.pop()()
        finally:
            with self._lock:
                self._ended = True
                self._changed.notify_all()
