"""One step of a stream's job: checks what has arrived, keeps it in the faster tiers, and copies it to the pages."""

from ucm import _native
from ucm.base.arrays import Int64s
from ucm.transfer.executors.feeds import Arrival
from ucm.transfer.executors.stream_job import StreamJob
from ucm.transfer.job import END
from ucm.transfer.plan import Read
from ucm.transfer.table import CopyTable, Stream, one_run


def deliver(job: StreamJob, arrival: Arrival, stream: Stream, to_pages: bool) -> None:
    part, cells = arrival.wanted_by.part, arrival.unchecked
    is_copied = False
    if cells:
        is_copied = _copy_while_checking(job, arrival)
        if not is_copied:
            _native.check_cells(cells)
        job.cut(part.first + int(arrival.positions[~cells.intact].min(initial=END)))
        arrival = arrival.blocks(cells.intact)
        if isinstance(arrival.wanted_by, Read) and arrival.wanted_by.host is not None:
            _native.copy(_keeping(arrival, arrival.wanted_by.host))
    if is_copied or not part.pages:
        return
    with job.gate as is_open:
        if is_open:
            try:
                _queue_copies(arrival, stream, to_pages)
            finally:
                job.last_event = stream.record()


def _copy_while_checking(job: StreamJob, arrival: Arrival) -> bool:
    """A CPU copies each cell while the check has it in the cache, which takes 40% less time."""
    part, cells = arrival.wanted_by.part, arrival.unchecked
    if not (job.is_on_cpu and cells and part.pages and part.pages.is_uniform):
        return False
    (table,) = part.pages.tables(arrival.layers, part.page_ids[arrival.positions], cells.pages, to_pages=True)
    with job.gate as is_open:
        if is_open:
            _native.copy(table, cells)
        return is_open


def _queue_copies(arrival: Arrival, stream: Stream, to_pages: bool) -> None:
    part, pool, layers = arrival.wanted_by.part, arrival.wanted_by.pool, arrival.layers
    batches = [(arrival.positions, arrival.packed)]
    if pool is not None and (has_room := pool[arrival.positions] != 0).any():
        # These cross the link once, into the pool, and go on from there.
        stream.copy(to_pool := _keeping(arrival, pool))
        batches = [(arrival.positions[has_room], to_pool.pages)]
        batches.append((arrival.positions[~has_room], arrival.packed.blocks(~has_room)))
    for positions, packed in batches:
        if part.pages and len(positions):
            part.pages.copy(stream, layers, part.page_ids[positions], packed, to_pages)


def _keeping(arrival: Arrival, places: Int64s) -> CopyTable:
    """Copies those of the blocks that have a place in a faster tier to there."""
    family, addresses = arrival.wanted_by.part.family, places[arrival.positions]
    kept = family.pages_at(addresses[addresses != 0]).layers(arrival.layers)
    return CopyTable(kept, arrival.packed.blocks(addresses != 0), one_run(family.page_bytes), to_pages=True)
