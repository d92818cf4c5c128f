"""What a benchmark is asked for, and what it answers."""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ucm
from ucm.base.settings import Settings

_Name = TypeVar("_Name")


class PartUnavailableError(ucm.InvalidArgumentError):
    """The part cannot be measured here. It is skipped, unless it was asked for by name."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    folders: list[Path]  # empty scratch folders, one for each drive
    total_bytes: int
    rounds: int
    model: str
    device: str
    dtype: str
    context_tokens: int
    question_tokens: int

    def open(self, *, gpu_size: int = 0, host_size: int = 0, disk_size: int = 0) -> ucm.Store:
        """A store with just these tiers, and the user's other settings."""
        tiers: dict[str, Any] = {"gpu_size": gpu_size, "host_size": host_size, "disk_size": disk_size}
        tiers["remote"] = []
        tiers["disk_path"] = self.folders if disk_size else []
        return ucm.open(**vars(self.settings) | tiers)

    def empty_folders(self) -> None:
        for folder in self.folders:
            shutil.rmtree(folder, ignore_errors=True)
        os.sync()


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    baseline_name: str | None = None
    baseline: float | None = None  # in the same unit, from the same run
    at_least: float | None = None  # targets for the ratio
    at_most: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None else self.value / self.baseline

    @property
    def meets_target(self) -> bool | None:
        if self.ratio is None or self.at_least is self.at_most is None:
            return None
        return (self.at_least or 0) <= self.ratio <= (self.at_most or self.ratio)


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    started_at = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started_at


def medians(rounds: int, trials: Mapping[_Name, Callable[[], float]]) -> dict[_Name, float]:
    """Trials take turns, so that a slow spell of the machine falls on all of them."""
    results = [[trial() for trial in trials.values()] for _ in range(rounds)]
    return dict(zip(trials, map(statistics.median, zip(*results, strict=True)), strict=True))


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise ucm.UCMError(f"the benchmark is void: {what}")
