"""One client's connection on a fast path, as the daemon serves it."""

import contextlib
import logging
import math
import socket
import time
from typing import Any

from grpc import StatusCode

from ucm.base.version import VERSION
from ucm.daemon.protocol.messages import Batch, RefusalError, frames, layers_of, require
from ucm.daemon.protocol.releases import release_of
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.protocol.wire import Wire, is_same_user, wire_tags
from ucm.daemon.server.access import Access, Shares, Tenant
from ucm.daemon.server.flows import Inflow, Outflow, Tile
from ucm.daemon.server.loan import Loan
from ucm.daemon.server.service import Service
from ucm.storage_backends.memory import SharedMapping
from ucm.storage_backends.nvme.format import cell_bytes
from ucm.store.books.index import HOST
from ucm.store.local.lease import TierLease

_log = logging.getLogger(__name__)

GREETING_TIMEOUT_S = 3

_MAX_GREETING_BYTES = 1024
_MAX_HOLDS = 4096  # of one connection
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
        self._shares_arena = False
        self._patience_s: float = GREETING_TIMEOUT_S
        self._inflow: Inflow | None = None
        self._is_inflow_shared = False
        self._loan: Loan | None = None
        self._holds: list[TierLease] = []
        self.is_in_call = False
        self._is_stalled = False

    @property
    def is_busy(self) -> bool:
        return bool(self.is_in_call or self._inflow or self._loan or self._holds)

    @property
    def stalled_slots(self) -> int:
        """Of the arena, which the client has and is silent about. Saves do not wait for them."""
        inflow, loan = self._inflow, self._loan
        if not self._is_stalled:
            return 0
        if inflow and (room := inflow.room):
            return len(room.positions)
        return (loan.slots if loan else 0) + sum(hold.stop for hold in self._holds)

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
                    self._is_stalled = False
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
        if self._loan:
            self._loan.expire_if_due()
        self._is_stalled = silent_s > self._runtime.settings.network_timeout_s
        return silent_s < self._patience_s

    def _serve(self, call: fast.Call) -> None:
        name = call.WhichOneof("call") or "greet"
        request = getattr(call, name)
        try:
            with self._service.serving(name):
                require(name != "greet", "the call is unknown", StatusCode.UNIMPLEMENTED)
                if name in ("ping", "load", "hold", "release", "reserve", "publish", "pin", "flush"):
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
        if (release := release_of(greeting.version)) != VERSION:
            self._service.metrics.note_mismatch(connected, release)
        self._shares_arena = is_same_user(connected)
        welcome = fast.Welcome(max_block_bytes=self._arena.size_bytes, has_disk=disk is not None)
        welcome.has_remotes = self._runtime.has_other_tiers
        welcome.is_encrypted = bool(self._runtime.settings.encryption_key_file)
        if self._shares_arena and greeting.wants_arena:
            welcome.arena_bytes, welcome.arena_resizes = self._arena.version
            # A client streams unless it finds these. 0.1.0 must not, and it shows the name as its reason.
            ending = "" if greeting.version else f" (the daemon is UCM {VERSION}, and this client is {release})"
            for drive in disk.tier.drives if disk else []:
                welcome.folders[f"{drive.folder.path}{ending}"] = drive.folder.store_id
        self._answer(welcome)
        if welcome.arena_bytes:
            socket.send_fds(connected, [b"\0"], [self._arena.descriptor])

    def _ping(self, _: pb.Empty) -> pb.Empty:
        return pb.Empty()

    def _pin(self, request: pb.PinRequest) -> pb.PinReply:
        return self._service.pin(self._tenant, request, self)

    def _flush(self, request: fast.Flush) -> pb.Empty:
        if request.closing:
            self._runtime.flush_own_tiers()
            return pb.Empty()
        since = time.monotonic() - request.unflushed_s if request.HasField("unflushed_s") else None
        return self._service.flush(self._tenant, pb.Empty(), since)

    def _begin(self, blocks: pb.Blocks, is_shared: bool) -> Batch:
        require(not (self._inflow or self._loan), "release the last transfer first", StatusCode.FAILED_PRECONDITION)
        require(self._shares_arena or not is_shared, "the arena is not shared with you", StatusCode.PERMISSION_DENIED)
        return self._service.admit(self._tenant, blocks)

    def _describe_arena(self, arena: fast.Arena) -> None:
        """After the offsets are chosen, so that it covers them."""
        arena.size_bytes, arena.resizes = self._arena.version

    def _load(self, request: fast.Load) -> None:
        batch, layers = self._begin(request.get.blocks, request.shared), layers_of(request.get)
        if request.shared:
            loan = Loan(self._runtime, self._service.rooms, batch, layers)
            if reply := loan.lend(self._arena.address, request.fills_rooms):
                self._loan = loan
                self._describe_arena(reply.arena)
                self._answer(reply)
                if reply.streamed:
                    loan.decrypt_into_rooms(self.wire.send)
                return
            loan.end(fast.Release(), is_counted=False)
        self._stream(batch, layers)

    def _hold(self, blocks: pb.Blocks) -> fast.Lease:
        batch = self._begin(blocks, is_shared=True)
        require(len(self._holds) < _MAX_HOLDS, f"a connection has {_MAX_HOLDS} holds", StatusCode.RESOURCE_EXHAUSTED)
        self._holds.append(hold := TierLease(self._runtime.tiers, batch.family, batch.keys, HOST))
        reply = fast.Lease(blocks=hold.stop)
        for _, addresses in hold.in_memory:
            reply.offsets = (addresses - self._arena.address).tobytes()
        self._describe_arena(reply.arena)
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
            batch = self._begin(request.put.blocks, request.shared)
            self._inflow = Inflow(self._runtime, self._service.rooms, batch, request.put.parent)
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
        (positions, addresses), (family, _keys, sent_keys, _owner) = self._inflow.room, self._inflow.batch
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
        inflow, loan, holds = self._inflow, self._loan, self._holds
        self._inflow, self._loan, self._holds = None, None, []
        for hold in holds:
            hold.end(request.intact_blocks)
        if inflow:
            inflow.close()
        if loan:
            loan.end(request)
        return pb.Empty()
