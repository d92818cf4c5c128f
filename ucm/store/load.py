"""A load: lease the blocks, copy them layer by layer, release them."""

import functools
from collections.abc import Iterator

import numpy as np

from ucm import checks
from ucm.arrays import Int64s, leading
from ucm.spec import KVSpec
from ucm.storage_backends.nvme.read import Run
from ucm.store.index import GPU, HOST
from ucm.store.memory_tier import Slots
from ucm.store.request import Part, spans, tiles
from ucm.store.runtime import Runtime
from ucm.store.tiers import Lease
from ucm.transfer.device import CPU, Stream
from ucm.transfer.pipeline import Pipeline, Step
from ucm.transfer.routes import Route
from ucm.transfer.table import CopyTable, Runs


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
                loaders.append(_PartLoader(runtime, route, fence, self._pipeline, part, lease))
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
        return (
            count
            if count == self._wanted or all(first <= count - window for first, window in self._windows)
            else 0
        )

    def _end(self, loaders: list["_PartLoader"]) -> None:
        counters, intact = self._runtime.tiers.counters, self._pipeline.intact
        for loader in loaders:
            loader.release(intact)
        counters.add("failed_loads", intact < self._wanted)
        counters.add("load_timeouts", self._pipeline.timed_out)
        self._runtime.dismiss(self)


class _PartLoader:
    """The steps of one layer group. They run on worker threads, and end only when their bytes have landed."""

    def __init__(
        self, runtime: Runtime, route: Route, fence: object, pipeline: Pipeline, part: Part, lease: Lease
    ) -> None:
        self._runtime = runtime
        self._route = route
        self._fence = fence
        self._pipeline = pipeline
        self._part = part
        self._lease = lease
        self._promoted_to = GPU | HOST
        # For each faster tier: the address of each block's new place there, or 0.
        self._targets = {tier: np.zeros(len(lease.rows), np.int64) for tier in lease.promotions}
        for tier, slots in lease.promotions.items():
            self._targets[tier][slots.positions] = slots.addresses(range(1))[0]

    def steps(self, layers: range) -> Iterator[Step]:
        own, numbers, runtime = self._part.own_layers(layers), self._part.layers, self._runtime
        for source in self._lease.sources if self._part.pages else []:
            for some, slots in tiles(source, own):
                yield Step(numbers[some.start], runtime.copiers, functools.partial(self._copy, slots, some))
        for run in self._lease.runs:
            for some in spans(own, run.layers_per_read()):
                yield Step(numbers[some.start], runtime.readers, functools.partial(self._read, run, some))

    def release(self, intact: int) -> None:
        self._runtime.tiers.end_lease(self._lease, intact - self._part.first, self._promoted_to)

    def _copy(self, slots: Slots, layers: range) -> None:
        self._deliver(layers, slots.positions, slots.addresses(layers))

    def _read(self, run: Run, layers: range) -> None:
        # Reading goes on after a fault, so that one load finds all the damage and one save repairs it.
        pages, intact, in_host_memory = self._route.read(run, layers)
        positions = run.positions
        if leading(intact) < len(intact):
            self._runtime.tiers.report_damage(run, self._lease.rows[positions[~intact]])
            self._pipeline.cut(self._part.first + int(positions[~intact].min()))
            pages, positions = pages[:, intact], positions[intact]
        self._deliver(layers, positions, pages)
        if HOST in self._targets and in_host_memory:
            chosen, targets = self._promoting(HOST, layers, positions)
            runs = Runs.contiguous(self._part.family.page_bytes)
            CPU.copy(CopyTable(targets.ravel(), pages[:, chosen].ravel(), runs, to_pages=True))
        elif HOST in self._targets:
            self._promoted_to &= ~HOST

    def _deliver(self, layers: range, positions: Int64s, sources: Int64s) -> None:
        stream: Stream = self._route.device.stream()
        with self._pipeline.gate as is_open:
            if not is_open:
                return
            try:
                stream.wait(self._fence)  # kernels that the engine queued earlier may still use these pages
                self._part.copy(stream, layers, positions, sources, to_pages=True)
                if GPU in self._targets:
                    chosen, targets = self._promoting(GPU, layers, positions)
                    self._part.copy(stream, layers, positions[chosen], targets, to_pages=False)
            finally:
                stream.synchronize()

    def _promoting(self, tier: int, layers: range, positions: Int64s) -> tuple[Int64s, Int64s]:
        """Which of the positions have room in the tier, and their addresses there, [layers, blocks]."""
        blocks = self._targets[tier][positions]
        chosen = np.flatnonzero(blocks)
        return chosen, blocks[chosen] + np.arange(layers.start, layers.stop)[
            :, None
        ] * self._part.family.page_bytes
