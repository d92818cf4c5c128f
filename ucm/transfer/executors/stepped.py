"""Runs a plan on its owner's thread, which can then send each step's bytes before it takes the next."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ucm.storage_backends.memory import Mapping
from ucm.transfer.executors.stream_job import StreamJob
from ucm.transfer.executors.streams import StreamExecutor
from ucm.transfer.job import END, OnEnd
from ucm.transfer.plan import TransferPlan


class SteppedExecutor:
    """Takes one plan, whose steps its owner then runs, one at a time."""

    skips_host = False

    def __init__(self, streams: StreamExecutor) -> None:
        self._streams = streams

    def fence(self) -> None:
        pass

    def prepare(self, arena: Mapping, folders: Sequence[Path], wait: bool) -> None:
        pass

    def rehearse(self, run_sizes_bytes: set[int]) -> None:
        pass

    def submit(self, plan: TransferPlan, after: Sequence[Any], on_end: OnEnd | None = None) -> StreamJob:
        device = self._streams.device
        self._job = StreamJob(plan, on_end, device)
        # A client that is slow to take its bytes should hold few buffers.
        self._steps = self._streams.steps(self._job, plan._replace(lookahead=1), device.new_stream())
        return self._job

    def steps(self) -> Iterator[int]:
        """After each step, how many stages are complete."""
        for _ in self._steps:
            yield self._job.queued_stages
        self.close(0)

    def close(self, timeout_s: float) -> bool:
        self._steps.close()
        self._job.mark(END)
        self._job.finish()
        return True
