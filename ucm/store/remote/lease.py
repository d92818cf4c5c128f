"""Loads blocks from the remotes. They come whole, so all their layers are there before the first is used."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait

import numpy as np

from ucm.base.arrays import Grid
from ucm.base.metrics import Counters
from ucm.base.workers import Workers
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.format import block_tags, cell_bytes, cell_tags
from ucm.store.remote.guard import Guard
from ucm.store.remote.values import batches, names_of, value_bytes
from ucm.store.source import Lease, Wanted
from ucm.transfer.plan import Fetched, Reached

FETCH_THREADS = 8

_Origins = dict[int, Guard]  # of a batch's values, by their place in it


class RemoteLease(Lease):
    """A remote holds nothing for anyone. So this claims all the blocks, and cuts the load at the first that is gone."""

    def __init__(
        self, guards: list[Guard], fetchers: Workers, wanted: Wanted, counters: Counters, timeout_s: float
    ) -> None:
        super().__init__(len(wanted.part.keys))
        self._guards = guards
        self._fetchers = fetchers
        self._family, self._keys = wanted.part.family, wanted.part.keys
        self._start, self._layers = wanted.start, wanted.layers
        self._counters = counters
        self._timeout_s = timeout_s

    @property
    def fetch(self) -> "RemoteLease":  # type: ignore[override]
        return self

    def pieces(self, take_buffer: Callable[[int], Mapping]) -> Generator[Fetched | Reached, None, None]:
        positions = np.arange(self._start, self.stop)
        waiting = deque(positions[batch] for batch in batches(self._family, len(positions)))
        in_flight: deque[Future[tuple[Fetched, _Origins]]] = deque()
        try:
            while waiting or in_flight:
                while waiting and len(in_flight) < FETCH_THREADS:
                    buffer = take_buffer(len(waiting[0]) * value_bytes(self._family))
                    in_flight.append(self._fetchers.submit(self._get, waiting.popleft(), buffer))
                fetched, origins = in_flight.popleft().result()
                yield fetched
                for at in np.flatnonzero(~fetched.cells.intact).tolist():
                    waiting.clear()
                    if at in origins:
                        self._drop_damaged(origins[at], int(fetched.positions[at]))
        finally:
            wait(in_flight)  # they write into the buffers

    def end(self, intact: int) -> None:
        self._counters.count_load("remote", self._family, max(0, min(intact, self.stop) - self._start))

    def _get(self, positions: np.ndarray, buffer: Mapping) -> tuple[Fetched, _Origins]:
        family, keys = self._family, self._keys[positions]
        names, size = names_of(family, keys), value_bytes(family)
        numbers = np.arange(self._layers.start, self._layers.stop)
        addresses = Grid(buffer.address + numbers * cell_bytes(family), np.arange(len(names)) * size)
        cells = Cells.at(addresses, cell_tags(block_tags(keys, 0), numbers), family)
        cells.intact[:] = False
        places = buffer.array[: len(names) * size].reshape(-1, size)
        origins: _Origins = {}
        for guard in self._guards:
            for at, value in self._ask(guard, names, [at for at in range(len(names)) if at not in origins]):
                origins[at] = guard
                if len(value) == size:
                    places[at], cells.intact[at] = np.frombuffer(value, np.uint8), True
        return Fetched(self._layers, positions, cells, buffer), origins

    def _ask(self, guard: Guard, names: list[str], wanted: list[int]) -> list[tuple[int, bytes]]:
        asked = [names[at] for at in wanted]
        values = guard.attempt(lambda remote: remote.get(asked), self._timeout_s) if asked else None
        return [(at, value) for at, value in zip(wanted, values or [], strict=False) if isinstance(value, bytes)]

    def _drop_damaged(self, guard: Guard, position: int) -> None:
        self._counters.add("damaged_blocks")
        names = names_of(self._family, self._keys[position : position + 1])
        guard.attempt(lambda remote: remote.delete(names), self._timeout_s)
