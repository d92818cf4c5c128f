"""One client's connection on a fast path, as the daemon serves it."""

import contextlib
import logging
import math
import socket
import time
from typing import Any

import numpy as np
from grpc import StatusCode

from ucm.daemon.protocol.messages import Batch, RefusalError, frames, int64s, layers_of, require
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import Wire, is_same_user, wire_tags
from ucm.daemon.server.access import Access, Shares, Tenant
from ucm.daemon.server.flows import Inflow, Outflow, start_prefetch
from ucm.daemon.server.service import Service
from ucm.storage_backends.memory import SharedMapping
from ucm.storage_backends.nvme.format import cell_bytes
from ucm.store.books.index import DISK, HOST
from ucm.store.local.lease import TierLease
from ucm.store.request import Tile

_log = logging.getLogger(__name__)

GREETING_TIMEOUT_S = 3

_MAX_GREETING_BYTES = 1024
_LEASE_PER_LOAD_TIMEOUT = 3
_ANSWER_FIELDS = {field.message_type.name: field.name for field in fast.Answer.DESCRIPTOR.fields if field.message_type}


class Session:
    def __init__(self, connected: socket.socket, service: Service, access: Access, instance: bytes) -> None:
        self.wire = Wire(connected, self._keep_waiting)
        self._service = service
        self._access = access
        self._instance = instance
        self._runtime = service.runtime
        assert isinstance(self._runtime.tiers.arena, SharedMapping)
        self._arena = self._runtime.tiers.arena
        self._tenant = Tenant("")
        self._shares_arena = self._follows_resizes = False
        self._patience_s: float = GREETING_TIMEOUT_S
        self._inflow: Inflow | None = None
        self._is_inflow_shared = False
        self._lease: tuple[TierLease, Batch, range] | None = None
        self._lease_ends_at = math.inf
        self.is_in_call = False

    @property
    def is_busy(self) -> bool:
        return bool(self.is_in_call or self._inflow or self._lease)

    def run(self, shares: Shares) -> None:
        try:
            with self._service.serving("greet"):
                greeting = self.wire.receive(fast.Call, _MAX_GREETING_BYTES).greet
                self._tenant = self._access.identify_connection(self.wire.socket, greeting.token)
            with shares.one_of(self._tenant):
                self._greet(greeting)
                while True:
                    self._patience_s, self.is_in_call = math.inf, False
                    call = self.wire.receive(fast.Call)
                    self._patience_s, self.is_in_call = self._runtime.settings.load_timeout_s, True
                    self._serve(call)
        except RefusalError as refusal:
            with contextlib.suppress(OSError):
                self._refuse(refusal)
        except OSError as error:
            _log.debug("a connection ended: %s", error)
        finally:
            self.is_in_call = False
            self._service.pins.sweep(self)
            # A daemon that shuts down cuts clients off that may still be copying, so their memory stays theirs.
            if not self._service.is_draining:
                self._release(fast.Release())

    def _keep_waiting(self, silent_s: float) -> bool:
        if time.monotonic() > self._lease_ends_at:
            self._release(fast.Release())
        return silent_s < self._patience_s

    def _serve(self, call: fast.Call) -> None:
        name = call.WhichOneof("call") or "greet"
        request = getattr(call, name)
        try:
            with self._service.serving(name):
                require(name != "greet", "the call is unknown", StatusCode.UNIMPLEMENTED)
                if name in ("ping", "load", "release", "reserve", "publish", "pin"):
                    reply = getattr(self, f"_{name}")(request)
                else:
                    reply = getattr(self._service, name)(self._tenant, request)
        except RefusalError as refusal:
            self._refuse(refusal)
        else:
            if reply is not None:
                self._answer(reply)

    def _answer(self, reply: Any) -> None:
        self.wire.send(fast.Answer(**{_ANSWER_FIELDS[reply.DESCRIPTOR.name]: reply}))

    def _refuse(self, refusal: RefusalError) -> None:
        self.wire.send(fast.Answer(code=refusal.code.value[0], error=str(refusal)))

    def _greet(self, greeting: fast.Greeting) -> None:
        connected, disk = self.wire.socket, self._runtime.tiers.disk
        require(greeting.instance == self._instance, "this is another daemon", StatusCode.FAILED_PRECONDITION)
        self._follows_resizes = greeting.follows_resizes
        self._shares_arena = is_same_user(connected)
        welcome = fast.Welcome(max_block_bytes=self._arena.size_bytes, has_disk=disk is not None)
        if self._shares_arena and greeting.wants_arena and self._can_map():
            welcome.arena_bytes, welcome.arena_resizes = self._arena.version
            welcome.folders.update(
                {str(each.folder.path): each.folder.store_id for each in disk.tier.drives} if disk else {}
            )
        self._answer(welcome)
        if welcome.arena_bytes:
            socket.send_fds(connected, [b"\0"], [self._arena.descriptor])

    def _ping(self, _: pb.Empty) -> pb.Empty:
        return pb.Empty()

    def _pin(self, request: pb.PinRequest) -> pb.PinReply:
        return self._service.pin(self._tenant, request, self)

    def _begin(self, blocks: pb.Blocks, is_shared: bool) -> Batch:
        require(not (self._inflow or self._lease), "release the last transfer first", StatusCode.FAILED_PRECONDITION)
        require(self._shares_arena or not is_shared, "the arena is not shared with you", StatusCode.PERMISSION_DENIED)
        return self._service.admit(self._tenant, blocks)

    def _describe_arena(self, arena: fast.Arena) -> None:
        """After the offsets are chosen, so that it covers them. A refused client closes its connection."""
        arena.size_bytes, arena.resizes = self._arena.version
        require(self._can_map(), "the arena was resized; connect again", StatusCode.FAILED_PRECONDITION)

    def _can_map(self) -> bool:
        return self._follows_resizes or not self._arena.version[1]

    def _load(self, request: fast.Load) -> fast.Lease | None:
        batch, layers = self._begin(request.get.blocks, request.shared), layers_of(request.get)
        if request.shared:
            lease = TierLease(self._runtime.tiers, batch.family, batch.keys, HOST | DISK)
            if lease.count == len(batch.keys) or not self._runtime.lower:
                return self._lend(lease, batch, layers)
            lease.end(0)  # the rest may be in a remote tier, which only the daemon reaches
        self._stream(batch, layers)
        return None

    def _lend(self, lease: TierLease, batch: Batch, layers: range) -> fast.Lease:
        reply = fast.Lease(blocks=lease.count, valid_s=_LEASE_PER_LOAD_TIMEOUT * self._runtime.settings.load_timeout_s)
        self._lease, self._lease_ends_at = (lease, batch, layers), time.monotonic() + reply.valid_s
        self._describe_arena(reply.arena)
        for positions, addresses in lease.in_memory:
            reply.positions, reply.offsets = positions.tobytes(), (addresses - self._arena.address).tobytes()
        for run in lease.runs:
            arrays = {"slots": run.slots.tobytes(), "tags": run.tags.tobytes(), "positions": run.positions.tobytes()}
            place = {"cells_offset": run.segment.cells_offset, "segment_blocks": run.segment.count}
            reply.runs.add(path=str(run.region.path), direct=run.region.direct, **place, **arrays)
        return reply

    def _stream(self, batch: Batch, layers: range) -> None:
        family, tags = batch.family, wire_tags(batch.family, batch.sent_keys)

        def send(tile: Tile) -> None:
            for some, cut in frames(len(tile.layers), len(tile.positions), cell_bytes(family)):
                numbers, positions = tile.layers[some.start : some.stop], tile.positions[cut]
                self.wire.send(
                    fast.Frame(first_layer=numbers.start, layer_count=len(some), positions=positions.tobytes())
                )
                self.wire.send_cells(
                    family, tile.packed.layers(some).blocks(cut), tags.layers(numbers).blocks(positions)
                )

        with contextlib.closing(Outflow(self._runtime, batch, layers, send)) as outflow:
            self._answer(fast.Lease(streamed=True, blocks=len(batch.keys)))
            ready_layers = layers.start
            for mark in outflow.progress():
                if mark.ready_layers > ready_layers:
                    ready_layers = mark.ready_layers
                    self.wire.send(fast.Frame(ready_layers=ready_layers, intact_blocks=mark.intact_blocks))

    def _reserve(self, request: fast.Reserve) -> fast.Room:
        if not self._inflow:
            self._inflow = Inflow(self._runtime, self._begin(request.put.blocks, request.shared), request.put.parent)
            self._is_inflow_shared = request.shared
        room = fast.Room(full=not self._inflow.reserve(request.ahead_blocks))
        if blocks := self._inflow.room:
            if self._is_inflow_shared:
                self._describe_arena(room.arena)
            room.positions = blocks.positions.tobytes()
            room.offsets = (blocks.addresses - self._arena.address).tobytes() if self._is_inflow_shared else b""
        return room

    def _publish(self, _: pb.Empty) -> pb.Empty:
        if not self._inflow or not self._inflow.room:
            raise RefusalError(StatusCode.FAILED_PRECONDITION, "no room is reserved")
        (positions, addresses), (family, _keys, sent_keys) = self._inflow.room, self._inflow.batch
        pieces = [] if self._is_inflow_shared else frames(family.layers, len(positions), cell_bytes(family))
        pages, tags = family.pages_at(addresses), wire_tags(family, sent_keys[positions])
        sound = [
            self.wire.receive_pages(family, pages.layers(some).blocks(cut), tags.layers(some).blocks(cut))
            for some, cut in pieces
        ]
        require(all(sound), "a cell was damaged on its way", StatusCode.DATA_LOSS)
        self._inflow.publish()
        return pb.Empty()

    def _release(self, request: fast.Release) -> pb.Empty:
        damaged, inflow, held = int64s(request.damaged), self._inflow, self._lease
        self._inflow, self._lease, self._lease_ends_at = None, None, math.inf
        if inflow:
            inflow.close()
        if held:
            lease, batch, layers = held
            try:
                self._confirm_damage(lease, layers, damaged)
            finally:
                lease.end(request.intact_blocks)
            self._runtime.tiers.counters.add("failed_loads", request.intact_blocks < len(batch.keys))
            if lease.runs and request.intact_blocks and len(layers) == batch.family.layers:
                start_prefetch(self._runtime, batch._replace(keys=batch.keys[: request.intact_blocks]))
        return pb.Empty()

    def _confirm_damage(self, lease: TierLease, layers: range, positions: Any) -> None:
        """The client may only have met a file that was being renamed."""
        route = self._runtime.route_to("cpu")
        for run in lease.runs if len(positions) else []:
            for some in run.reads(layers) if np.isin(run.positions, positions).any() else []:
                lease.report_damage(run, run.positions[~route.read(run, some).verify()])
