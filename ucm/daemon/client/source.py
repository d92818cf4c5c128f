"""A daemon, as one of a store's sources."""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import Bytes, Keys
from ucm.base.errors import DaemonError, DiskError, InvalidArgumentError
from ucm.base.family import Family
from ucm.base.metrics import Counters, Stats, Usage
from ucm.base.misses import Cause, Wording
from ucm.base.recipe import Recipe
from ucm.base.settings import LISTS, Settings
from ucm.base.sizes import format_size
from ucm.daemon.client.catalog import Catalog
from ucm.daemon.client.contact import FAULTS, Contact
from ucm.daemon.client.erasures import ErasureFollower
from ucm.daemon.client.holder import DaemonHolder, named
from ucm.daemon.client.leases import DecryptedLease, Prefetch, SharedLease, StreamedLease
from ucm.daemon.client.link import Link
from ucm.daemon.client.reports import Reports
from ucm.daemon.client.reservation import DaemonReservation, Saves
from ucm.daemon.protocol.messages import MAX_KEYS, RefusalError, blocks_message, stats_of
from ucm.daemon.protocol.releases import is_older
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.store.source import Arena, Holder, Lease, Reservation, Source, Wanted
from ucm.transfer.gate import Gate
from ucm.transfer.job import Executor
from ucm.transfer.plan import Part

_log = logging.getLogger(__name__)

# The daemon itself may need a whole timeout to give up on a remote tier.
_LOOKUP_TIMEOUTS = 1.2
_FLUSH_TRANSIT_S = 0.1  # the daemon counts back from when the call arrives
_FIRST_WITH_REPORTS = "0.2.0"  # an upgrade has clients talk to older daemons
# Both sides count these. The daemon sees all clients, but nothing of what happened while it was away.
_COUNTED_TWICE = ("lookup_blocks", "lookup_hit_blocks", "failed_loads", "load_timeouts", "dropped_saves")


