"""The ways in which a plan's blocks become ready for a stream's copies. Each goes in layer order."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from ucm.base.arrays import Grid, Int64s, spans
from ucm.base.sizes import KIB, MIB
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.read import Run
from ucm.transfer.executors.files import QUEUE_DEPTH, FilesExecutor
from ucm.transfer.executors.native import NativeJob
from ucm.transfer.executors.staging import Staging
from ucm.transfer.job import END
from ucm.transfer.plan import Copy, Fetched, Read, TransferPlan

_STEP_BYTES = 8 * MIB  # a step costs a stream about 50 us in Python, and this much takes a link three times as long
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


class News(NamedTuple):
    arrival: Arrival | None
    next_stage: int  # the feed has nothing more for the stages before it
    intact: int = END  # no more leading blocks than this will arrive
    is_idle: bool = False  # it only lets the executor look up


Feed: TypeAlias = Generator[News, None, None]


def from_memory(copy: Copy, most_step_bytes: int) -> Feed:
    part, (positions, addresses) = copy.part, copy.blocks
    assert part.pages is not None
    page_bytes, stages = part.family.page_bytes, [*part.layers[: copy.layers.stop], END]
    most_pages = part.pages.step_pages or max(1, most_step_bytes // page_bytes)
    first_span = min(most_pages, _STEP_BYTES // page_bytes) // len(positions)
    packed = part.family.pages_at(addresses)
    for layers in spans(copy.layers, first_span, min(most_pages, _GOOD_PIECE_BYTES // page_bytes)):
        step_blocks = most_pages // len(layers)
        for start in range(0, len(positions), step_blocks):
            cut = slice(start, start + step_blocks)
            next_layer = layers.stop if cut.stop >= len(positions) else layers.start
            yield News(Arrival(copy, layers, positions[cut], packed.layers(layers).blocks(cut)), stages[next_layer])


def into_the_host_tier(reads: Sequence[Read], plan: TransferPlan, files: FilesExecutor) -> Feed:
    """One native job reads a part's runs into the places where they will stay. Each layer goes on from there."""
    part, layers, host = reads[0].part, reads[0].layers, reads[0].host
    runs = [read.origin for read in reads if isinstance(read.origin, Run)]
    assert host is not None
    positions, stages = np.concatenate([run.positions for run in runs]), [*part.layers[: layers.stop], END]
    packed, page_bytes = part.family.pages_at(host[positions]), part.family.page_bytes
    job = files.start(
        [files.step_of(_without_pages(read)) for read in reads], TransferPlan(plan.blocks, (), lookahead=plan.lookahead)
    )
    try:
        for some in spans(layers, _STEP_BYTES // page_bytes // len(positions), _GOOD_PIECE_BYTES // page_bytes):
            while not job.has_layer(stages[some[-1]], _POLL_S):
                yield News(None, stages[some.start], is_idle=job.idle_s() > _POLL_S)
            job.raise_error()
            intact = np.concatenate([run.intact for run in runs])
            arrival = Arrival(reads[0], some, positions[intact], packed.layers(some).blocks(intact))
            yield News(arrival, stages[some.stop], job.intact)
    finally:
        _stop(job)


class Started(Protocol):
    """A read into a buffer."""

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
        for layers in spans(read.layers, *read.origin.layers_per_read())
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
            packed, give_back = in_flight[0].result()
            in_flight.popleft()
            intact = run.intact.copy()  # reads of later layers may change it
            count = read.part.first + int(run.positions[~intact].min(initial=END))
            arrival = Arrival(read, layers, run.positions[intact], packed.blocks(intact), None, give_back)
            yield News(arrival, stages[number + 1], count)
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
        step = files.step_of(_without_pages(read)._replace(layers=layers), self._packed)
        self._job = files.start([step], TransferPlan(0, ()))

    def result(self) -> tuple[Grid, Callable[[], None]]:
        self._job.wait()
        self._job.raise_error()
        return self._packed, self._give_back

    def abandon(self) -> None:
        _stop(self._job)
        self._give_back()


def from_a_socket(read: Read, staging: Staging[Mapping]) -> Feed:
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
