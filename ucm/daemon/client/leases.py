"""The two ways to load from a daemon: out of its memory and files, or from its stream."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ucm.base.arrays import Int64s, Keys, Packed, leading
from ucm.base.family import Family
from ucm.daemon.client.contact import FAULTS, Connection
from ucm.daemon.protocol.messages import int64s, require
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.wire import cell_check, wire_tags
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import Segment, cell_bytes
from ucm.storage_backends.nvme.read import Cells, Run
from ucm.storage_backends.nvme.region import region_at
from ucm.store.lease import Lease, Receiver
from ucm.transfer.pipeline import Executor, Step


class SharedLease(Lease):
    def __init__(
        self, connection: Connection, arena: Mapping, family: Family, lent: fast.Lease, asked_at: float
    ) -> None:
        """The daemon's clock for the lease started after `asked_at`, so it runs out here first."""
        super().__init__()
        self.count = lent.blocks
        self.expires_at = asked_at + lent.valid_s
        self._connection = connection
        self._damaged: list[Int64s] = []
        self._arena: Mapping | None = arena
        if lent.positions:
            self.in_memory = [Packed(int64s(lent.positions), int64s(lent.offsets) + arena.address)]
        for run in lent.runs:
            region = region_at(Path(run.path), run.direct)
            assert region is not None
            # Only the cells' place matters. The daemon's header may be longer, by a tenant's name.
            header_bytes = Segment(family, 0, run.segment_blocks).cells_offset
            segment = Segment(family, run.cells_offset - header_bytes, run.segment_blocks)
            self.runs.append(
                Run(region, segment, int64s(run.slots), int64s(run.tags).view(np.uint64), int64s(run.positions))
            )

    def report_damage(self, run: Run, positions: Int64s) -> None:
        self._damaged.append(positions)

    def end(self, intact: int) -> None:
        self._arena = None
        damaged = np.unique(np.concatenate(self._damaged)).tobytes() if self._damaged else b""
        release(self._connection, fast.Release(intact_blocks=max(0, min(intact, self.count)), damaged=damaged))


class StreamedLease(Lease):
    def __init__(self, connection: Connection, family: Family, sent_keys: Keys, layers: range) -> None:
        super().__init__()
        self.count = len(sent_keys)
        self._connection = connection
        self._family = family
        self._tags = wire_tags(family, sent_keys)
        self._layers = layers
        self._ready_layers = layers.start
        self._is_broken = False
        self._has_arrived = np.zeros((layers.stop, self.count), np.bool_)

    def steps(self, receiver: Receiver, layers: range, readers: Executor) -> Iterator[Step]:
        for layer in layers:
            yield Step(layer, self._connection.reader, functools.partial(self._receive, receiver, layer))

    def end(self, intact: int) -> None:
        if self._ready_layers == self._layers.stop and not self._is_broken:
            self._connection.contact.give_back(self._connection)
        else:
            self._connection.close()

    def _receive(self, receiver: Receiver, layer: int) -> None:
        try:
            while self._ready_layers <= layer and not self._is_broken:
                reply = self._connection.wire.receive(fast.Frame)
                if reply.positions:
                    self._receive_cells(receiver, reply)
                else:
                    # Only cells have a checksum, so a frame's word alone is never enough for a hit.
                    require(self._ready_layers < reply.ready_layers <= self._layers.stop, "a frame is out of order")
                    arrived = self._has_arrived[self._ready_layers : reply.ready_layers].all(axis=0)
                    receiver.cut(min(reply.intact_blocks, leading(np.asarray(arrived))))
                    self._ready_layers = reply.ready_layers
        except FAULTS:
            self._is_broken = True
            receiver.cut(0)

    def _receive_cells(self, receiver: Receiver, reply: fast.Frame) -> None:
        layers, positions = (
            range(reply.first_layer, reply.first_layer + reply.layer_count),
            int64s(reply.positions),
        )
        is_ours = (
            layers
            and layers[0] in self._layers
            and layers[-1] in self._layers
            and positions.view(np.uint64).max() < self.count
        )
        require(is_ours, "the daemon sent pages that were not asked for")
        buffer = receiver.route.host_buffer(len(layers) * len(positions) * cell_bytes(self._family))
        cells = self._connection.wire.receive_cells(buffer.mapping.array, self._family, len(layers), len(positions))
        receiver.accept(
            layers,
            positions,
            Cells(cells, cell_check(self._family, self._tags.layers(layers).blocks(positions)), buffer),
        )
        self._has_arrived[layers.start : layers.stop, positions] = True


class Prefetch(Lease):
    """Moves nothing here: its one step waits while the daemon fills its own memory."""

    def __init__(self, count: int, prefetch: Callable[[], int]) -> None:
        super().__init__()
        self.count = count
        self._prefetch = prefetch

    def steps(self, receiver: Receiver, layers: range, readers: Executor) -> Iterator[Step]:
        yield Step(layers.start, readers, lambda: receiver.cut(self._prefetch()))


def release(connection: Connection, message: fast.Release) -> None:
    connection.patience_s = connection.contact.settings.network_timeout_s
    try:
        # Damaged blocks must have left the index before the caller looks them up again.
        (connection.ask if message.damaged else connection.tell)(release=message)
    except FAULTS:
        connection.close()
    else:
        connection.contact.give_back(connection)
