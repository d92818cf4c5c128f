"""GPUDirect Storage through kvikio: cells go from the drive into a buffer on the GPU, and are checked there."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from ucm.base.arrays import Grid, round_up
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import SECTOR_BYTES
from ucm.base.workers import Workers
from ucm.storage_backends.nvme.cells import Cells
from ucm.storage_backends.nvme.folder import is_encrypted
from ucm.storage_backends.nvme.format import TRAILER_BYTES
from ucm.storage_backends.nvme.read import MAX_GAP_BYTES, Run
from ucm.storage_backends.nvme.region import Region
from ucm.transfer.executors import gds_support
from ucm.transfer.executors.feeds import Started
from ucm.transfer.executors.files import QUEUE_DEPTH
from ucm.transfer.executors.staging import Staging

_log = logging.getLogger(__name__)


class Gds:
    """Each folder is judged by itself. `device` is an accelerator's, whose module would import torch."""

    def __init__(self, device: Any, setting: str) -> None:
        self._device = device
        self._is_forced = setting == "on"
        self._why_off = "gds is 'off'" if setting == "off" else None
        if not self._why_off and device.why_portable:
            self._why_off = "it needs the CUDA executor"
        if self._is_forced and (reason := self._why_off or gds_support.why_no_kvikio()):
            raise InvalidArgumentError(f"gds is 'on', but {reason}")
        self._why_no_dma: dict[Path, str | None] = {}
        self._encrypted: set[Path] = set()  # their cells are opened by a CPU
        self._readers = None if self._why_off else Workers("gds", QUEUE_DEPTH, on_demand=True)
        self.staging = Staging[Any](device.allocate)

    @property
    def is_in_use(self) -> bool:
        return any(map(self._serves_folder, list(self._why_no_dma)))

    @property
    def is_all_dma(self) -> bool:
        return not self._why_off and not any(self._why_no_dma.values())

    def add_folders(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if folder not in self._why_no_dma:
                if is_encrypted(folder):
                    self._encrypted.add(folder)
                    self._why_no_dma[folder] = "the blocks are encrypted"
                else:
                    self._why_no_dma[folder] = self._why_off or gds_support.why_no_dma(folder)

    def serves(self, region: Region) -> bool:
        return region.direct and region.folder in self._why_no_dma and self._serves_folder(region.folder)

    def describe(self) -> str:
        ways = {folder: self._way_from(folder) for folder in list(self._why_no_dma)}
        if len(set(ways.values())) > 1:
            return "; ".join(f"from {folder} {way}" for folder, way in ways.items())
        return next(iter(ways.values()), "nowhere, because there is no disk tier")

    def start(self, run: Run, layers: range, through_host: Callable[[], Started]) -> Started:
        assert self._readers is not None
        return _GdsRead(
            self._readers.submit(self._read_on_device, run, layers), functools.partial(self._retry, run, through_host)
        )

    def close(self, timeout_s: float) -> bool:
        if self._readers and not self._readers.stop(timeout_s):
            return False
        self.staging.clear()
        return True

    def _serves_folder(self, folder: Path) -> bool:
        is_forced = self._is_forced and folder not in self._encrypted
        return not self._why_off and (is_forced or not self._why_no_dma[folder])

    def _way_from(self, folder: Path) -> str:
        if not self._serves_folder(folder):
            return f"through pinned host memory, because {self._why_off or self._why_no_dma[folder]}"
        if reason := self._why_no_dma[folder]:
            return f"through kvikio, perhaps without DMA, because {reason}"
        return "by GPUDirect Storage"

    def _read_on_device(self, run: Run, layers: range) -> tuple[Grid, Callable[[], None]]:
        with self._device.in_use():
            return self._read(run, layers)

    def _read(self, run: Run, layers: range) -> tuple[Grid, Callable[[], None]]:
        """kvikio knows nothing of streams, but a buffer's last copies have landed before it is given back."""
        import kvikio

        cells = run.cells().layers(layers)
        trailers, pages = _sectors(cells)
        buffer = self.staging.take(len(pages) + (0 if trailers is pages else len(trailers)))
        trailers_at = 0 if trailers is pages else len(pages)
        try:
            # By descriptor, since the region may be renamed. raw_read runs on this thread, and not on kvikio's one.
            with (
                run.region.opened(os.O_RDONLY) as descriptor,
                kvikio.CuFile(f"/proc/self/fd/{descriptor}", "r") as file,
            ):
                for at, sectors in {0: pages, trailers_at: trailers}.items():
                    if file.raw_read(buffer, len(sectors), sectors.start, at) < len(sectors):
                        raise RuntimeError("the read fell short")
            arrived = cells._replace(
                pages=_moved(cells.pages, buffer.address - pages.start),
                trailers=_moved(cells.trailers, buffer.address + trailers_at - trailers.start),
            )
            self._device.check_cells(arrived)
        except BaseException:
            self.staging.give_back(buffer)
            raise
        return arrived.pages, functools.partial(self.staging.give_back, buffer)

    def _retry(self, run: Run, through_host: Callable[[], Started], error: Exception) -> Started:
        """kvikio cannot tell a bad file from a bad driver. A plain read can."""
        started = through_host()
        with contextlib.suppress(OSError):
            started.result()
            if run.intact.all() and not self._why_off:
                self._why_off = f"kvikio failed: {error}"
                _log.warning("%s now loads %s", self._device.name, self.describe())
        return started


class _GdsRead:
    def __init__(self, future: Any, retry: Callable[[Exception], Started]) -> None:
        self._future = future
        self._retry = retry
        self._second_try: Started | None = None

    def has_ended(self, timeout_s: float) -> bool:
        return bool(wait([self._future], timeout_s).done)

    def result(self) -> tuple[Grid, Callable[[], None]]:
        if error := self._future.exception():
            self._second_try = self._retry(error)
            return self._second_try.result()
        packed, give_back = self._future.result()
        return packed, give_back

    def abandon(self) -> None:
        wait([self._future])
        if self._second_try:
            self._second_try.abandon()
        elif not self._future.exception():
            self._future.result()[1]()


def _sectors(cells: Cells) -> tuple[range, range]:
    """What must be read for the trailers, and for the pages. It is one range unless they lie far apart."""
    trailers, pages = _covering(cells.trailers, TRAILER_BYTES), _covering(cells.pages, cells.page_bytes)
    if trailers.stop + MAX_GAP_BYTES < pages.start:
        return trailers, pages
    both = range(min(trailers.start, pages.start), max(trailers.stop, pages.stop))
    return both, both


def _covering(offsets: Grid, size_bytes: int) -> range:
    first, last = (int(offsets.by_layer[end] + offsets.by_block[end]) for end in (0, -1))
    return range(first - first % SECTOR_BYTES, round_up(last + size_bytes, SECTOR_BYTES))


def _moved(grid: Grid, distance: int) -> Grid:
    return Grid(grid.by_layer + distance, grid.by_block)