class DaemonSource:
    learns_from_lookups = True

    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._quick_s = _LOOKUP_TIMEOUTS * settings.network_timeout_s
        self._saves = Saves()
        self._has_saved = False
        self._counters = Counters()
        self._executors: set[Executor] = set()
        self._erasures = ErasureFollower()
        self._reports = Reports()
        link.on_return = self._prepare_executors
        link.on_beat = self._exchange_news

    def follow_erasures(self, pool: Source) -> None:
        self._erasures.pool = pool
        self._catch_up()

    def on_erasure(self, tell: Callable[[int], None]) -> None:
        if not self._erasures.on_owner:
            self._erasures.on_owner = lambda _: None  # what was erased before may have been stored anew since
            self._catch_up()
        self._erasures.on_owner = tell

    def catalog(self) -> Catalog:
        return Catalog(self._link, self._try)

    def locate(self, family: Family, keys: Keys, reachable: int, is_lookup: bool) -> Bytes:
        tiers, call = np.zeros(len(keys), np.uint8), "lookup" if is_lookup else "contains"
        if answer := self._try(self._quick_s, **{call: blocks_message(family, keys[:MAX_KEYS])}):
            tiers[:MAX_KEYS] = np.frombuffer(answer.lookup.tiers, np.uint8)
        return tiers

    def diagnose(self, family: Family, keys: Keys, wording: Wording | None) -> Bytes:
        request = fast.Diagnosis(blocks=blocks_message(family, keys[:MAX_KEYS]))
        if wording:
            request.marks, request.notes_marks = wording.marks[:MAX_KEYS].tobytes(), wording.is_noted
        causes, contact = np.full(len(keys), Cause.NEVER_SEEN, np.uint8), self._link.contact
        if contact and is_older(contact.release, _FIRST_WITH_REPORTS):
            return causes
        if not contact or not (answer := self._try(self._quick_s, diagnose=request)):
            return np.full(len(keys), Cause.STORE_AWAY, np.uint8)
        causes[:MAX_KEYS] = np.frombuffer(answer.diagnosis.causes, np.uint8)
        return causes

    def count_misses(self, tokens: Counter[Cause]) -> None:
        self._reports.add_misses(tokens)

    def announce(self, recipe: Recipe) -> None:
        self._reports.add_recipe(recipe)

    def recipes(self) -> list[Recipe]:
        self._catch_up()
        return [Recipe.from_json(text) for text in self._insist("explain", recipes=pb.Empty()).report.recipes]

    def usage(self, model: str | None, tenant: str | None, owner: int) -> Usage:
        found = self._insist("count a salt's blocks", usage=pb.Owner(owner=owner, model=model, tenant=tenant)).usage
        return Usage(found.blocks, dict(found.bytes_by_model), dict(found.bytes_by_tier), found.ownerless_bytes)

    def pin_for(self, part: Part, seconds: float) -> int:
        request = pb.PinRequest(blocks=blocks_message(part.family, part.keys[:MAX_KEYS], part.owner), ttl_s=seconds)
        return (self._try(self._quick_s, keep=request) or fast.Answer()).count.blocks

    def recall(self, part: Part) -> int:
        blocks = blocks_message(part.family, part.keys[:MAX_KEYS], part.owner)
        return (self._try(math.inf, recall=blocks) or fast.Answer()).count.blocks

    def lease(self, wanted: Wanted) -> Lease:
        part, layers, contact = wanted.part, wanted.layers, self._link.contact
        keys = part.keys[wanted.start : wanted.start + MAX_KEYS]
        blocks = blocks_message(part.family, keys, part.owner)
        if not contact:
            return Lease(wanted.start)
        if not part.pages:
            return Prefetch(
                wanted, len(keys), lambda: (self._try(math.inf, prefetch=blocks) or fast.Answer()).count.blocks
            )
        arena, get = contact.arena, pb.GetRequest(blocks=blocks, first_layer=layers.start, layer_count=len(layers))
        try:
            with contextlib.ExitStack() as undo:
                undo.callback((connection := contact.take(self._quick_s)).close)
                asked_at = time.monotonic()
                lent = connection.ask(load=fast.Load(get=get, shared=bool(arena), fills_rooms=wanted.may_stay)).lease
                if arena and lent.HasField("arena") and lent.arena.resizes != arena.version[1]:
                    arena = contact.current_arena(arena, lent.arena)
                    self._prepare_executors()
                undo.pop_all()
        except FAULTS as error:
            self._count_fault(error)
            return Lease(wanted.start)
        connection.patience_s = contact.settings.load_timeout_s
        if arena and lent.streamed and lent.room_positions:
            return DecryptedLease(connection, arena, wanted, lent, asked_at)
        if lent.streamed or not arena:
            return StreamedLease(connection, wanted, len(keys))
        return SharedLease(connection, arena, wanted, lent, asked_at)

    def has_remotes(self) -> bool:
        return bool((contact := self._link.contact) and contact.has_remotes)

    def arena(self) -> Arena | None:
        contact = self._link.contact
        return named(contact.instance, arena) if contact and (arena := contact.arena) else None

    def start_holding(self) -> Holder | None:
        try:
            if (contact := self._link.contact) and (arena := contact.arena):
                return DaemonHolder(contact.take(self._quick_s), arena, self._prepare_executors)
        except FAULTS as error:
            self._count_fault(error)
        return None

    def reserve(self, parts: list[Part], reachable: int, gate: Gate, executor: Executor) -> list[Reservation]:
        parts, self._has_saved = [part for part in parts if len(part.keys)], True
        return [DaemonReservation(self._link, self._saves, part, executor, self._count_fault) for part in parts]

    def pin(self, family: Family, keys: Keys) -> Callable[[], None]:
        contact, name = self._link.contact, b""
        try:
            if contact:
                name = contact.ask_on_own(pin=pb.PinRequest(blocks=blocks_message(family, keys[:MAX_KEYS]))).pin.pin
        except RefusalError as error:
            raise DaemonError(f"the daemon refuses the pin: {error}") from error
        except OSError as error:
            self._count_fault(error)

        def release() -> None:
            with contextlib.suppress(*FAULTS):  # the pin has then ended with the contact
                if contact and name:
                    contact.ask_on_own(unpin=pb.UnpinRequest(pin=name))

        return release

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> int:
        request = pb.HintRequest(blocks=blocks_message(family, keys[:MAX_KEYS]), ttl_s=ttl_s, ended=ended)
        return (self._try(self._quick_s, hint=request) or fast.Answer()).count.blocks

    def configure(self, changes: dict[str, Any]) -> None:
        texts = {name: "\n".join(value) if name in LISTS else str(value) for name, value in changes.items()}
        self._insist("configure", configure=pb.ConfigureRequest(settings=texts))

    def attach(self, families: Sequence[Family], executor: Executor) -> None:
        block_bytes = max((family.block_bytes for family in families), default=0)
        if (contact := self._link.contact) and block_bytes > contact.max_block_bytes:
            raise InvalidArgumentError(
                f"one block takes {format_size(block_bytes)}, but the daemon's host_size (or staging_size) "
                f"is only {format_size(contact.max_block_bytes)}"
            )
        if executor not in self._executors:
            self._executors.add(executor)
            self._prepare_executors()

    def delete(self, family: Family, keys: Keys) -> int:
        batches = (blocks_message(family, keys[start : start + MAX_KEYS]) for start in range(0, len(keys), MAX_KEYS))
        deleted = sum(self._insist("delete", delete=blocks).count.blocks for blocks in batches)
        self._catch_up()
        return deleted

    def clear(self, model: str | None, tenant: str | None, owner: int | None) -> int:
        if owner is None:
            answer = self._insist("clear", clear=pb.ClearRequest(model=model, tenant=tenant, every_tenant=True))
        else:
            answer = self._insist("erase a salt", erase=pb.Owner(owner=owner, model=model, tenant=tenant))
        self._catch_up()
        return answer.count.blocks

    def flush(self, closing: bool) -> None:
        if not closing:
            self._flush()
            return
        if not self._has_saved:  # one that only looked is not told of others' writes
            return
        # As for an embedded store, what is away is no error at the end of a `with` block.
        try:
            self._insist("flush", flush=fast.Flush(closing=True))
        except DaemonError as error:
            _log.debug("%s", error)

    def check(self, on_progress: Callable[[int], None]) -> int:
        return self._insist("check", check=pb.Empty()).count.blocks

    def stats(self, earlier: Stats) -> Stats:
        self._catch_up()
        contact, answer = self._link.contact, self._try(math.inf, stats=pb.Empty())
        path = {
            str(self._link.address): contact.describe() if contact and answer else f"skipped: {self._link.why_away}"
        }
        theirs, counters = stats_of(answer.stats) if answer else earlier, Counter(earlier.counters)
        counters.update(self._reports.unsent_counters())
        counters["daemon_errors"] = self._counters.snapshot()["daemon_errors"]
        for name, value in theirs.counters.items() if answer else []:
            counters[name] = max(counters[name], value) if name in _COUNTED_TWICE else counters[name] + value
        return replace(
            theirs,
            tiers=earlier.tiers | theirs.tiers,
            io_paths=path | theirs.io_paths | earlier.io_paths,
            counters=dict(counters),
            policies=earlier.policies | theirs.policies,
        )

    def close(self) -> bool:
        self._catch_up()
        self._link.close()
        return True

    def _exchange_news(self, contact: Contact) -> None:
        self._erasures.catch_up(contact)
        if not is_older(contact.release, _FIRST_WITH_REPORTS):
            self._reports.send(contact)

    def _catch_up(self) -> None:
        """Now, and not with the next heartbeat, which would take what is saved meanwhile out of the pool."""
        with contextlib.suppress(*FAULTS):
            if contact := self._link.contact:
                self._exchange_news(contact)

    def _flush(self) -> None:
        count, uploads, request = len(self._saves.unflushed), self._saves.take_uploads(), fast.Flush()
        if uploads:
            request.unflushed_s = time.monotonic() - min(uploads.values()) + _FLUSH_TRANSIT_S
        try:
            self._insist("flush", flush=request)
        except DaemonError:
            for instance, saved_at in uploads.items():
                self._saves.note_upload(instance, saved_at)
            raise
        saves = [self._saves.unflushed.popleft() for _ in range(count) if self._saves.unflushed]
        if not (contact := self._link.contact):
            return
        restarted = f"the daemon at {self._link.address} was restarted"
        earlier = ((family, key) for instance, family, key in saves if instance != contact.instance)
        if not all(self.locate(family, key, 0, is_lookup=False)[0] for family, key in earlier):
            raise DiskError(f"{restarted}, and lost saves that were not flushed")
        if uploads.keys() - {contact.instance}:
            raise DiskError(f"{restarted}, so saves that were not flushed may be missing from its remotes")

    def _prepare_executors(self) -> None:
        """In the background, since a GPU takes seconds to register a large arena. Loads do not wait for it."""
        if (contact := self._link.contact) and (arena := contact.arena):
            for executor in list(self._executors):
                executor.prepare(arena, contact.folders, wait=False)

    def _ask(self, patience_s: float, call: dict[str, Any]) -> fast.Answer:
        if not (contact := self._link.contact):
            raise ConnectionError(self._link.why_away or "it does not answer")
        connection = contact.take(patience_s)
        try:
            answer = connection.ask(**call)
        except BaseException:
            connection.close()
            raise
        contact.give_back(connection)
        return answer

    def _try(self, patience_s: float, **call: Any) -> fast.Answer | None:
        try:
            return self._ask(patience_s, call)
        except FAULTS as error:
            self._count_fault(error)
            return None

    def _insist(self, doing: str, **call: Any) -> fast.Answer:
        try:
            return self._ask(math.inf, call)
        except FAULTS as error:
            if isinstance(error, RefusalError) and error.code == StatusCode.DATA_LOSS:
                raise DiskError(str(error)) from error
            if isinstance(error, RefusalError) and error.code == StatusCode.INVALID_ARGUMENT and "configure" in call:
                raise InvalidArgumentError(str(error)) from error
            raise DaemonError(f"cannot {doing} through the daemon at {self._link.address}: {error}") from error

    def _count_fault(self, error: Exception) -> None:
        self._counters.add("daemon_errors")
        is_ours = isinstance(error, RefusalError) and error.code != StatusCode.UNAVAILABLE
        _log.log(logging.WARNING if is_ours else logging.DEBUG, "a call to the daemon failed: %s", error)
