"""A load: lease the blocks, copy them layer by layer, release them."""

from collections.abc import Callable

from ucm.base import checks
from ucm.store.books.index import GPU, HOST
from ucm.store.coded_loader import CodedLoader
from ucm.store.lease import Lease
from ucm.store.local.lease import Promotion, TierLease
from ucm.store.part_loader import Outlet, PartLoader
from ucm.store.request import Part
from ucm.store.runtime import Runtime
from ucm.transfer.pipeline import Pipeline
from ucm.transfer.routes import Route


class Load:
    """A load in flight. Counts are of leading blocks, and never rise.

    The pages belong to the load until `wait` or `cancel` returns or `done` is true, also after a short count.
    """

    def __init__(
        self,
        runtime: Runtime,
        route: Route,
        reachable: int,
        parts: list[Part],
        layers: range,
        *,
        promote: bool,
        outlet: Outlet | None = None,
    ) -> None:
        self.family = parts[0].family
        self._runtime = runtime
        self._layers = layers
        # A prefetch serves nobody yet, and blocks that come a layer at a time count with their first.
        self._is_counted = bool(parts[0].pages or outlet) and parts[0].layers[0] in layers
        self._wanted = parts[0].first + len(parts[0].keys)
        self._windows = [(part.first, part.window_blocks) for part in parts if part.first]
        self._deletions = runtime.tiers.deletions  # from before any lease
        self._ends: list[Callable[[int], None]] = []
        self._loaders: list[PartLoader] = []
        settings = runtime.settings
        self.pipeline = Pipeline(self._wanted, 0 if outlet else settings.lookahead_layers, settings.load_timeout_s)
        fence, steps = route.device.fence(), []
        if not runtime.admit(self):
            self.pipeline.cut(0)
        self._started_s, self._took_s = runtime.load_clock.join(), 0.0
        for part in parts if self.pipeline.intact else []:
            leases = self._lease(part, reachable, route)
            starts, kind = (0, leases[0].count), CodedLoader if part.is_encoded else PartLoader
            loaders = [
                kind(route, fence, self.pipeline, part, *pair, outlet) for pair in zip(leases, starts, strict=False)
            ]
            self.pipeline.cut(part.first + sum(lease.count for lease in leases))
            if promote:
                self._promote(part, loaders, reachable)
            self._loaders += loaders
            self._ends += [loader.end for loader in loaders]
            steps += [step for loader in loaders for step in loader.steps(layers, runtime)]
        self.pipeline.start(steps, self._end)

    def wait_layer(self, layer: int) -> int:
        """Waits until this layer and those before it are in their pages, and verified."""
        layer = checks.whole_number("layer", layer, self._layers.start, self._layers.stop - 1)
        return self._usable(self.pipeline.wait(layer))

    def wait(self) -> int:
        """The final count. If it is short, whatever was computed from the blocks beyond it is void."""
        return self._usable(self.pipeline.wait(None))

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self.pipeline.done()

    def cancel(self) -> None:
        """Stops the load. Unless it had ended already, its count is 0."""
        self.pipeline.cancel()

    def settle(self) -> None:
        """A flush does not wait for loads."""

    def succeeded(self) -> bool:
        return self.wait() == self._wanted

    def speed_sample_s(self) -> float | None:
        """How long an ended load would have taken alone, unless a miss cut it short."""
        if self.pipeline.timed_out:
            return self._runtime.settings.load_timeout_s
        return self._took_s if self.succeeded() else None

    def _usable(self, count: int) -> int:
        # A shorter prefix needs an earlier window than the one that was asked for.
        return count if count == self._wanted or all(first <= count - window for first, window in self._windows) else 0

    def _lease(self, part: Part, reachable: int, route: Route) -> list[Lease]:
        """The leading blocks from this process's own tiers, and the rest from below."""
        tiers, lower = self._runtime.tiers, self._runtime.lower
        own = TierLease(tiers, part.family, part.keys, reachable, self._is_counted) if tiers.memory else Lease()
        if not lower or own.count == len(part.keys) or not part.own_layers(self._layers):
            return [own]
        return [own, lower.lease(part, own.count, part.own_layers(self._layers), route.device)]

    def _promote(self, part: Part, loaders: list[PartLoader], reachable: int) -> None:
        tiers, count = self._runtime.tiers, sum(loader.lease.count for loader in loaders)
        bypasses_host = tiers.is_staging or (bool(loaders[0].lease.runs) and not loaders[0].route.reads_into_host())
        into = reachable & sum(tiers.memory) & ~(HOST * bypasses_host)
        if into & GPU or (into and (len(loaders) > 1 or loaders[0].lease.runs)):
            promotion = Promotion(tiers, part.family, part.keys[:count], into, self._deletions)
            for loader in loaders:
                loader.targets = promotion.targets
            self._ends.append(lambda intact: promotion.end(intact - part.first, loaders[0].filled & loaders[-1].filled))

    def _end(self) -> None:
        counters, intact = self._runtime.tiers.counters, self.pipeline.intact
        engine_wait_s = max((loader.engine_wait_s for loader in self._loaders), default=0)
        self._took_s, self._loaders = max(0, self._runtime.load_clock.leave() - self._started_s - engine_wait_s), []
        while self._ends:
            self._ends.pop(0)(intact)
        counters.add("failed_loads", intact < self._wanted)
        counters.add("load_timeouts", self.pipeline.timed_out)
        self._runtime.dismiss(self)
