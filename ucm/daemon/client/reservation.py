"""Saves into a daemon: straight into its arena, or through a buffer of this process's and the socket."""

import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from ucm.base.arrays import Int64s, Keys, Packed
from ucm.base.family import Family
from ucm.base.sizes import MIB
from ucm.daemon.client.contact import FAULTS, Connection
from ucm.daemon.client.leases import release
from ucm.daemon.client.link import Link
from ucm.daemon.protocol.messages import MAX_KEYS, blocks_message, frames, int64s, require
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import wire_tags
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import cell_bytes
from ucm.store.source import Room
from ucm.transfer.job import Executor
from ucm.transfer.plan import Part

BUFFER_BYTES = 32 * MIB  # a segment, which is what the daemon reserves at a time

_MAX_REMEMBERED = 1024
# Layered saves that copy before their commit. Each holds a connection, and a streaming one a buffer too.
_MAX_AHEAD = {"shared": 64, "streamed": 4}


class Saves:
    """What one client's saves share. Buffers are kept for reuse, since they may be pinned."""

    def __init__(self) -> None:
        self.ahead = {kind: threading.Semaphore(limit) for kind, limit in _MAX_AHEAD.items()}
        self.unflushed: deque[tuple[bytes, Family, Keys]] = deque(maxlen=_MAX_REMEMBERED)  # instance and last key
        self._uploading_since: dict[bytes, float] = {}  # by the instance of a daemon that has remotes
        self._lock = threading.Lock()
        self._free: list[Mapping] = []

    def note_upload(self, instance: bytes, saved_at: float) -> None:
        with self._lock:
            self._uploading_since[instance] = min(saved_at, self._uploading_since.get(instance, saved_at))

    def take_uploads(self) -> dict[bytes, float]:
        with self._lock:
            uploads, self._uploading_since = self._uploading_since, {}
        return uploads

    def take(self, size_bytes: int) -> Mapping:
        with self._lock:
            fitting = next((buffer for buffer in self._free if buffer.size_bytes >= size_bytes), None)
            if fitting:
                self._free.remove(fitting)
        return fitting or Mapping(max(size_bytes, BUFFER_BYTES))

    def give_back(self, buffer: Mapping) -> None:
        with self._lock:
            self._free.append(buffer)


class DaemonReservation:
    def __init__(
        self, link: Link, saves: Saves, part: Part, executor: Executor, on_fault: Callable[[Exception], None]
    ) -> None:
        self._contact = link.contact
        self._arena = self._contact.arena if self._contact else None
        self._saves = saves
        self._part = part
        self._executor = executor
        self._on_fault = on_fault
        self._started_at = time.monotonic()
        self._connection: Connection | None = None
        self._room: Packed | None = None
        self._buffer: Mapping | None = None
        self._ahead: threading.Semaphore | None = None

    def take(self, waiting_since: float | None) -> list[Room] | None:
        if not self._contact or not self._contact.is_alive:
            return None
        request, family = fast.Reserve(shared=self._arena is not None), self._part.family
        if waiting_since is None:
            if not (ahead := self._saves.ahead["shared" if request.shared else "streamed"]).acquire(blocking=False):
                return []
            self._ahead = ahead
            request.ahead_blocks = MAX_KEYS if request.shared else max(1, BUFFER_BYTES // family.block_bytes)
        try:
            if not self._connection:
                self._connection = self._contact.take()
                request.put.blocks.CopyFrom(blocks_message(family, self._part.keys[:MAX_KEYS], self._part.owner))
                request.put.parent = (
                    b"" if self._part.parent is None else family.stored_keys(self._part.parent).tobytes()
                )
            room = self._connection.ask(reserve=request).room
            if self._arena and room.offsets:
                self._arena = self._contact.current_arena(self._arena, room.arena)
            return None if room.full else self._rooms(int64s(room.positions), int64s(room.offsets))
        except FAULTS as error:
            self._fail(error)
            return None

    def publish(self) -> None:
        assert self._connection is not None and self._room is not None
        family, positions = self._part.family, self._room.positions
        try:
            self._connection.wire.send(fast.Call(publish=pb.Empty()))
            if self._buffer:
                self._send_cells(self._connection, self._room)
            self._connection.answer()
            if (contact := self._connection.contact).has_disk:
                self._saves.unflushed.append((contact.instance, family, self._part.keys[positions[-1:]]))
        except FAULTS as error:
            self._fail(error)
        self._free_buffer()

    def release(self) -> None:
        self._arena = None
        self._free_buffer()
        if connection := self._connection:
            self._connection = None
            if connection.contact.has_remotes:
                self._saves.note_upload(connection.contact.instance, self._started_at)
            release(connection, fast.Release())

    def _send_cells(self, connection: Connection, room: Packed) -> None:
        family, (positions, addresses) = self._part.family, room
        pages, tags = family.pages_at(addresses), wire_tags(family, family.stored_keys(self._part.keys[positions]))
        for some, cut in frames(family.layers, len(positions), cell_bytes(family)):
            connection.wire.send_cells(family, pages.layers(some).blocks(cut), tags.layers(some).blocks(cut))

    def _rooms(self, positions: Int64s, offsets: Int64s) -> list[Room]:
        if not len(positions):
            return []
        require(0 <= positions.min() <= positions.max() < len(self._part.keys), "the daemon named other blocks")
        memory: Mapping | None = self._arena
        if memory is None:
            offsets = np.arange(len(positions)) * self._part.family.block_bytes
            memory = self._buffer = self._saves.take(len(positions) * self._part.family.block_bytes)
        self._executor.prepare(memory, [], wait=False)
        self._room = Packed(positions, memory.address + offsets)
        return [Room(self._part, self._room)]

    def _free_buffer(self) -> None:
        if self._buffer:
            self._saves.give_back(self._buffer)
        if self._ahead:
            self._ahead.release()
        self._buffer = self._ahead = None

    def _fail(self, error: Exception) -> None:
        """Only ever between copies, so the daemon may have the room back."""
        self._on_fault(error)
        if self._connection:
            self._connection.close()
        self._contact = self._connection = None
