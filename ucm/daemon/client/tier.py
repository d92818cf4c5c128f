"""The store's lower tier, when that is a daemon."""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import Bytes, Keys
from ucm.base.errors import DaemonError, DiskError, InvalidArgumentError
from ucm.base.family import Family
from ucm.base.metrics import Counters, Stats
from ucm.base.settings import LISTS, Settings
from ucm.base.sizes import format_size
from ucm.daemon.client.contact import FAULTS
from ucm.daemon.client.leases import Prefetch, SharedLease, StreamedLease
from ucm.daemon.client.link import Link
from ucm.daemon.client.placer import DaemonPlacer, Saves
from ucm.daemon.protocol.messages import MAX_KEYS, RefusalError, blocks_message, stats_of
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.store.lease import Lease
from ucm.store.local.placer import Placer
from ucm.store.request import Part
from ucm.transfer.device import Device

_log = logging.getLogger(__name__)

# The daemon itself may need a whole timeout to give up on a remote tier.
_LOOKUP_TIMEOUTS = 1.2
# Both sides count these. The daemon sees all clients, but nothing of what happened while it was away.
_COUNTED_TWICE = ("lookup_blocks", "lookup_hit_blocks", "failed_loads", "load_timeouts", "dropped_saves")


class DaemonTier:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._quick_s = _LOOKUP_TIMEOUTS * settings.network_timeout_s
        self._saves = Saves()
        self._counters = Counters()

    def locate(self, family: Family, keys: Keys, is_lookup: bool) -> Bytes:
        tiers, call = np.zeros(len(keys), np.uint8), "lookup" if is_lookup else "contains"
        if answer := self._try(self._quick_s, **{call: blocks_message(family, keys[:MAX_KEYS])}):
            tiers[:MAX_KEYS] = np.frombuffer(answer.lookup.tiers, np.uint8)
        return tiers

    def lease(self, part: Part, start: int, layers: range, device: Device) -> Lease:
        keys, contact = part.keys[start : start + MAX_KEYS], self._link.contact
        blocks = blocks_message(part.family, keys)
        if not contact:
            return Lease()
        if not part.pages:
            return Prefetch(len(keys), lambda: (self._try(math.inf, prefetch=blocks) or fast.Answer()).count.blocks)
        if arena := contact.arena:
            device.pin(arena)
        get = pb.GetRequest(blocks=blocks, first_layer=layers.start, layer_count=len(layers))
        try:
            with contextlib.ExitStack() as undo:
                undo.callback((connection := contact.take(self._quick_s)).close)
                asked_at = time.monotonic()
                lent = connection.ask(load=fast.Load(get=get, shared=arena is not None)).lease
                if arena and not lent.streamed:
                    device.pin(arena := contact.current_arena(arena, lent.arena))
                undo.pop_all()
        except FAULTS as error:
            self._count_fault(error)
            return Lease()
        connection.patience_s = contact.settings.load_timeout_s
        if lent.streamed or not arena:
            return StreamedLease(connection, part.family, part.family.stored_keys(keys), layers)
        return SharedLease(connection, arena, part.family, lent, asked_at)

    def placers(self, parts: list[Part], device: Device) -> list[Placer]:
        return [
            DaemonPlacer(self._link, self._saves, part, device, self._count_fault) for part in parts if len(part.keys)
        ]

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

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> None:
        self._try(
            self._quick_s, hint=pb.HintRequest(blocks=blocks_message(family, keys[:MAX_KEYS]), ttl_s=ttl_s, ended=ended)
        )

    def configure(self, changes: dict[str, Any]) -> None:
        texts = {name: "\n".join(value) if name in LISTS else str(value) for name, value in changes.items()}
        self._insist("configure", configure=pb.ConfigureRequest(settings=texts))

    def check_fits(self, family: Family) -> None:
        if (contact := self._link.contact) and family.block_bytes > contact.max_block_bytes:
            raise InvalidArgumentError(
                f"one block takes {format_size(family.block_bytes)}, but the daemon's host_size (or staging_size) "
                f"is only {format_size(contact.max_block_bytes)}"
            )

    def delete(self, family: Family, keys: Keys) -> None:
        for start in range(0, len(keys), MAX_KEYS):
            self._insist("delete", delete=blocks_message(family, keys[start : start + MAX_KEYS]))

    def clear(self, model: str | None, tenant: str | None) -> int:
        return self._insist("clear", clear=pb.ClearRequest(model=model, tenant=tenant)).count.blocks

    def flush(self, closing: bool) -> None:
        # A daemon that is away is no error at the end of a `with` block: the client has nothing of its own to lose.
        with contextlib.suppress(*[DaemonError] * closing):
            count = len(self._saves.unflushed)
            self._insist("flush", flush=pb.Empty())
            saves, contact = (
                [self._saves.unflushed.popleft() for _ in range(count) if self._saves.unflushed],
                self._link.contact,
            )
            earlier = ((family, key) for instance, family, key in saves if contact and instance != contact.instance)
            if not closing and not all(self.locate(family, key, is_lookup=False)[0] for family, key in earlier):
                raise DiskError(
                    f"the daemon at {self._link.address} was restarted, and lost saves that were not flushed"
                )

    def check(self) -> int:
        return self._insist("check", check=pb.Empty()).count.blocks

    def stats(self, own: Stats) -> Stats:
        contact, answer = self._link.contact, self._try(math.inf, stats=pb.Empty())
        path = {
            str(self._link.address): contact.describe() if contact and answer else f"skipped: {self._link.why_away}"
        }
        theirs, counters = stats_of(answer.stats) if answer else own, Counter(own.counters)
        counters["daemon_errors"] = self._counters.snapshot()["daemon_errors"]
        for name, value in theirs.counters.items() if answer else []:
            counters[name] = max(counters[name], value) if name in _COUNTED_TWICE else counters[name] + value
        return replace(
            theirs,
            tiers=own.tiers | theirs.tiers,
            io_paths=path | theirs.io_paths | own.io_paths,
            counters=dict(counters),
            policies=own.policies | theirs.policies,
        )

    def close(self) -> None:
        self._link.close()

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
