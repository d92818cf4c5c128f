"""The calls that move no KV. gRPC and the fast path share them."""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import leading
from ucm.base.errors import DiskError, InvalidArgumentError, StoreClosedError
from ucm.base.misses import Cause, Wording, behind_gaps, tokens_by_cause
from ucm.base.owners import UNKNOWN_OWNER, owner_of
from ucm.base.recipe import Recipe
from ucm.base.settings import LISTS, MAX_TIMEOUT_S, MAX_TTL_S
from ucm.daemon.protocol.messages import Batch, RefusalError, batch_of, int64s, require, stats_message
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.server.access import Tenant
from ucm.daemon.server.allowance import Party, PrefetchAllowance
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

_MAX_REPORTED_TOKENS = 1 << 40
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
        self._recalls = PrefetchAllowance(self.runtime.tiers)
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
        family, keys, *_ = batch_of(request, tenant.name)
        tiers = self.runtime.locate(family, keys, HOST | DISK, is_lookup)
        stored = tiers != 0
        return pb.LookupReply(blocks=leading(stored), stored=stored.tobytes(), tiers=tiers.tobytes())

    def lookup(self, tenant: Tenant, request: pb.Blocks) -> pb.LookupReply:
        reply, counters = self.contains(tenant, request, is_lookup=True), self.runtime.tiers.counters
        counters.add("lookup_blocks", len(reply.stored))
        counters.add("lookup_hit_blocks", reply.blocks)
        return reply

    def count_misses(self, tenant: Tenant, request: pb.Blocks, hit: int) -> None:
        """For a plain gRPC lookup. UCM's own clients know more of why they missed, and report that."""
        family, keys, *_ = batch_of(request, tenant.name)
        causes = behind_gaps(self.runtime.diagnose(family, keys[hit:]))
        self.runtime.count_misses(tokens_by_cause(causes, family.block_tokens))

    def diagnose(self, tenant: Tenant, request: fast.Diagnosis) -> fast.Diagnosis:
        family, keys, *_ = batch_of(request.blocks, tenant.name)
        marks, wording = int64s(request.marks).view(np.uint64), None
        if len(marks):
            require(len(marks) == len(keys), "each key needs one mark")
            # One tenant does not learn what another has asked.
            wording = Wording(marks ^ np.uint64(owner_of(tenant.name)), request.notes_marks)
        return fast.Diagnosis(causes=self.runtime.diagnose(family, keys, wording).tobytes())

    def report(self, tenant: Tenant, request: fast.Report) -> pb.Empty:
        recipes = [Recipe.from_json(text) for text in request.recipes]
        tokens = Counter({cause: request.missed_tokens.get(cause, 0) for cause in Cause})
        require(max(tokens.values()) <= _MAX_REPORTED_TOKENS, f"a report may count {_MAX_REPORTED_TOKENS} tokens")
        self.runtime.count_misses(tokens)
        for recipe in recipes:
            self.runtime.tiers.recipes.add(recipe, tenant.name)
        return pb.Empty()

    def recipes(self, tenant: Tenant, request: pb.Empty) -> fast.Report:
        return fast.Report(recipes=map(Recipe.to_json, self.runtime.tiers.recipes.of(tenant.name)))

    def recall(self, tenant: Tenant, request: pb.Blocks) -> pb.Count:
        batch = self.admit(tenant, request)
        tiers = self.runtime.locate(batch.family, batch.keys, HOST | DISK)
        count = leading(tiers != 0)
        below = np.flatnonzero(tiers[:count] != HOST)
        allowed = self._recalls.take(Party(tenant.name, batch.owner), len(below), batch.family.block_bytes)
        if allowed < len(below):
            count = int(below[allowed])
        return pb.Count(blocks=start_prefetch(self.runtime, batch._replace(keys=batch.keys[:count])).wait())

    def prefetch(self, tenant: Tenant, request: pb.Blocks) -> pb.Count:
        batch = self.admit(tenant, request)
        return pb.Count(
            blocks=start_prefetch(self.runtime, batch._replace(keys=batch.keys[: self.count_stored(batch)])).wait()
        )

    def pin(self, tenant: Tenant, request: pb.PinRequest, connection: object = None) -> pb.PinReply:
        is_limited = 0 < request.ttl_s <= MAX_TIMEOUT_S
        require(is_limited or (connection and not request.ttl_s), f"ttl_s must be above 0 and at most {MAX_TIMEOUT_S}")
        name, count = self.pins.add(
            batch_of(request.blocks, tenant.name), connection, request.ttl_s or math.inf, tenant.is_admin
        )
        return pb.PinReply(blocks=count, pin=name)

    def keep(self, tenant: Tenant, request: pb.PinRequest) -> pb.Count:
        require(0 < request.ttl_s <= MAX_TIMEOUT_S, f"ttl_s must be above 0 and at most {MAX_TIMEOUT_S}")
        return pb.Count(blocks=self.pins.keep(batch_of(request.blocks, tenant.name), request.ttl_s))

    def unpin(self, tenant: Tenant, request: pb.UnpinRequest) -> pb.Empty:
        self.pins.release(request.pin, tenant.name)
        return pb.Empty()

    def hint(self, tenant: Tenant, request: pb.HintRequest) -> pb.Count:
        require(0 <= request.ttl_s <= MAX_TTL_S, f"ttl_s must be from 0 to {MAX_TTL_S}")
        family, keys, *_ = batch_of(request.blocks, tenant.name)
        return pb.Count(blocks=self.runtime.hint(family, keys, request.ttl_s, request.ended))

    def configure(self, tenant: Tenant, request: pb.ConfigureRequest) -> pb.Empty:
        require(tenant.is_admin, "only an administrator may configure the store", StatusCode.PERMISSION_DENIED)
        changes = {name: text.split("\n") if name in LISTS else text for name, text in request.settings.items()}
        self._store.configure(**changes)
        _log.info("configured", extra={"fields": {"by": tenant.name} | changes})
        return pb.Empty()

    def delete(self, tenant: Tenant, request: pb.Blocks) -> pb.Count:
        family, keys, *_ = batch_of(request, tenant.name)
        try:
            return pb.Count(blocks=self.runtime.delete(family, keys))
        finally:
            self._erasures.add(tenant.name, fast.Erasure(blocks=request))

    def clear(self, tenant: Tenant, request: pb.ClearRequest) -> pb.Count:
        return self._clear(tenant, *_scope(tenant, request, request.every_tenant), owner=None)

    def erase(self, tenant: Tenant, request: pb.Owner) -> pb.Count:
        require(request.owner > UNKNOWN_OWNER, "the owner is no salt's")
        return self._clear(tenant, *_scope(tenant, request, every_tenant=True), request.owner)

    def usage(self, tenant: Tenant, request: pb.Owner) -> pb.UsageReply:
        return pb.UsageReply(**asdict(self.runtime.usage(*_scope(tenant, request, every_tenant=True), request.owner)))

    def erasures(self, tenant: Tenant, request: fast.Erasures) -> fast.Erasures:
        return self._erasures.since(request.seen, tenant.name)

    def changes(self, tenant: Tenant, request: fast.Changes) -> fast.Changes:
        return self._changes.since(request.seen, tenant.name)

    def annotate(self, tenant: Tenant, request: fast.Notes) -> pb.Count:
        family, keys, *_ = batch_of(request.blocks, tenant.name)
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

    def _clear(self, tenant: Tenant, model: str | None, whose: str | None, owner: int | None) -> pb.Count:
        try:
            blocks = self.runtime.clear(model, whose, owner)
        finally:
            self._erasures.add(whose, fast.Erasure(model=model, owner=owner))
            self.pins.sweep_cleared()
        fields = {"by": tenant.name, "tenant": whose, "model": model, "blocks": blocks}
        _log.info("cleared" if owner is None else "erased a salt", extra={"fields": fields})
        return pb.Count(blocks=blocks)


def _scope(tenant: Tenant, request: pb.ClearRequest | pb.Owner, every_tenant: bool) -> tuple[str | None, str | None]:
    """The model and the tenant that a request is about. None stands for all."""
    whose: str | None = tenant.name
    if request.HasField("tenant"):
        whose = request.tenant
    elif every_tenant and tenant.is_admin:
        whose = None
    require(tenant.is_admin or whose == tenant.name, "that is another tenant", StatusCode.PERMISSION_DENIED)
    return request.model if request.HasField("model") else None, whose
