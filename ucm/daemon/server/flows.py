"""A client's load or save as the daemon runs it, on the thread that serves that client."""

import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import Packed
from ucm.base.keys import KEY_BYTES
from ucm.daemon.protocol.messages import Batch, require, stored_keys_of
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.store.books.index import DISK, HOST
from ucm.store.load import Load
from ucm.store.local.placer import TierPlacer
from ucm.store.request import Part, Tile
from ucm.store.runtime import MAX_TRANSFERS, Runtime
from ucm.transfer.gate import Gate

MAX_FAMILIES = 1024  # for each tenant
MAX_FAMILIES_EVER = 16384


def part_of(batch: Batch, parent: bytes = b"") -> Part:
    family, no_pages = batch.family, np.zeros(len(batch.keys), np.int64)
    parent_key = stored_keys_of(parent, family) if parent else None
    return Part(family, tuple(range(family.layers)), 0, None, 0, batch.keys, no_pages, parent_key)


def start_prefetch(runtime: Runtime, batch: Batch) -> Load:
    part = part_of(batch if runtime.settings.host_size else batch._replace(keys=batch.keys[:0]))
    return Load(runtime, runtime.route_to("cpu"), HOST | DISK, [part], range(batch.family.layers), promote=True)


class Outflow:
    """A load whose pages go to `send`. The steps run in `progress`, so a slow client holds up no other."""

    def __init__(self, runtime: Runtime, batch: Batch, layers: range, send: Callable[[Tile], None]) -> None:
        self._send = send
        self._layers = layers
        self._tasks: deque[Callable[[], None]] = deque()
        self._failure: OSError | None = None
        route, is_whole = runtime.route_to("cpu"), len(layers) == batch.family.layers
        self._load = Load(runtime, route, HOST | DISK, [part_of(batch)], layers, promote=is_whole, outlet=self)

    def start(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)

    def emit(self, tile: Tile) -> None:
        try:
            self._send(tile)
        except OSError as error:
            self._failure = error

    def progress(self) -> Iterator[pb.GetReply]:
        """Runs a step before each message."""
        pipeline = self._load.pipeline
        while self._tasks:
            self._tasks.popleft()()
            if self._failure:
                raise self._failure
            if self._tasks:
                yield pb.GetReply(ready_layers=pipeline.first_missing_layer(), intact_blocks=pipeline.intact)
        yield pb.GetReply(ready_layers=self._layers.stop, intact_blocks=pipeline.intact)

    def close(self) -> None:
        self._load.cancel()
        while self._tasks:  # they do nothing now, and the last one releases the blocks
            self._tasks.popleft()()


class Inflow:
    """A save whose room the caller fills. The room stays the caller's until `publish` or `close`, however long."""

    def __init__(self, runtime: Runtime, batch: Batch, parent: bytes) -> None:
        require(len(parent) in (0, KEY_BYTES), f"a parent must be {KEY_BYTES} bytes")
        sent = [key.tobytes() for key in batch.sent_keys]
        require(len({*sent, parent}) > len(sent), "a key appears twice in one save, or is its own parent")
        runtime.tiers.check_fits(batch.family)
        with runtime.tiers.lock:
            counts = {family: n for family, n in runtime.tiers.index.counts() if family.tenant == batch.family.tenant}
        has_room = sum(map(bool, counts.values())) < MAX_FAMILIES and len(counts) < MAX_FAMILIES_EVER
        limits = f"a tenant may have {MAX_FAMILIES} families at once, and {MAX_FAMILIES_EVER} until a restart"
        require(has_room or batch.family in counts, limits, StatusCode.RESOURCE_EXHAUSTED)
        self.batch = batch
        self.room: Packed | None = None
        self.family = batch.family
        self._runtime = runtime
        self._gate = Gate()
        require(runtime.admit(self), f"{MAX_TRANSFERS} transfers are in flight", StatusCode.RESOURCE_EXHAUSTED)
        timeout_s = runtime.settings.save_timeout_s
        self._placer = TierPlacer(runtime.tiers, [part_of(batch, parent)], HOST | DISK, self._gate, timeout_s)

    def reserve(self, ahead_blocks: int = 0) -> bool:
        """Sets `room`, unless all blocks are stored. False if the rest is dropped."""
        require(self.room is None, "publish the last room first", StatusCode.FAILED_PRECONDITION)
        self._placer.ahead_blocks = min(self._placer.ahead_blocks, ahead_blocks)
        rooms = self._placer.reserve(None if ahead_blocks else time.monotonic()) if self._gate.is_open else None
        self.room = rooms[0].blocks if rooms else None
        self._runtime.tiers.counters.add("dropped_saves", rooms is None)
        return rooms is not None

    def publish(self) -> None:
        with self._gate as is_open:
            if is_open:
                self._placer.publish()
        self.room = None

    def close(self) -> None:
        self._placer.release()
        self._runtime.dismiss(self)

    def cancel(self) -> None:
        self._gate.close()

    def settle(self) -> None:
        """A client's flush comes after its own saves, and need not wait for others'."""
