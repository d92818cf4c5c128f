"""What a running plan reports, whichever executor runs it."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from ucm.storage_backends.memory import Mapping
from ucm.transfer.plan import TransferPlan

END = 1 << 30  # a stage behind all layers

_SIGNAL_CHECK_S = 0.2  # a native wait does not see Ctrl-C

OnEnd: TypeAlias = Callable[["Job"], None]


class Job:
    """By itself, a plan that has been run already. Executors fill in the last three methods.

    `on_end` is called once nothing of the plan is running, even if that is long after a timeout.
    """

    def __init__(self, plan: TransferPlan, on_end: OnEnd | None) -> None:
        self.intact = plan.blocks  # leading blocks with no fault so far
        self.timed_out = False
        self.engine_wait_s = 0.0  # for the engine's earlier kernels, which says nothing about a tier's speed
        self._timeout_s, self._expires_at = plan.timeout_s, plan.expires_at
        self._on_end = on_end
        self._is_over = self._has_finished = False
        self._lock = threading.Lock()
        self._finishing = threading.Lock()

    def wait_layer(self, layer: int) -> int:
        """Waits until this layer and those before it are in their pages."""
        self._wait_for(layer + 1)
        return self.intact

    def order_after(self, layer: int, stream: Any) -> int:
        """Makes the stream's later work wait for the layer. Only a GPU can do that without waiting here."""
        return self.wait_layer(layer)

    def wait(self) -> int:
        if self._wait_for(END):
            self.finish()
        return self.intact

    def done(self) -> bool:
        if not self._is_over and self._left_s() <= 0:
            self._abandon(timed_out=True)
        return self._is_over

    def cancel(self) -> None:
        """Returns when the pages are left alone. Unless the job had ended already, its count is 0."""
        self._abandon(timed_out=False)

    def cut(self, count: int) -> None:
        """No more than `count` leading blocks are intact."""
        with self._lock:
            if count < self.intact and not self._is_over:
                self.intact = count

    def finish(self) -> None:
        """For whoever sees first that nothing is running. Others return when that one has done."""
        with self._finishing:
            if self._has_finished:
                return
            self._has_finished = True
            self._check_lease()
            on_end, self._on_end = self._on_end, None  # it refers to the engine's tensors
            try:
                if on_end:
                    on_end(self)
            finally:
                self._is_over = True

    def _wait_for(self, stages: int) -> bool:
        """False if the job is over."""
        timeout_s = 0.0
        while not self._is_over:
            if self._reach(stages, timeout_s or min(_SIGNAL_CHECK_S, self._timeout_s)):
                self._check_lease()
                return True
            timeout_s = min(_SIGNAL_CHECK_S, self._left_s())
            if timeout_s <= 0:
                self._abandon(timed_out=True)
        return False

    def _check_lease(self) -> None:
        if time.monotonic() > self._expires_at:  # this process may have been frozen in the middle of a copy
            self.cut(0)

    def _left_s(self) -> float:
        return self._progress_at() + self._timeout_s - time.monotonic()

    def _abandon(self, timed_out: bool) -> None:
        with self._lock:
            if self._is_over:
                return
            self.intact = 0  # before the gate closes, or a copy that it turns away could pass for done
            self.timed_out |= timed_out
        self._close_gate()
        self._is_over = True

    def _reach(self, stages: int, timeout_s: float) -> bool:
        """True once this many stages are in their pages, or nothing is running. `intact` then covers them."""
        return True

    def _progress_at(self) -> float:
        return time.monotonic()

    def _close_gate(self) -> None:
        """Returns when nothing is touching the pages, and nothing will again."""


class Executor(Protocol):
    """Runs plans whose pages are on one device."""

    @property
    def skips_host(self) -> bool:
        """Whether it reads from drives straight into the device, so that a hit cannot stay in the host tier."""

    def fence(self) -> Any:
        """Marks the work that the calling thread, the engine's, has queued so far."""

    def submit(self, plan: TransferPlan, after: Sequence[Any], on_end: OnEnd | None = None) -> Job:
        """The pages are touched only after these fences."""

    def prepare(self, arena: Mapping, folders: Sequence[Path], wait: bool) -> None:
        """Readies the device for a source's memory and drives. Plans may use them before that is done."""

    def rehearse(self, run_sizes_bytes: set[int]) -> None:
        """Compiles, in the background, whatever pages with such runs need."""

    def close(self, timeout_s: float) -> bool:
        """False if a thread is stuck, and may still use the memory of its plan."""
