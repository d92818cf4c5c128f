"""The two ways to load from a daemon: out of its memory and files, or from its stream."""

from collections.abc import Callable, Generator

import numpy as np

from ucm.base.arrays import Grid, Packed, leading
from ucm.daemon.client.contact import FAULTS, Connection
from ucm.daemon.protocol.messages import int64s, require
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.wire import wire_tags
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import Segment, cell_bytes
from ucm.storage_backends.nvme.read import Run
from ucm.store.source import Lease, Wanted
from ucm.transfer.plan import Fetched, Filled, Reached

Pieces = Generator[Fetched | Filled | Reached, None, None]


class SharedLease(Lease):
    def __init__(
        self, connection: Connection, arena: Mapping, wanted: Wanted, lent: fast.Lease, asked_at: float
    ) -> None:
        """The daemon's clock for the lease started after `asked_at`, so it runs out here first."""
        super().__init__(wanted.start + lent.blocks)
        self.expires_at = asked_at + lent.valid_s
        self._connection = connection
        self._start = start = wanted.start
        self._arena: Mapping | None = arena
        if lent.positions:
            self.in_memory = [Packed(int64s(lent.positions) + start, int64s(lent.offsets) + arena.address)]
        self.runs = [self._run_of(run, wanted) for run in lent.runs]
        if lent.room_positions:
            self.rooms = np.zeros(self.stop, np.int64)
            self.rooms[int64s(lent.room_positions) + start] = int64s(lent.room_offsets) + arena.address

    def end(self, intact: int) -> None:
        self._arena = None
        damaged = b"".join((run.positions[~run.intact] - self._start).tobytes() for run in self.runs)
        intact_blocks = max(0, min(intact, self.stop) - self._start)
        release(self._connection, fast.Release(intact_blocks=intact_blocks, damaged=damaged))

    def _run_of(self, run: fast.Lease.Run, wanted: Wanted) -> Run:
        family, region = wanted.part.family, self._connection.contact.region_at(run.path, run.direct)
        # Only the cells' place matters. The daemon's header may be longer, by a tenant's name.
        header_bytes = Segment(family, 0, run.segment_blocks, run.format_version).cells_offset
        segment = Segment(family, run.cells_offset - header_bytes, run.segment_blocks, run.format_version)
        tags = int64s(run.tags).view(np.uint64)
        return Run.of(region, segment, int64s(run.slots), tags, int64s(run.positions) + wanted.start)


class DecryptedLease(SharedLease):
    """The daemon reads its encrypted files into the rooms by itself, and tells of each layer."""

    def __init__(
        self, connection: Connection, arena: Mapping, wanted: Wanted, lent: fast.Lease, asked_at: float
    ) -> None:
        super().__init__(connection, arena, wanted, lent, asked_at)
        self.rooms, self.fetch = None, self
        self._filled = Packed(int64s(lent.room_positions) + wanted.start, int64s(lent.room_offsets) + arena.address)
        self._unready = wanted.layers

    def pieces(self, take_buffer: Callable[[int], Mapping]) -> Pieces:
        positions, addresses = self._filled
        try:
            while layers := self._unready:
                frame = self._connection.wire.receive(fast.Frame)
                require(layers.start < frame.ready_layers <= layers.stop, "a frame is out of order")
                self._unready, intact = range(frame.ready_layers, layers.stop), self._start + frame.intact_blocks
                if (is_intact := positions < intact).any():
                    blocks = Packed(positions[is_intact], addresses[is_intact])
                    yield Filled(range(layers.start, frame.ready_layers), blocks)
                yield Reached(frame.ready_layers, intact)
        except FAULTS:
            yield Reached(self._unready.stop, self._start)

    def end(self, intact: int) -> None:
        if self._unready:
            self._connection.close()
        else:
            super().end(intact)


class StreamedLease(Lease):
    def __init__(self, connection: Connection, wanted: Wanted, count: int) -> None:
        super().__init__(wanted.start + count)
        self._stream = self.fetch = _Stream(connection, wanted, count)
        self._connection = connection

    def end(self, intact: int) -> None:
        if self._stream.has_ended:
            self._connection.contact.give_back(self._connection)
        else:
            self._connection.close()


class _Stream:
    def __init__(self, connection: Connection, wanted: Wanted, count: int) -> None:
        self.has_ended = False
        self._wire = connection.wire
        self._family, self._start, self._layers = wanted.part.family, wanted.start, wanted.layers
        self._count = count
        self._tags = wire_tags(self._family, self._family.stored_keys(wanted.part.keys[wanted.start :][:count]))

    def pieces(self, take_buffer: Callable[[int], Mapping]) -> Pieces:
        ready_layers, has_arrived = self._layers.start, np.zeros((self._layers.stop, self._count), np.bool_)
        try:
            while ready_layers < self._layers.stop:
                frame = self._wire.receive(fast.Frame)
                if frame.positions:
                    yield (fetched := self._receive_cells(frame, take_buffer))
                    has_arrived[fetched.layers.start : fetched.layers.stop, fetched.positions - self._start] = True
                else:
                    # Only cells have a checksum, so a frame's word alone is never enough for a hit.
                    require(ready_layers < frame.ready_layers <= self._layers.stop, "a frame is out of order")
                    arrived = leading(np.asarray(has_arrived[ready_layers : frame.ready_layers].all(axis=0)))
                    ready_layers = frame.ready_layers
                    self.has_ended = ready_layers == self._layers.stop
                    yield Reached(ready_layers, self._start + min(frame.intact_blocks, arrived))
        except FAULTS:
            yield Reached(self._layers.stop, self._start)

    def _receive_cells(self, frame: fast.Frame, take_buffer: Callable[[int], Mapping]) -> Fetched:
        layers, positions = range(frame.first_layer, frame.first_layer + frame.layer_count), int64s(frame.positions)
        are_ours = layers and layers[0] in self._layers and layers[-1] in self._layers
        are_ours = are_ours and len(positions) <= self._count and positions.view(np.uint64).max() < self._count
        require(are_ours, "the daemon sent pages that were not asked for")
        buffer = take_buffer(len(layers) * len(positions) * cell_bytes(self._family))
        tags: Grid = self._tags.layers(layers).blocks(positions)
        return Fetched(
            layers, positions + self._start, self._wire.receive_cells(buffer.array, self._family, tags), buffer
        )


class Prefetch(Lease):
    """Moves nothing here: it waits while the daemon fills its own memory."""

    def __init__(self, wanted: Wanted, count: int, prefetch: Callable[[], int]) -> None:
        super().__init__(wanted.start + count)
        self._wanted = wanted
        self._prefetch = prefetch

    @property
    def fetch(self) -> "Prefetch":  # type: ignore[override]
        return self

    def pieces(self, take_buffer: Callable[[int], Mapping]) -> Pieces:
        yield Reached(self._wanted.layers.stop, self._wanted.start + self._prefetch())


def release(connection: Connection, message: fast.Release) -> None:
    connection.patience_s = connection.contact.settings.network_timeout_s
    try:
        # Damaged blocks must have left the index before the caller looks them up again.
        (connection.ask if message.damaged else connection.tell)(release=message)
    except FAULTS:
        connection.close()
    else:
        connection.contact.give_back(connection)
