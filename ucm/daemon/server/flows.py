"""A client's load or save as the daemon runs it, on the thread that serves that client."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from grpc import StatusCode

from ucm.base.arrays import Grid, Int64s, Packed
from ucm.base.keys import KEY_BYTES
from ucm.daemon.protocol.messages import Batch, require, stored_keys_of
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.server.rooms import Rooms
from ucm.store.books.index import DISK, HOST
from ucm.store.load import Load
from ucm.store.local.reservation import TierReservation
from ucm.store.runtime import MAX_TRANSFERS, Runtime
from ucm.store.source import Room
from ucm.transfer.executors.stepped import SteppedExecutor
from ucm.transfer.gate import Gate
from ucm.transfer.pages import Pages
from ucm.transfer.plan import Part
from ucm.transfer.table import Stream

MAX_FAMILIES = 1024  # for each tenant
MAX_FAMILIES_EVER = 16384


def start_prefetch(runtime: Runtime, batch: Batch) -> Load:
    part = batch.part() if runtime.settings.host_size else Part.of(batch.family, batch.keys[:0])
    return Load(runtime, runtime.cpu, HOST | DISK, [part], range(batch.family.layers), promote=True)


class Tile(NamedTuple):
    """Some layers of some blocks, in the daemon's memory."""

    layers: range
    positions: Int64s
    packed: Grid


class _Tiles(Pages):
    """Stands for pages in a load, and only notes what would be copied to them."""

    is_plain = False

    def __init__(self) -> None:
        self.noted: list[Tile] = []

    def copy(self, stream: Stream, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> None:
        self.noted.append(Tile(layers, page_ids, packed))


class Outflow:
    """A load whose pages go to `send`. The steps run in `progress`, so a slow client holds up no other."""

    def __init__(self, runtime: Runtime, batch: Batch, layers: range, send: Callable[[Tile], None]) -> None:
        self._send = send
        self._layers = layers
        self._tiles, self._executor = _Tiles(), SteppedExecutor(runtime.cpu.streams)
        part, is_whole = batch.part(self._tiles), len(layers) == batch.family.layers
        self._load = Load(runtime, self._executor, HOST | DISK, [part], layers, promote=is_whole)

    def progress(self) -> Iterator[pb.GetReply]:
        """Runs a step before each message."""
        for ready_layers in self._executor.steps():
            while self._tiles.noted:
                self._send(self._tiles.noted.pop(0))
            if ready_layers < self._layers.stop:
                yield pb.GetReply(ready_layers=ready_layers, intact_blocks=self._load.job.intact)
        yield pb.GetReply(ready_layers=self._layers.stop, intact_blocks=self._load.wait())

    def close(self) -> None:
        self._load.cancel()
        self._executor.close(0)


class Inflow:
    """A save whose room the caller fills. The room stays the caller's until `publish` or `close`, however long."""

    def __init__(self, runtime: Runtime, rooms: Rooms, batch: Batch, parent: bytes) -> None:
        require(len(parent) in (0, KEY_BYTES), f"a parent must be {KEY_BYTES} bytes")
        sent = [key.tobytes() for key in batch.sent_keys]
        require(len({*sent, parent}) > len(sent), "a key appears twice in one save, or is its own parent")
        runtime.tiers.check_fits(batch.family)
        counts = {
            family: n for family, n in runtime.tiers.family_counts().items() if family.tenant == batch.family.tenant
        }
        has_room = sum(map(bool, counts.values())) < MAX_FAMILIES and len(counts) < MAX_FAMILIES_EVER
        limits = f"a tenant may have {MAX_FAMILIES} families at once, and {MAX_FAMILIES_EVER} until a restart"
        require(has_room or batch.family in counts, limits, StatusCode.RESOURCE_EXHAUSTED)
        self.batch = batch
        self.room: Packed | None = None
        self.family, self.owner = batch.family, batch.owner
        self._runtime = runtime
        self._rooms = rooms
        self._gate = Gate()
        require(runtime.admit(self), f"{MAX_TRANSFERS} transfers are in flight", StatusCode.RESOURCE_EXHAUSTED)
        part = batch.part(parent=stored_keys_of(parent, batch.family) if parent else None)
        self._reservation = TierReservation(runtime.tiers, [part], HOST | DISK, self._gate)

    def reserve(self, ahead_blocks: int = 0) -> bool:
        """Sets `room`, unless all blocks are stored. False if the rest is dropped."""
        require(self.room is None, "publish the last room first", StatusCode.FAILED_PRECONDITION)
        rooms = self._take(ahead_blocks) if self._gate.is_open else None
        self.room = rooms[0].blocks if rooms else None
        self._runtime.tiers.counters.add("dropped_saves", rooms is None)
        return rooms is not None

    def publish(self) -> None:
        with self._gate as is_open:
            if is_open:
                self._reservation.publish()
        self.room = None
        self._rooms.take_back(self)

    def close(self) -> None:
        self._reservation.release()
        self._rooms.take_back(self)
        self._runtime.dismiss(self)

    def cancel(self) -> None:
        self._gate.close()

    def settle(self) -> None:
        """A client's flush comes after its own saves, and need not wait for others'."""

    def _take(self, ahead_blocks: int) -> list[Room] | None:
        if ahead_blocks:
            most_blocks = min(ahead_blocks, self._rooms.blocks_ahead(self.family))
            rooms = self._reservation.take(None, most_blocks)
        else:
            rooms = self._reservation.take(time.monotonic(), self._rooms.blocks_for_batch(self.family))
        if rooms:
            self._rooms.lend(self, self.family, len(rooms[0].blocks.positions))
        return rooms
