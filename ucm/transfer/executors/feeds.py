"""The ways in which a plan's blocks become ready for a stream's copies. Each goes in layer order."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from ucm.base.arrays import Grid, Int64s, Mask, spans
from ucm.base.sizes import KIB, MIB
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.read import Run
from ucm.transfer.executors.files import QUEUE_DEPTH, FilesExecutor
from ucm.transfer.executors.native import NativeJob
from ucm.transfer.executors.staging import Staging
from ucm.transfer.job import END
from ucm.transfer.plan import Copy, Fetched, Filled, Read, TransferPlan

_LEAST_STEP_BYTES = 8 * MIB  # so that a link takes longer over a step than Python does
_GOOD_PIECE_BYTES = 64 * KIB
_POLL_S = 0.05


class Arrival(NamedTuple):
    """Some layers of some blocks, in memory."""

    wanted_by: Copy | Read
    layers: range
    positions: Int64s
    packed: Grid
    unchecked: Cells | None = None
    give_back: Callable[[], None] | None = None  # frees their buffer, once the copies have landed

    def blocks(self, chosen: Mask) -> "Arrival":
        return self._replace(positions=self.positions[chosen], packed=self.packed.blocks(chosen))


class News(NamedTuple):
    arrival: Arrival | None
    next_stage: int  # the feed has nothing more for the stages before it
    intact: int = END  # no more leading blocks than this will arrive
    is_idle: bool = False  # it only lets the executor look up


Feed: TypeAlias = Generator[News, None, None]


def from_memory(copy: Copy, step_bytes: int) -> Feed:
    positions, addresses = copy.blocks
    packed = copy.part.family.pages_at(addresses)
    for layers, cut, next_stage in _steps(copy, len(positions), step_bytes):
        yield News(Arrival(copy, layers, positions[cut], packed.layers(layers).blocks(cut)), next_stage)


def into_the_host_tier(reads: Sequence[Read], lookahead: int, files: FilesExecutor, step_bytes: int) -> Feed:
    """One native job reads a part's runs into the places where they will stay. Each layer goes on from there."""
    part, host = reads[0].part, reads[0].host
    runs = [read.origin for read in reads if isinstance(read.origin, Run)]
    assert host is not None
    positions = np.concatenate([run.positions for run in runs])
    packed = part.family.pages_at(host[positions])
    job = files.start([files.step_of(_without_pages(read)) for read in reads], TransferPlan(0, (), lookahead=lookahead))
    try:
        for layers, cut, next_stage in _steps(reads[0], len(positions), step_bytes):
            while not job.has_layer(part.layers[layers[-1]], _POLL_S):
                yield News(None, part.layers[layers.start], is_idle=job.idle_s() > _POLL_S)
            job.raise_error()
            intact = np.concatenate([run.intact for run in runs])[cut]
            arrival = Arrival(reads[0], layers, positions[cut], packed.layers(layers).blocks(cut))
            yield _of_the_intact(arrival, intact, next_stage)
    finally:
        _stop(job)


