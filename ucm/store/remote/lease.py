"""Loads blocks from the remotes. They come whole, so all their layers are there before the first is used."""

import functools
from collections.abc import Iterator

import numpy as np

from ucm.base.arrays import Grid, Keys
from ucm.base.family import Family
from ucm.base.metrics import Counters
from ucm.storage_backends.nvme.format import block_tags, cell_bytes, cell_tags
from ucm.storage_backends.nvme.read import Cells, Check
from ucm.store.lease import Lease, Receiver
from ucm.store.remote.guard import Guard
from ucm.store.remote.values import batches, names_of, value_bytes
from ucm.transfer.pipeline import Executor, Step


class ClusterLease(Lease):
    """A remote holds nothing for anyone. So this claims all the blocks, and cuts the load at the first that is gone."""

    def __init__(self, guards: list[Guard], family: Family, keys: Keys, counters: Counters, timeout_s: float) -> None:
        super().__init__()
        self.count = len(keys) if any(not guard.why_down for guard in guards) else 0
        self._guards = guards
        self._family = family
        self._keys = keys
        self._counters = counters
        self._timeout_s = timeout_s
        self._first_missing = len(keys)

    def steps(self, receiver: Receiver, layers: range, readers: Executor) -> Iterator[Step]:
        for batch in batches(self._family, self.count):
            yield Step(layers.start, readers, functools.partial(self._fetch, receiver, batch, layers))

    def end(self, intact: int) -> None:
        self._counters.count_load("remote", self._family, max(0, min(intact, self.count)))

    def _fetch(self, receiver: Receiver, batch: slice, layers: range) -> None:
        if batch.start > self._first_missing:
            return
        names, size = names_of(self._family, self._keys[batch]), value_bytes(self._family)
        buffer, found_in = receiver.route.host_buffer(len(names) * size), {}
        places = buffer.mapping.array[: len(names) * size].reshape(-1, size)
        arrived = np.zeros(len(names), np.bool_)
        for guard in self._guards:
            for at, value in self._get(guard, names, [at for at in range(len(names)) if at not in found_in]):
                found_in[at], arrived[at] = guard, len(value) == size
                if arrived[at]:
                    places[at] = np.frombuffer(value, np.uint8)
        numbers, cell = np.arange(layers.start, layers.stop), cell_bytes(self._family)
        cells = Grid(buffer.mapping.address + numbers * cell, np.arange(len(names)) * size)
        check = Check(cell_tags(block_tags(self._keys[batch], 0), numbers), cell, arrived)
        intact = receiver.accept(layers, np.arange(batch.start, batch.stop), Cells(cells, check, buffer))
        for at in np.flatnonzero(~intact).tolist():
            self._first_missing = min(self._first_missing, batch.start + at)
            if at in found_in:
                self._drop_damaged(found_in[at], names[at])

    def _get(self, guard: Guard, names: list[str], wanted: list[int]) -> list[tuple[int, bytes]]:
        asked = [names[at] for at in wanted]
        values = guard.attempt(lambda remote: remote.get(asked), self._timeout_s) if asked else None
        return [(at, value) for at, value in zip(wanted, values or [], strict=False) if isinstance(value, bytes)]

    def _drop_damaged(self, guard: Guard, name: str) -> None:
        self._counters.add("damaged_blocks")
        guard.attempt(lambda remote: remote.delete([name]), self._timeout_s)
