"""A load: lease the blocks, plan their way to the pages, and release them when its job ends."""

import math
import threading
from typing import Any

from ucm.base import checks
from ucm.base.arrays import Int64s
from ucm.store.books.index import GPU, HOST
from ucm.store.local.lease import Promotion
from ucm.store.runtime import Runtime
from ucm.store.source import Lease, Wanted
from ucm.transfer.job import Executor, Job
from ucm.transfer.plan import Copy, Part, Read, TransferPlan

_NOTHING = TransferPlan(0, ())


class Load:
    """A load in flight. Counts are of leading blocks, and never rise.

    The pages belong to the load until `wait` or `cancel` returns or `done` is true, also after a short count.
    """

    def __init__(
        self, runtime: Runtime, executor: Executor, reachable: int, parts: list[Part], layers: range, *, promote: bool
    ) -> None:
        self.family, self.owner = parts[0].family, parts[0].owner
        self._runtime = runtime
        self._layers = layers
        self._wanted = parts[0].first + len(parts[0].keys)
        self._windows = [(part.first, part.window_blocks) for part in parts if part.first]
        self._holds: list[tuple[Lease | Promotion, int]] = []  # each with its part's first block
        self._starting = threading.Lock()  # a clear or a close may cancel the load before its job exists
        fence = executor.fence()
        with self._starting:
            is_admitted = self._admit()
            self._started_s, self._took_s = runtime.load_clock.join(), 0.0
            try:
                plan = self._plan(parts, reachable, promote, executor.skips_host) if is_admitted else _NOTHING
                self._may_expire = plan.expires_at < math.inf
                self.job = executor.submit(plan, [fence], self._end)
            except BaseException:
                self.job = Job(_NOTHING, self._end)
                self.job.finish()
                raise

    def wait_layer(self, layer: int) -> int:
        """Waits until this layer and those before it are in their pages, and verified."""
        return self._usable(self.job.wait_layer(self._checked(layer)))

    def order_after(self, layer: int, stream: Any = None) -> int:
        """As `wait_layer`, for later work on the current stream or this one. The calling thread runs on."""
        return self._usable(self.job.order_after(self._checked(layer), stream))

    def wait(self) -> int:
        """The final count. If it is short, whatever was computed from the blocks beyond it is void."""
        return self._usable(self.job.wait())

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self.job.done()

    def cancel(self) -> None:
        """Stops the load. Unless it had ended already, its count is 0."""
        with self._starting:
            job = self.job
        job.cancel()

    def secure_layer(self, layer: int) -> int:
        """For a pass that cannot be voided. A daemon's lease may run out under a queued copy, so then it waits."""
        return self.wait_layer(layer) if self._may_expire else self.order_after(layer)

    def settle(self) -> None:
        """A flush does not wait for loads."""

    def succeeded(self) -> bool:
        return self.wait() == self._wanted

    def speed_sample_s(self) -> float | None:
        """How long an ended load would have taken alone, unless a miss cut it short."""
        if self.job.timed_out:
            return self._runtime.settings.load_timeout_s
        return self._took_s if self.succeeded() else None

    def _admit(self) -> bool:
        return self._runtime.admit(self)

    def _checked(self, layer: int) -> int:
        if type(layer) is int and layer in self._layers:
            return layer
        return checks.whole_number("layer", layer, self._layers.start, self._layers.stop - 1)

    def _usable(self, count: int) -> int:
        # A shorter prefix needs an earlier window than the one that was asked for.
        if count == self._wanted or all(first <= count - window for first, window in self._windows):
            return count
        return 0

    def _plan(self, parts: list[Part], reachable: int, promote: bool, skips_host: bool) -> TransferPlan:
        runtime, count, expires_at = self._runtime, self._wanted, math.inf
        deletions = runtime.tiers.deletions  # from before any lease
        # A prefetch serves nobody yet, and blocks that come a layer at a time count with their first.
        is_counted = parts[0].pages is not None and parts[0].layers[0] in self._layers
        copies: list[Copy] = []
        reads: list[Read] = []
        for part in parts:
            layers = part.own_layers(self._layers)
            leases = self._lease(Wanted(part, 0, layers, reachable, is_counted, promote and not skips_host))
            stop = leases[-1].stop if leases else 0
            count = min(count, part.first + stop)
            places = self._promote(part, leases, reachable, skips_host, deletions) if promote else {}
            for lease in leases:
                expires_at = min(expires_at, lease.expires_at)
                if part.pages:
                    copies += [Copy(part, layers, blocks, places.get(GPU)) for blocks in lease.in_memory]
                if lease.runs or lease.fetch:
                    reads += _reads(part, layers, lease, places)
        settings = runtime.settings
        return TransferPlan(count, copies, reads, True, settings.lookahead_layers, settings.load_timeout_s, expires_at)

    def _lease(self, wanted: Wanted) -> list[Lease]:
        """Each source gives the blocks that follow those of the one before."""
        leases = []
        for source in self._runtime.sources:
            if wanted.start < len(wanted.part.keys):
                lease = source.lease(wanted)
                self._holds.append((lease, wanted.part.first))
                leases.append(lease)
                if lease.stop == len(wanted.part.keys):
                    break
                wanted = wanted._replace(start=lease.stop)
        return leases

    def _promote(
        self, part: Part, leases: list[Lease], reachable: int, skips_host: bool, deletions: int
    ) -> dict[int, Int64s]:
        """For each of this process's faster tiers, by position: a block's new place there, or 0."""
        tiers = self._runtime.tiers
        into = reachable & tiers.memory_bits
        has_runs = any(lease.runs for lease in leases)
        if tiers.is_staging or (has_runs and skips_host) or not (has_runs or any(lease.fetch for lease in leases)):
            into &= ~HOST
        if not into or not leases:
            return {}
        promotion = Promotion(tiers, part, leases, into, deletions)
        self._holds.append((promotion, part.first))
        return promotion.places

    def _end(self, job: Job) -> None:
        runtime, intact = self._runtime, job.intact
        self._took_s = max(0, runtime.load_clock.leave() - self._started_s - job.engine_wait_s)
        holds, self._holds = self._holds, []
        for hold, first in holds:
            hold.end(intact - first)
        if intact < self._wanted:
            runtime.tiers.counters.add("failed_loads")
        if job.timed_out:
            runtime.tiers.counters.add("load_timeouts")
        runtime.dismiss(self)


def _reads(part: Part, layers: range, lease: Lease, places: dict[int, Int64s]) -> list[Read]:
    host, pool = places.get(HOST, lease.rooms), places.get(GPU)
    reads = [Read(part, layers, lease.fetch, host, pool)] if lease.fetch else []
    if host is None:
        return reads + [Read(part, layers, run, None, pool) for run in lease.runs]
    for whole in lease.runs:
        for run in whole.split(host[whole.positions] != 0):
            reads.append(Read(part, layers, run, host if host[run.positions[0]] else None, pool))
    return reads
