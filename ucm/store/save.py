"""A save: reserve room, copy the pages, publish the blocks."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from types import TracebackType

from ucm import checks
from ucm.arrays import Keys
from ucm.errors import InvalidArgumentError
from ucm.sizes import MIB
from ucm.spec import KVSpec
from ucm.store.load import Load
from ucm.store.placement import Placement
from ucm.store.request import Part, Tile
from ucm.store.runtime import Runtime
from ucm.store.write_behind import segment_blocks
from ucm.transfer.device import Device
from ucm.transfer.gate import Gate

_log = logging.getLogger(__name__)

_LEAST_COPY_BYTES = MIB  # waking a thread for less would cost the engine more than the copy does


class Save:
    """A save in flight. The pages must stay as they are until `wait` or `cancel` returns or `done` is true.

    As a context manager, it aborts unless it was committed.
    """

    def __init__(
        self,
        runtime: Runtime,
        spec: KVSpec,
        device: Device,
        tiers: int,
        parts: list[Part],
        parents: list[Keys | None],
        count_stored: Callable[[], int],
        after: Load | None,
    ) -> None:
        self.model = spec.model
        self._runtime = runtime
        self._spec = spec
        self._device = device
        self._count_stored = count_stored
        self._after = after
        self._gate = Gate()
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._committed = False
        self._count = 0
        self._layers_left = set(range(spec.layers))
        self._layer_bytes = 0
        self._held_back: list[tuple[int, object]] = []  # layers, with the fences behind their writes
        self._copies: list[Future[None]] = []
        self._placements: list[Placement] = []
        with self._lock:
            if runtime.admit(self):
                pairs = zip(parts, parents, strict=True)
                self._placements = [Placement(runtime.tiers, part, parent, tiers) for part, parent in pairs]
            else:
                runtime.tiers.counters.add("dropped_saves")
                self.cancel()

    def save_layer(self, layer: int) -> None:
        """Says that the engine has written this layer's pages, or queued that work. They may be copied."""
        layer = checks.whole_number("layer", layer, 0, self._spec.layers - 1)
        with self._lock:
            if layer not in self._layers_left:
                raise InvalidArgumentError(f"layer {layer} was saved already")
            if self._gate.is_open:
                if len(self._layers_left) == self._spec.layers:
                    self._reserve_ahead()
                self._held_back.append((layer, self._device.fence()))
                if len(self._held_back) * self._layer_bytes >= _LEAST_COPY_BYTES:
                    self._copy_held_back()
            self._layers_left.remove(layer)

    def commit(self) -> "Save":
        """Publishes the blocks once all are copied, and the load under this save has ended intact."""
        with self._lock:
            if self._layers_left and self._gate.is_open:
                raise InvalidArgumentError(f"cannot commit: layer {min(self._layers_left)} was not saved")
            if not self._committed:
                self._committed = True
                fence, started_at = self._device.fence(), time.monotonic()
                self._runtime.savers.start(lambda: self._finish(fence, started_at))
        return self

    def wait(self, timeout_s: float | None = None) -> int:
        """How many leading blocks are now stored. With `timeout_s`, raises TimeoutError while it goes on."""
        if not self._committed:
            raise InvalidArgumentError("commit() or abort() the save before waiting for it")
        if not self._ended.wait(timeout_s):
            raise TimeoutError(f"the save is still running after {timeout_s} s")
        return self._count

    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        """Publishes nothing more, and returns when the pages are free."""
        self._gate.close()
        with self._lock:
            if not self._committed:
                self._committed = True
                self._release()
        with self._runtime.tiers.lock:
            self._runtime.tiers.lock.notify_all()
        self._end()

    abort = cancel

    def __enter__(self) -> "Save":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._committed:
            self.cancel()

    def _commit_whole(self) -> "Save":
        self._layers_left.clear()
        return self.commit()

    def _settle(self) -> None:
        if self._committed:
            self._ended.wait()

    def _reserve_ahead(self) -> None:
        """Takes what room there is without waiting. The other blocks are copied after the commit."""
        tier = self._placements[0].tier
        first = min(placement.next_position() for placement in self._placements)
        for placement in self._placements:
            placement.reserve(first + max(1, tier.size_bytes // self._spec.block_bytes))
        reserved = (slots for placement in self._placements for slots in placement.reserved)
        self._layer_bytes = max((len(slots) * slots.family.page_bytes for slots in reserved), default=0)

    def _copy_held_back(self) -> None:
        held_back, self._held_back = sorted(self._held_back, key=lambda held: held[0]), []
        for _, in_a_row in itertools.groupby(enumerate(held_back), lambda pair: pair[1][0] - pair[0]):
            layers, fences = zip(*(held for _, held in in_a_row), strict=True)
            self._start_copies(range(layers[0], layers[-1] + 1), fences)

    def _start_copies(self, layers: range, fences: Sequence[object]) -> None:
        for placement in self._placements:
            for reserved in placement.reserved:
                for tile in placement.part.tiles(reserved, placement.part.own_layers(layers)):
                    self._copies.append(self._runtime.copiers.submit(self._copy, placement.part, tile, fences))

    def _copy(self, part: Part, tile: Tile, fences: Sequence[object]) -> None:
        stream = self._device.stream()
        with self._gate as is_open:
            if is_open:
                try:
                    for fence in fences:  # the kernels that write these pages may not have run yet
                        stream.wait(fence)
                    part.copy(stream, tile, to_pages=False)
                finally:
                    stream.synchronize()

    def _finish(self, fence: object, started_at: float) -> None:
        try:
            self._copy_held_back()
            complete = self._gate.is_open and (self._after is None or self._after._succeeded())
            complete = complete and self._publish() and self._save_the_rest(fence, started_at)
            self._runtime.tiers.counters.add("dropped_saves", not complete)
        except Exception:
            _log.exception("a save failed, and is dropped")
            self._runtime.tiers.counters.add("dropped_saves")
        self._gate.close()
        self._end(before=self._release)

    def _save_the_rest(self, fence: object, progress_at: float) -> bool:
        """A segment's worth at a time, so that the disk writes one while the next is copied."""
        timeout_s = self._runtime.settings.save_timeout_s
        step = min(segment_blocks(placement.part.family) for placement in self._placements)
        step = min(step, max(1, self._placements[0].tier.size_bytes // self._spec.block_bytes))
        while pending := [placement for placement in self._placements if placement.is_pending()]:
            stop = min(placement.next_position() for placement in pending) + step
            with self._runtime.tiers.lock:
                while not sum(placement.reserve(stop) for placement in pending):
                    if not self._gate.is_open or not pending[0].wait_for_room(progress_at, timeout_s):
                        return False
            self._start_copies(range(self._spec.layers), [fence])
            if not self._publish():
                return False
            progress_at = time.monotonic()
        for placement in self._placements:
            placement.wait_until_unstaged(progress_at, timeout_s, self._gate)
        return True

    def _publish(self) -> bool:
        copies, self._copies = self._copies, []
        wait(copies)
        for copy in copies:
            copy.result()
        with self._gate as is_open:  # so nothing appears after cancel() returns
            if is_open:
                with self._runtime.tiers.lock:
                    for placement in self._placements:
                        placement.publish()
            return is_open

    def _release(self) -> None:
        placements, self._placements = self._placements, []
        for placement in placements:
            placement.release()

    def _end(self, before: Callable[[], None] | None = None) -> None:
        with self._lock:
            if not self._ended.is_set():
                self._count = self._count_stored()
            if before:
                before()
            self._runtime.dismiss(self)
            self._ended.set()
