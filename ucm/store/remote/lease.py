"""Loads blocks from the remotes: the first layers of all blocks, then the next, with many requests in flight."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Grid, Int64s
from ucm.base.family import Family
from ucm.base.metrics import Counters
from ucm.base.workers import Workers
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.format import block_tags, cell_bytes, cell_tags
from ucm.storage_backends.remote import Pace, Places, Remote
from ucm.store.remote.guard import Guard
from ucm.store.remote.searches import stored_in
from ucm.store.remote.values import Format, Sealer, batches, sections_of
from ucm.store.source import Lease, Wanted
from ucm.transfer.plan import Fetched, Reached

_Origins = dict[int, tuple[Guard, str]]  # by position: the remote that had a block, and its name there


class _Batch(NamedTuple):
    layers: range
    positions: Int64s


class _Failure(Exception):
    """A remote's read failed, or was given up. It may go on writing into its buffer."""

    def __init__(self, guard: Guard, buffer: Mapping) -> None:
        self.guard = guard
        buffer.size_bytes = 0  # so that its pool never lends it again


class RemoteLease(Lease):
    """A remote holds nothing for anyone. So this claims all the blocks, and cuts the load at the first that is gone."""

    def __init__(
        self,
        guards: list[Guard],
        formats: list[Format],
        fetchers: Workers,
        wanted: Wanted,
        counters: Counters,
        timeout_s: float,
    ) -> None:
        super().__init__(len(wanted.part.keys))
        self._guards = guards
        self._formats = formats
        self._fetchers = fetchers
        self._family, self._keys = wanted.part.family, wanted.part.keys
        self._start, self._layers = wanted.start, wanted.layers
        self._counters = counters
        self._timeout_s = timeout_s
        self._first_lost = self.stop  # no block is asked for from here on
        self._names: dict[Format, list[str]] = {}

    @property
    def fetch(self) -> "RemoteLease":  # type: ignore[override]
        return self

    def pieces(self, take_buffer: Callable[[int], Mapping]) -> Generator[Fetched | Reached, None, None]:
        in_flight: deque[tuple[_Batch, Future[tuple[Fetched, _Origins]]]] = deque()

        def start(batch: _Batch) -> tuple[_Batch, Future[tuple[Fetched, _Origins]]]:
            buffer = take_buffer(len(batch.positions) * self._buffer_bytes(batch.layers))
            return batch, self._fetchers.submit(self._get, batch, buffer)

        pace = self._likeliest_guard().pace
        waiting = self._batches(pace)
        try:
            while True:
                while len(in_flight) < pace.reads_in_flight and (batch := next(waiting, None)):
                    in_flight.append(start(batch))
                if not in_flight:
                    return
                batch, future = in_flight.popleft()
                try:
                    fetched, origins = future.result()
                except _Failure as failure:
                    self._guards = [guard for guard in self._guards if guard is not failure.guard]
                    in_flight.appendleft(start(batch))
                    continue
                yield fetched
                self._note_losses(fetched, origins)
                if not in_flight or in_flight[0][0].layers != batch.layers:
                    yield Reached(batch.layers.stop, self._first_lost)
        finally:
            wait([future for _, future in in_flight])  # they write into the buffers

    def end(self, intact: int) -> None:
        self._counters.count_load("remote", self._family, max(0, min(intact, self.stop) - self._start))

    def _batches(self, pace: Pace) -> Iterator[_Batch]:
        for layers in _rounds(self._family, self._layers, pace.least_value_bytes):
            for cut in batches(self.stop - self._start, self._buffer_bytes(layers), pace.read_bytes):
                positions = np.arange(self._start + cut.start, min(self._start + cut.stop, self._first_lost))
                if len(positions):
                    yield _Batch(layers, positions)

    def _likeliest_guard(self) -> Guard:
        """The one that has the first block. Requests are cut to suit it."""
        has_first = functools.partial(stored_in, self._formats, self._family, self._keys[self._start :][:1])
        for guard in self._guards[:-1]:
            if guard.attempt(has_first, self._timeout_s):
                return guard
        return self._guards[-1]

    def _buffer_bytes(self, layers: range) -> int:
        """For one block. Encrypted bytes arrive behind the room for all blocks' cells."""
        span = self._formats[0].span_of(self._family, layers)
        return len(span.layers) * cell_bytes(self._family) + (span.size_bytes if self._formats[0].cipher else 0)

    def _get(self, batch: _Batch, buffer: Mapping) -> tuple[Fetched, _Origins]:
        family, (layers, positions) = self._family, batch
        arriving = self._formats[0].span_of(family, layers).layers
        numbers, cell = np.arange(layers.start, layers.stop), cell_bytes(family)
        by_block = np.arange(len(positions)) * (len(arriving) * cell)
        addresses = Grid(buffer.address + (numbers - arriving.start) * cell, by_block)
        cells = Cells.at(addresses, cell_tags(block_tags(self._keys[positions], 0), numbers), family)
        cells.intact[:] = False
        origins: _Origins = {}
        for guard in self._guards:
            for each in self._formats:
                if len(origins) < len(positions) and not guard.why_down:
                    self._read(guard, each, Fetched(layers, positions, cells, buffer), origins)
        return Fetched(layers, positions, cells, buffer), origins

    def _read(self, guard: Guard, form: Format, fetched: Fetched, origins: _Origins) -> None:
        """Asks for the blocks that have no origin yet, and marks those that came whole as intact."""
        family, buffer, positions = self._family, fetched.buffer, fetched.positions.tolist()
        asked = [at for at, position in enumerate(positions) if position not in origins]
        if form not in self._names:
            self._names[form] = form.names_of(family, self._keys)
        names = [self._names[form][positions[at]] for at in asked]
        span = form.span_of(family, fetched.layers)
        plain_bytes = len(span.layers) * cell_bytes(family)
        first_offset = len(positions) * plain_bytes if form.cipher else 0
        places = Places(buffer, [first_offset + at * span.size_bytes for at in asked], span.size_bytes)
        sizes = guard.attempt(lambda remote: remote.read(names, span.start, places), self._timeout_s)
        if sizes is None:
            raise _Failure(guard, buffer)
        origins |= {positions[asked[n]]: (guard, names[n]) for n, size in enumerate(sizes) if size is not None}
        are_whole = [size == span.size_bytes for size in sizes]
        if form.cipher:
            sealer, memory = Sealer(form.cipher, family, span.layers), buffer.array
            for n in np.flatnonzero(are_whole).tolist():
                are_whole[n] = sealer.open(names[n], memory[places.offsets[n] :], memory[asked[n] * plain_bytes :])
        fetched.cells.intact[asked] = are_whole

    def _note_losses(self, fetched: Fetched, origins: _Origins) -> None:
        for position in fetched.positions[~fetched.cells.intact].tolist():
            self._first_lost = min(self._first_lost, position)
            if position in origins:
                guard, name = origins[position]
                if guard.attempt(functools.partial(_drop, name), self._timeout_s):
                    self._counters.add("damaged_blocks")


def _drop(name: str, remote: Remote) -> bool:
    """False if a request for other layers found the damage first."""
    (is_there,) = remote.contains([name])
    remote.delete([name])
    return is_there


def _rounds(family: Family, layers: range, least_value_bytes: int) -> Iterator[range]:
    """Joins sections until each is worth a request for every block."""
    start, least_layers = layers.start, -(-least_value_bytes // cell_bytes(family))
    for section in sections_of(family):
        if start + least_layers <= section.stop <= layers.stop - least_layers:
            yield range(start, section.stop)
            start = section.stop
    if start < layers.stop:
        yield range(start, layers.stop)
