"""The calls that move no KV. gRPC and the fast path share them."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import leading
from ucm.base.errors import DiskError, InvalidArgumentError, StoreClosedError
from ucm.base.settings import LISTS, MAX_TIMEOUT_S, MAX_TTL_S
from ucm.daemon.protocol.messages import Batch, RefusalError, batch_of, int64s, require, stats_message
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.server.access import Tenant
from ucm.daemon.server.changes import Changes
from ucm.daemon.server.erasures import Erasures
from ucm.daemon.server.events import Events
from ucm.daemon.server.flows import start_prefetch
from ucm.daemon.server.pins import Pins
from ucm.daemon.server.prometheus import Metrics
from ucm.daemon.server.rooms import Rooms
from ucm.storage_backends.nvme.notes import NoteBatch
from ucm.store.books.index import DISK, HOST
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_CODES = {
    InvalidArgumentError: StatusCode.INVALID_ARGUMENT,
    StoreClosedError: StatusCode.UNAVAILABLE,
    DiskError: StatusCode.DATA_LOSS,
}


class Service:
    def __init__(self, store: Store) -> None:
        self.runtime = store.runtime
        self.metrics = Metrics(store)
        self.pins = Pins(self.runtime.tiers)
        self.rooms = Rooms(self.runtime.tiers.memory[HOST])
        self._erasures = Erasures()
        self._changes = Changes(self.runtime.tiers)
        self.events = Events(self.runtime.tiers)
        self.is_draining = False
        self._store = store

    @contextlib.contextmanager
    def serving(self, call: str) -> Iterator[None]:
        """Measures a call, and turns the store's errors into refusals."""
        started_at = time.perf_counter()
        try:
            try:
                yield
            except (InvalidArgumentError, StoreClosedError, DiskError) as error:
                raise RefusalError(_CODES[type(error)], str(error)) from error
        except RefusalError as refusal:
            self.metrics.refusals.labels(refusal.code.name).inc()
            raise
        finally:
            self.metrics.seconds(call).observe(time.perf_counter() - started_at)

    def admit(self, tenant: Tenant, blocks: pb.Blocks) -> Batch:
        """For a new transfer."""
        require(not self.is_draining, "the daemon is shutting down", StatusCode.UNAVAILABLE)
        return batch_of(blocks, tenant.name)

    def count_stored(self, batch: Batch) -> int:
        return leading(self.runtime.locate(batch.family, batch.keys, HOST | DISK) != 0)

    def contains(self, tenant: Tenant, request: pb.Blocks, is_lookup: bool = False) -> pb.LookupReply:
        family, keys, _ = batch_of(request, tenant.name)
        tiers = self.runtime.locate(family, keys, HOST | DISK, is_lookup)
        stored = tiers != 0
        return pb.LookupReply(blocks=leading(stored), stored=stored.tobytes(), tiers=tiers.tobytes())

    def lookup(self, tenant: Tenant, request: pb.Blocks) -> pb.LookupReply:
        reply, counters = self.contains(tenant, request, is_lookup=True), self.runtime.tiers.counters
        counters.add("lookup_blocks", len(reply.stored))
        counters.add("lookup_hit_blocks", reply.blocks)
        return reply

    def prefetch(self, tenant: Tenant, request: pb.Blocks) -> pb.Count:
        batch = self.admit(tenant, request)
        return pb.Count(
            blocks=start_prefetch(self.runtime, batch._replace(keys=batch.keys[: self.count_stored(batch)])).wait()
        )

    def pin(self, tenant: Tenant, request: pb.PinRequest, connection: object = None) -> pb.PinReply:
        is_limited = 0 < request.ttl_s <= MAX_TIMEOUT_S
        require(is_limited or (connection and not request.ttl_s), f"ttl_s must be above 0 and at most {MAX_TIMEOUT_S}")
        keys = batch_of(request.blocks, tenant.name).keys
        name, count = self.pins.add(keys, tenant.name, connection, request.ttl_s or math.inf)
        return pb.PinReply(blocks=count, pin=name)

    def unpin(self, tenant: Tenant, request: pb.UnpinRequest) -> pb.Empty:
        self.pins.release(request.pin, tenant.name)
        return pb.Empty()

    def hint(self, tenant: Tenant, request: pb.HintRequest) -> pb.Count:
        require(0 <= request.ttl_s <= MAX_TTL_S, f"ttl_s must be from 0 to {MAX_TTL_S}")
        family, keys, _ = batch_of(request.blocks, tenant.name)
        return pb.Count(blocks=self.runtime.hint(family, keys, request.ttl_s, request.ended))

    def configure(self, tenant: Tenant, request: pb.ConfigureRequest) -> pb.Empty:
        require(tenant.is_admin, "only an administrator may configure the store", StatusCode.PERMISSION_DENIED)
        changes = {name: text.split("\n") if name in LISTS else text for name, text in request.settings.items()}
        self._store.configure(**changes)
        _log.info("configured", extra={"fields": {"by": tenant.name} | changes})
        return pb.Empty()

    def delete(self, tenant: Tenant, request: pb.Blocks) -> pb.Count:
        family, keys, _ = batch_of(request, tenant.name)
        try:
            return pb.Count(blocks=self.runtime.delete(family, keys))
        finally:
            self._erasures.add(tenant.name, fast.Erasure(blocks=request))

    def clear(self, tenant: Tenant, request: pb.ClearRequest) -> pb.Count:
        whose: str | None = tenant.name
        if request.HasField("tenant"):
            whose = request.tenant
        elif request.every_tenant and tenant.is_admin:
            whose = None
        require(tenant.is_admin or whose == tenant.name, "that is another tenant", StatusCode.PERMISSION_DENIED)
        model = request.model if request.HasField("model") else None
        try:
            blocks = self.runtime.clear(model, whose)
        finally:
            self._erasures.add(whose, fast.Erasure(model=model))
        _log.info("cleared", extra={"fields": {"by": tenant.name, "tenant": whose, "model": model, "blocks": blocks}})
        return pb.Count(blocks=blocks)

    def erasures(self, tenant: Tenant, request: fast.Erasures) -> fast.Erasures:
        return self._erasures.since(request.seen, tenant.name)

    def changes(self, tenant: Tenant, request: fast.Changes) -> fast.Changes:
        return self._changes.since(request.seen, tenant.name)

    def annotate(self, tenant: Tenant, request: fast.Notes) -> pb.Count:
        family, keys, _ = batch_of(request.blocks, tenant.name)
        lengths, texts = int64s(request.lengths), np.frombuffer(request.texts, np.uint8)
        are_in_range = np.all((lengths >= 0) & (lengths <= len(texts)))
        require(len(lengths) == len(keys) and are_in_range and lengths.sum() == len(texts), "each key needs one note")
        return pb.Count(blocks=self.runtime.tiers.notes.add(NoteBatch(family.namespace, keys, lengths, texts)))

    def notes(self, tenant: Tenant, request: pb.Blocks) -> fast.Notes:
        found = self.runtime.tiers.notes.of(batch_of(request, tenant.name).family.namespace)
        return fast.Notes(lengths=found.lengths.tobytes(), texts=found.texts.tobytes())

    def flush(self, tenant: Tenant, request: pb.Empty, since: float | None = None) -> pb.Empty:
        self.runtime.check_usable()
        self.runtime.flush(closing=False, tenant=None if tenant.is_admin else tenant.name, since=since)
        return pb.Empty()

    def check(self, tenant: Tenant, request: pb.Empty) -> pb.Count:
        require(tenant.is_admin, "only an administrator may check the store", StatusCode.PERMISSION_DENIED)
        return pb.Count(blocks=self._store.check())

    def stats(self, tenant: Tenant, request: pb.Empty) -> pb.StatsReply:
        if tenant.is_admin:
            return stats_message(self._store.stats())
        blocks, sizes = self.runtime.tiers.holdings(lambda family: family.tenant == tenant.name)
        quota = pb.StatsReply.Tier(blocks=blocks, used_bytes=sum(sizes.values()), capacity_bytes=tenant.quota_bytes)
        return pb.StatsReply(tiers={"quota": quota}, blocks=blocks, bytes_by_model=sizes)
