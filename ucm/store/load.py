"""A load: lease the blocks, copy them layer by layer, release them."""

import functools

from ucm import checks
from ucm.spec import KVSpec
from ucm.store.index import GPU, HOST
from ucm.store.part_loader import PartLoader
from ucm.store.request import Part
from ucm.store.runtime import Runtime
from ucm.transfer.pipeline import Pipeline
from ucm.transfer.routes import Route


class Load:
    """A load in flight. Counts are of leading blocks, and never rise.

    The pages belong to the load until `wait` or `cancel` returns or `done` is true, also after a short count.
    """

    def __init__(
        self, runtime: Runtime, spec: KVSpec, route: Route, tiers: int, parts: list[Part], layers: range
    ) -> None:
        self.model = spec.model
        self._runtime = runtime
        self._layers = layers
        self._wanted = parts[0].first + len(parts[0].keys)
        self._windows = [(part.first, part.window_blocks) for part in parts if part.first]
        settings = runtime.settings
        self._pipeline = Pipeline(self._wanted, settings.lookahead_layers, settings.load_timeout_s)
        fence = route.device.fence()
        loaders = []
        if runtime.admit(self):
            promote_to = tiers & (GPU | HOST) if len(layers) == spec.layers else 0
            for part in parts:
                lease = runtime.tiers.lease(part.family, part.keys, tiers, promote_to)
                self._pipeline.cut(part.first + len(lease.rows))
                loaders.append(PartLoader(runtime, route, fence, self._pipeline, part, lease))
        else:
            self._pipeline.cut(0)
        steps = [step for loader in loaders for step in loader.steps(layers)]
        self._pipeline.start(steps, functools.partial(self._end, loaders))

    def wait_layer(self, layer: int) -> int:
        """Waits until this layer and those before it are in their pages, and verified."""
        layer = checks.whole_number("layer", layer, self._layers.start, self._layers.stop - 1)
        return self._usable(self._pipeline.wait(layer))

    def wait(self) -> int:
        """The final count. If it is short, whatever was computed from the blocks beyond it is void."""
        return self._usable(self._pipeline.wait(None))

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._pipeline.done()

    def cancel(self) -> None:
        """Stops the load. Unless it had ended already, its count is 0."""
        self._pipeline.cancel()

    def _settle(self) -> None:
        """A flush does not wait for loads."""

    def _succeeded(self) -> bool:
        return self.wait() == self._wanted

    def _usable(self, count: int) -> int:
        # A shorter prefix needs an earlier window than the one that was asked for.
        return count if count == self._wanted or all(first <= count - window for first, window in self._windows) else 0

    def _end(self, loaders: list[PartLoader]) -> None:
        counters, intact = self._runtime.tiers.counters, self._pipeline.intact
        for loader in loaders:
            loader.release(intact)
        counters.add("failed_loads", intact < self._wanted)
        counters.add("load_timeouts", self._pipeline.timed_out)
        self._runtime.dismiss(self)
