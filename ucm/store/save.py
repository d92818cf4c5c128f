"""A save: reserve room, copy the pages, publish the blocks."""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB
from ucm.store.load import Load
from ucm.store.runtime import Runtime
from ucm.store.source import Reservation, Room
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor, Job
from ucm.transfer.plan import Copy, Part, TransferPlan

_log = logging.getLogger(__name__)

_LEAST_COPY_BYTES = MIB  # waking a thread for less would cost the engine more than the copy does


class Save:
    """A save in flight. The pages must stay as they are until `wait` or `cancel` returns or `done` is true.

    As a context manager, it aborts unless it was committed.
    """

    def __init__(
        self,
        runtime: Runtime,
        executor: Executor,
        reachable: int,
        parts: list[Part],
        count_stored: Callable[[], int],
        after: Load | None,
    ) -> None:
        self.family, self.owner = parts[0].family, parts[0].owner
        self._runtime = runtime
        self._executor = executor
        self._wanted = parts[0].first + len(parts[0].keys)
        self._layers = range(sum(part.family.layers for part in parts))
        self._count_stored = count_stored
        self._after = after
        self._gate = Gate()
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._committed = False
        self._count = 0
        self._layers_left = set(self._layers)
        self._held_back: list[tuple[int, object]] = []  # layers, with the fences behind their writes
        self._jobs: list[Job] = []  # that fill the rooms
        self._reservations: list[Reservation] = []
        self._rooms: dict[Reservation, list[Room]] = {}  # reserved, and not published yet
        with self._lock:
            if not runtime.admit(self):
                runtime.tiers.counters.add("dropped_saves")
                self.cancel()
                return
            for source in runtime.sources:
                self._reservations += source.reserve(parts, reachable, self._gate, executor)

    def save_layer(self, layer: int) -> None:
        """Says that the engine has written this layer's pages, or queued that work. They may be copied."""
        layer = checks.whole_number("layer", layer, 0, self._layers[-1])
        with self._lock:
            if layer not in self._layers_left:
                raise InvalidArgumentError(f"layer {layer} was saved already")
            if self._gate.is_open:
                if len(self._layers_left) == len(self._layers):
                    self._reserve(None)  # the blocks that find no room now are copied after the commit
                self._held_back.append((layer, self._executor.fence()))
                sizes = (len(blocks.positions) * part.family.page_bytes for part, blocks in self._all_rooms())
                if len(self._held_back) * max(sizes, default=0) >= _LEAST_COPY_BYTES:
                    self._copy_held_back()
            self._layers_left.remove(layer)

    def commit(self) -> "Save":
        """Publishes the blocks once all are copied, and the load under this save has ended intact."""
        with self._lock:
            if self._layers_left and self._gate.is_open:
                raise InvalidArgumentError(f"cannot commit: layer {min(self._layers_left)} was not saved")
            if not self._committed:
                fence, started_at = self._executor.fence(), time.monotonic()
                self._committed = True  # only now, or a failed device would leave a flush waiting for ever
                rest = functools.partial(self._runtime.savers.start, lambda: self._save_the_rest(fence, started_at))
                if self._rooms or self._after:
                    self._runtime.publishers.start(lambda: self._publish_layers(then=rest))
                else:
                    rest()
        return self

    def wait(self, timeout_s: float | None = None) -> int:
        """How many leading blocks are now stored. With `timeout_s`, raises TimeoutError while it goes on."""
        if not self._committed:
            raise InvalidArgumentError("commit() or abort() the save before waiting for it")
        if not self._ended.wait(timeout_s and min(timeout_s, threading.TIMEOUT_MAX)):
            raise TimeoutError(f"the save is still running after {timeout_s} s")
        return self._count

    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        """Publishes nothing more, and returns when the pages are free."""
        self._stop_copies()
        with self._lock:
            if not self._committed:
                self._committed = True
                self._release()
        self._runtime.tiers.wake_savers()
        self._end()

    abort = cancel

    def __enter__(self) -> "Save":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._committed:
            self.cancel()

    def commit_whole(self) -> "Save":
        self._layers_left.clear()
        with self:
            return self.commit()

    def settle(self) -> None:
        if self._committed:
            self._ended.wait()

    def _all_rooms(self) -> Iterator[Room]:
        return itertools.chain.from_iterable(self._rooms.values())

    def _reserve(self, waiting_since: float | None, reservations: list[Reservation] | None = None) -> None:
        asked = ((reservation, reservation.take(waiting_since)) for reservation in reservations or self._reservations)
        self._rooms = {reservation: rooms for reservation, rooms in asked if rooms}

    def _copy_held_back(self) -> None:
        held_back, self._held_back = sorted(self._held_back, key=lambda held: held[0]), []
        for _, in_a_row in itertools.groupby(enumerate(held_back), lambda pair: pair[1][0] - pair[0]):
            layers, fences = zip(*(held for _, held in in_a_row), strict=True)
            self._start_copies(range(layers[0], layers[-1] + 1), fences)

    def _start_copies(self, layers: range, fences: Sequence[object]) -> None:
        copies = [Copy(part, own, blocks) for part, blocks in self._all_rooms() if (own := part.own_layers(layers))]
        copies = [copy for copy in copies if len(copy.blocks.positions)]
        with self._gate as is_open:  # so a cancel finds the job
            if is_open and copies:
                plan = TransferPlan(self._wanted, copies, to_pages=False)
                self._jobs.append(self._executor.submit(plan, fences))

    def _stop_copies(self) -> None:
        self._gate.close()
        for job in self._jobs:
            job.cancel()

    def _publish_layers(self, then: Callable[[], None]) -> None:
        is_sound = False
        with _dropping_on_error():
            self._copy_held_back()
            is_sound = self._gate.is_open and (self._after is None or self._after.succeeded()) and self._publish()
        if is_sound:
            then()
        else:
            self._finish()

    def _save_the_rest(self, fence: object, progress_at: float) -> None:
        with _dropping_on_error():
            unfinished = self._reservations if self._gate.is_open else []
            while unfinished:
                self._reserve(progress_at, unfinished)
                self._start_copies(self._layers, [fence])
                unfinished = list(self._rooms) if self._publish() else []
                progress_at = time.monotonic()
        self._finish()

    def _finish(self) -> None:
        self._stop_copies()
        self._end(is_last=True)

    def _publish(self) -> bool:
        counts = [job.wait() for job in self._jobs]
        self._jobs = []
        if min(counts, default=self._wanted) < self._wanted:
            return False
        with self._gate as is_open:  # so nothing appears after cancel() returns
            for reservation in self._rooms if is_open else []:
                reservation.publish()
            return is_open

    def _release(self) -> None:
        reservations, self._reservations, self._rooms = self._reservations, [], {}
        for reservation in reservations:
            reservation.release()

    def _end(self, is_last: bool = False) -> None:
        """`cancel` may come here first, while the saving thread still holds the room."""
        with self._lock:
            if not self._ended.is_set():
                self._count = self._count_stored()
            if is_last:
                self._runtime.tiers.counters.add("dropped_saves", self._count < self._wanted)
                self._release()
            self._runtime.dismiss(self)
            self._ended.set()


@contextlib.contextmanager
def _dropping_on_error() -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.exception("a save failed, and is dropped")
