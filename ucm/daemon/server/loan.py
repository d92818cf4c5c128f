"""What the daemon lends to a client that copies by itself, out of the arena and the files."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from ucm.base.arrays import Int64s
from ucm.base.sizes import GIB
from ucm.daemon.protocol.messages import Batch, int64s
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.daemon.server.flows import start_prefetch
from ucm.daemon.server.rooms import Rooms
from ucm.store.books.index import DISK, HOST
from ucm.store.local.lease import Promotion, TierLease
from ucm.store.runtime import Runtime
from ucm.transfer.executors.feeds import News, into_the_host_tier
from ucm.transfer.plan import Part, Read

_LEASE_PER_LOAD_TIMEOUT = 3
_STEP_BYTES = GIB  # the client cuts its own copies into steps


class Loan:
    """The blocks are taken back when the lease runs out. Rooms are not, since a frozen client may yet write to them."""

    def __init__(self, runtime: Runtime, rooms: Rooms, batch: Batch, layers: range) -> None:
        self._runtime = runtime
        self._rooms = rooms
        self._batch = batch
        self._layers = layers
        self._deletions = runtime.tiers.deletions  # from before the lease
        self._lease = TierLease(runtime.tiers, batch.family, batch.keys, HOST | DISK, layers=layers)
        self._promotion: Promotion | None = None
        self._valid_s = _LEASE_PER_LOAD_TIMEOUT * runtime.settings.load_timeout_s
        self._ends_at = time.monotonic() + self._valid_s
        self._has_expired = False

    @property
    def slots(self) -> int:
        """In the arena, held or lent as room."""
        held = 0 if self._has_expired else sum(len(blocks.positions) for blocks in self._lease.in_memory)
        return held + (self._promotion.blocks if self._promotion else 0)

    def lend(self, arena_address: int, fills_rooms: bool) -> fast.Lease | None:
        """None if the blocks must be streamed. Only the daemon reaches the remotes, and only it has the key."""
        lease = self._lease
        if lease.stop < len(self._batch.keys) and self._runtime.has_other_tiers:
            return None
        reply = fast.Lease(blocks=lease.stop, valid_s=self._valid_s)
        for positions, addresses in lease.in_memory:
            reply.positions, reply.offsets = positions.tobytes(), (addresses - arena_address).tobytes()
        places = self._reserve_rooms() if lease.runs and fills_rooms else None
        if places is not None:
            positions = np.flatnonzero(places)
            reply.room_positions = positions.tobytes()
            reply.room_offsets = (places[positions] - arena_address).tobytes()
        if any(run.region.sealing for run in lease.runs):
            reply.streamed = True
            all_have_room = places is not None and all(places[run.positions].all() for run in lease.runs)
            return reply if all_have_room else None
        for run in lease.runs:
            arrays = {"slots": run.slots.tobytes(), "tags": run.tags.tobytes(), "positions": run.positions.tobytes()}
            lent = reply.runs.add(path=str(run.region.path), direct=run.region.direct, **arrays)
            lent.cells_offset, lent.segment_blocks = run.segment.cells_offset, run.segment.count
            lent.format_version = run.segment.version
        return reply

    def decrypt_into_rooms(self, tell: Callable[[fast.Frame], None]) -> None:
        """So no page crosses the socket, which is several times slower than a drive."""
        assert self._promotion
        runtime, layers, part = self._runtime, self._layers, Part.of(self._batch.family, self._batch.keys)
        reads = [Read(part, layers, run, self._promotion.places[HOST]) for run in self._lease.runs]
        feed = into_the_host_tier(reads, runtime.settings.lookahead_layers, runtime.cpu.files, _STEP_BYTES)
        ready_layers, intact = layers.start, self._lease.stop
        with contextlib.closing(feed):
            while ready_layers < layers.stop:
                try:
                    news = next(feed)
                except OSError:  # a lack of descriptors or memory
                    news = News(None, layers.stop, intact=0)
                intact = min(intact, news.intact)
                if news.next_stage > ready_layers:
                    ready_layers = min(news.next_stage, layers.stop)
                    tell(fast.Frame(ready_layers=ready_layers, intact_blocks=intact))

    def expire_if_due(self) -> None:
        if not self._has_expired and time.monotonic() > self._ends_at:
            self._has_expired = True
            self._lease.end(0)

    def end(self, release: fast.Release, is_counted: bool = True) -> None:
        runtime, batch = self._runtime, self._batch
        intact = 0 if self._has_expired else min(release.intact_blocks, self._lease.stop)
        try:
            if release.damaged and not self._has_expired:
                self._confirm_damage(int64s(release.damaged))
        finally:
            if not self._has_expired:
                self._lease.end(intact)
            if self._promotion:
                self._promotion.end(intact)
                self._rooms.take_back(self)
        if is_counted and intact < len(batch.keys):
            runtime.tiers.counters.add("failed_loads")
        if self._promotion and intact and self._promotion.blocks < sum(len(run.slots) for run in self._lease.runs):
            start_prefetch(runtime, batch._replace(keys=batch.keys[:intact]))  # for those that were lent no room

    def _reserve_rooms(self) -> Int64s | None:
        tiers, family = self._runtime.tiers, self._batch.family
        if tiers.is_staging or len(self._layers) < family.layers:
            return None
        with tiers.lock:
            most_blocks = self._rooms.blocks_for_load(family)
            self._promotion = Promotion(tiers, self._batch.part(), [self._lease], HOST, self._deletions, most_blocks)
            self._rooms.lend(self, family, self._promotion.blocks)
        return self._promotion.places.get(HOST)

    def _confirm_damage(self, positions: Int64s) -> None:
        """The client may only have met a file that was being renamed."""
        if runs := [run for run in self._lease.runs if np.isin(run.positions, positions).any()]:
            with contextlib.suppress(OSError):  # a lack of descriptors says nothing about the blocks
                self._runtime.cpu.files.check(runs, self._layers)
