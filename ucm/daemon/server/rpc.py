"""The Store service over gRPC."""

import contextlib
import functools
import time
from collections.abc import Generator, Iterator
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from ucm import _native
from ucm.base.arrays import Bytes, Grid
from ucm.daemon.protocol.address import Address
from ucm.daemon.protocol.messages import RefusalError, frames, layers_of, require
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.server.access import Access, Shares, Tenant
from ucm.daemon.server.flows import Inflow, Outflow, Tile
from ucm.daemon.server.service import Service
from ucm.transfer.table import CopyTable, one_run

STORE = pb.DESCRIPTOR.services_by_name["Store"]
MAX_RPCS = 256

_REPLY_BYTES = 1 << 20  # clients refuse 4 MiB by default


class StoreRpc:
    def __init__(self, service: Service, access: Access, address: Address, hello: pb.HelloReply) -> None:
        self._service = service
        self._access = access
        self._address = address
        self._hello = hello
        self._calls = Shares("calls", MAX_RPCS)
        self._stalled_at: dict[Any, float] = {}  # for each stream that holds blocks: when to give up on its client

    def handler(self) -> Any:
        """Every request is taken as a raw stream. So a caller is known before its message is awaited or parsed."""
        handlers = {}
        for method in STORE.methods:
            arguments = method.name.lower(), GetMessageClass(method.input_type)
            if method.server_streaming:
                wrap, serve = grpc.stream_stream_rpc_method_handler, functools.partial(self._streaming, *arguments)
            else:
                wrap, serve = grpc.stream_unary_rpc_method_handler, functools.partial(self._unary, *arguments)
            handlers[method.name] = wrap(serve, None, lambda reply: reply.SerializeToString())
        return grpc.method_handlers_generic_handler(STORE.full_name, handlers)

    def cancel_stalled(self) -> None:
        for context, deadline in list(self._stalled_at.items()):
            if time.monotonic() > deadline:
                context.cancel()

    def _unary(self, name: str, kind: Any, raw: Iterator[bytes], context: Any) -> Any:
        with self._serving(name, context) as tenant:
            requests = self._watched(map(kind.FromString, raw), context)
            if name == "put":
                return self._put(tenant, map(_verified, requests))
            request = _first(requests)
            if name == "hello":
                return self._hello
            if name == "prefetch" and not tenant.is_admin:
                return self._service.recall(tenant, request)
            reply = getattr(self._service, name)(tenant, request)
            if name == "lookup":
                self._service.count_misses(tenant, request, reply.blocks)
            return reply

    def _streaming(self, name: str, kind: Any, raw: Iterator[bytes], context: Any) -> Iterator[Any]:
        with self._serving(name, context) as tenant:
            request = _first(self._watched(map(kind.FromString, raw), context))
            if name == "watch":
                yield from self._service.events.watch(
                    tenant, lambda: context.is_active() and not self._service.is_draining
                )
                return
            with contextlib.closing(self._get(tenant, request)) as replies:
                for reply in replies:
                    with self._waiting_for(context):
                        yield reply

    @contextlib.contextmanager
    def _serving(self, name: str, context: Any) -> Iterator[Tenant]:
        try:
            with self._service.serving(name):
                tenant = self._access.identify_call(context, self._address)
                with self._calls.one_of(tenant):
                    yield tenant
        except DecodeError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request cannot be parsed")
        except RefusalError as refusal:
            context.abort(refusal.code, str(refusal))

    @contextlib.contextmanager
    def _waiting_for(self, context: Any) -> Iterator[None]:
        self._stalled_at[context] = time.monotonic() + self._service.runtime.settings.load_timeout_s
        try:
            yield
        finally:
            del self._stalled_at[context]

    def _watched(self, requests: Iterator[Any], context: Any) -> Iterator[Any]:
        while True:
            with self._waiting_for(context):
                request = next(requests, None)
            if request is None:
                return
            yield request

    def _put(self, tenant: Tenant, requests: Iterator[pb.PutRequest]) -> pb.Count:
        first = _first(requests)
        batch, arena = self._service.admit(tenant, first.blocks), self._service.runtime.tiers.arena
        assert arena is not None
        data, size = _Data(first.data, requests, len(batch.keys) * batch.family.block_bytes), batch.family.block_bytes
        with contextlib.closing(Inflow(self._service.runtime, self._service.rooms, batch, first.parent)) as inflow:
            while inflow.reserve() and inflow.room:
                for position, offset in zip(
                    inflow.room.positions.tolist(), inflow.room.addresses - arena.address, strict=True
                ):
                    data.read(position * size, arena.array[offset : offset + size])
                inflow.publish()
            data.skip_rest()
            return pb.Count(blocks=self._service.count_stored(batch))

    def _get(self, tenant: Tenant, request: pb.GetRequest) -> Generator[pb.GetReply, None, None]:
        batch, waiting = self._service.admit(tenant, request.blocks), list[pb.GetReply]()
        page_bytes = batch.family.page_bytes

        def pack(tile: Tile) -> None:
            for some, cut in frames(len(tile.layers), len(tile.positions), page_bytes, _REPLY_BYTES):
                positions, sources = (
                    tile.positions[cut],
                    tile.packed.layers(some).blocks(cut),
                )
                data = np.empty((len(some), len(positions), page_bytes), np.uint8)
                pages = Grid(
                    data.ctypes.data + np.arange(len(some)) * data.strides[0], np.arange(len(positions)) * page_bytes
                )
                _native.copy(CopyTable(pages, sources, one_run(page_bytes), to_pages=True))
                layers = {"first_layer": tile.layers[some.start], "layer_count": len(some)}
                waiting.append(
                    pb.GetReply(
                        positions=positions.tolist(), data=data.tobytes(), crc32c=_native.crc32c(data), **layers
                    )
                )

        with contextlib.closing(Outflow(self._service.runtime, batch, layers_of(request), pack)) as outflow:
            for mark in outflow.progress():
                yield from waiting
                waiting.clear()
                yield mark


def _first(requests: Iterator[Any]) -> Any:
    require((request := next(requests, None)) is not None, "the call has no request")
    return request


def _verified(request: pb.PutRequest) -> pb.PutRequest:
    is_sound = not request.HasField("crc32c") or request.crc32c == _native.crc32c(request.data)
    require(is_sound, "the data does not match its crc32c", grpc.StatusCode.DATA_LOSS)
    return request


class _Data:
    """A Put's bytes, read forwards."""

    def __init__(self, first: bytes, requests: Iterator[pb.PutRequest], total_bytes: int) -> None:
        self._requests = requests
        self._total_bytes = total_bytes
        self._start = self._end = 0  # of the message at hand
        self._take(first)

    def read(self, offset: int, target: Bytes) -> None:
        while len(target):
            while offset >= self._end:
                request = next(self._requests, None)
                require(request is not None, f"the data ends after {self._end} of {self._total_bytes} bytes")
                self._take(request.data if request else b"")
            piece = self._at_hand[offset - self._start :][: len(target)]
            target[: len(piece)] = piece
            offset, target = offset + len(piece), target[len(piece) :]

    def skip_rest(self) -> None:
        for request in self._requests:
            self._take(request.data)

    def _take(self, data: bytes) -> None:
        self._at_hand = np.frombuffer(data, np.uint8)
        self._start, self._end = self._end, self._end + len(data)
        require(self._end <= self._total_bytes, f"the data is longer than the blocks' {self._total_bytes} bytes")