def _steps(wanted_by: Copy | Read, blocks: int, step_bytes: int) -> Iterator[tuple[range, slice, int]]:
    """Each step's layers and blocks, and the first stage that is not complete after it."""
    part, page_bytes = wanted_by.part, wanted_by.part.family.page_bytes
    stages = [*part.layers[: wanted_by.layers.stop], END]
    most_pages = (part.pages and part.pages.step_pages) or max(1, step_bytes // page_bytes)
    first_span = min(most_pages, _LEAST_STEP_BYTES // page_bytes) // blocks
    for layers in spans(wanted_by.layers, first_span, min(most_pages, _GOOD_PIECE_BYTES // page_bytes)):
        step_blocks = most_pages // len(layers)
        for start in range(0, blocks, step_blocks):
            next_layer = layers.stop if start + step_blocks >= blocks else layers.start
            yield layers, slice(start, start + step_blocks), stages[next_layer]


def _of_the_intact(arrival: Arrival, intact: Mask, next_stage: int) -> News:
    """`intact` is a copy, since reads of later layers go on. So the count covers every block that is left out."""
    count = arrival.wanted_by.part.first + int(arrival.positions[~intact].min(initial=END))
    return News(arrival.blocks(intact), next_stage, count)


class Started(Protocol):
    """A read into a buffer."""

    def has_ended(self, timeout_s: float) -> bool: ...

    def result(self) -> tuple[Grid, Callable[[], None]]:
        """Waits for the checked pages. The function frees their buffer."""

    def abandon(self) -> None: ...


def through_buffers(
    reads: Sequence[Read], lookahead: int, start: Callable[[Read, range], Started], has_plenty: Callable[[], bool]
) -> Feed:
    """For runs that stay nowhere. Later reads are in flight while the stream copies earlier ones."""
    cuts = [
        (read.part.layers[layers.start], read, read.origin, layers)
        for read in reads
        if isinstance(read.origin, Run)
        for layers in spans(read.layers, read.origin.layers_per_read(), 0)
    ]
    cuts.sort(key=lambda cut: cut[0])
    stages, in_flight = [*(cut[0] for cut in cuts), END], deque[Started]()
    most_in_flight = QUEUE_DEPTH * len({run.region.folder for _, _, run, _ in cuts})
    try:
        for number, (stage, read, run, layers) in enumerate(cuts):
            while (ahead := number + len(in_flight)) < min(len(cuts), number + most_in_flight):
                if in_flight and (stages[ahead] > stage + lookahead * len(layers) or not has_plenty()):
                    break
                in_flight.append(start(cuts[ahead][1], cuts[ahead][3]))
            while not in_flight[0].has_ended(_POLL_S):
                yield News(None, stage, is_idle=True)
            packed, give_back = in_flight[0].result()
            in_flight.popleft()
            arrival = Arrival(read, layers, run.positions, packed, None, give_back)
            yield _of_the_intact(arrival, run.intact.copy(), stages[number + 1])
    finally:
        for started in in_flight:
            started.abandon()


class HostRead:
    def __init__(self, files: FilesExecutor, staging: Staging[Mapping], read: Read, layers: range) -> None:
        assert isinstance(read.origin, Run)
        blocks, page_bytes = len(read.origin.slots), read.part.family.page_bytes
        buffer = staging.take(len(layers) * blocks * page_bytes)
        self._give_back = functools.partial(staging.give_back, buffer)
        by_layer = np.arange(len(layers)) * (blocks * page_bytes)
        self._packed = Grid(by_layer, buffer.address + np.arange(blocks) * page_bytes)
        try:
            step = files.step_of(_without_pages(read)._replace(layers=layers), self._packed)
            self._job = files.start([step], TransferPlan(0, ()))
        except BaseException:
            self._give_back()
            raise

    def has_ended(self, timeout_s: float) -> bool:
        return self._job.is_idle(timeout_s)

    def result(self) -> tuple[Grid, Callable[[], None]]:
        self._job.wait()
        self._job.raise_error()
        return self._packed, self._give_back

    def abandon(self) -> None:
        _stop(self._job)
        self._give_back()


def from_a_socket(read: Read, staging: Staging[Mapping], step_bytes: int) -> Feed:
    assert not isinstance(read.origin, Run)
    stages, taken = [*read.part.layers[: read.layers.stop], END], list[Mapping]()
    stage = stages[read.layers.start]

    def take_buffer(size_bytes: int) -> Mapping:
        taken.append(staging.take(size_bytes))
        return taken[-1]

    pieces = read.origin.pieces(take_buffer)
    try:
        for piece in pieces:
            if isinstance(piece, Fetched):
                taken.remove(piece.buffer)
                give_back = functools.partial(staging.give_back, piece.buffer)
                yield News(
                    Arrival(read, piece.layers, piece.positions, piece.cells.pages, piece.cells, give_back), stage
                )
            elif isinstance(piece, Filled):
                for news in from_memory(Copy(read.part, piece.layers, piece.blocks, read.pool), step_bytes):
                    yield News(news.arrival, stage)
            else:
                stage = stages[piece.layer]
                yield News(None, stage, read.part.first + piece.intact)
    finally:
        pieces.close()
        for buffer in taken:
            staging.give_back(buffer)


def _without_pages(read: Read) -> Read:
    return read._replace(part=read.part._replace(pages=None))


def _stop(job: NativeJob) -> None:
    """Reads in flight still write into memory that is about to be given back."""
    job.cancel()
    while not job.is_idle(_POLL_S):
        pass
