"""What a load holds of one family's blocks, wherever they are."""

import functools
import math
from collections.abc import Iterator
from typing import Protocol

from ucm.base.arrays import Int64s, Mask, Packed
from ucm.storage_backends.nvme.read import Cells, Run
from ucm.transfer.pipeline import Executor, Step
from ucm.transfer.routes import Route


class Receiver(Protocol):
    """Where a lease's steps hand in what they have fetched. Layers are counted within the family."""

    route: Route

    def accept(self, layers: range, positions: Int64s, cells: Cells) -> Mask:
        """Verifies and delivers the cells, and says which blocks were intact."""

    def cut(self, count: int) -> None:
        """No more than `count` leading blocks will arrive."""


class Lease:
    """The `count` leading blocks stay where they are until `end`, or until `expires_at`. This one has none."""

    def __init__(self) -> None:
        self.count = 0
        self.expires_at = math.inf
        self.in_memory: list[Packed] = []
        self.runs: list[Run] = []

    def steps(self, receiver: Receiver, layers: range, readers: Executor) -> Iterator[Step]:
        """For all blocks that are not in memory."""
        for run in self.runs:
            for some in run.reads(layers):
                yield Step(some.start, readers, functools.partial(self.read, receiver, run, some))

    def read(self, receiver: Receiver, run: Run, layers: range) -> None:
        intact = receiver.accept(layers, run.positions, receiver.route.read(run, layers))
        if not intact.all():
            self.report_damage(run, run.positions[~intact])

    def report_damage(self, run: Run, positions: Int64s) -> None:
        """These blocks of the run failed their check."""

    def end(self, intact: int) -> None:
        """No step is running any more, and `intact` leading blocks were delivered."""
