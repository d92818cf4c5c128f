"""A copy as addresses, and the stream that runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ucm.base.arrays import Grid, Int64s


class Runs(NamedTuple):
    """Where a page's bytes lie, in stored order: one run of `run_bytes` at each offset from its address."""

    offsets: Int64s
    run_bytes: int


@functools.lru_cache(1024)
def one_run(page_bytes: int) -> Runs:
    return Runs(np.zeros(1, np.int64), page_bytes)


class CopyTable(NamedTuple):
    """Copies each page, strided as `runs` says, to or from the packed bytes of the same layer and block.

    Executors trust the addresses. Whoever builds a table checks them, and keeps their memory alive.
    """

    pages: Grid
    packed: Grid
    runs: Runs
    to_pages: bool
    tensors: Sequence[Any] = ()  # that the addresses lie in, for a device that torch alone drives


Work: TypeAlias = Callable[[Callable[[CopyTable], None]], None]


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Stream(Protocol):
    """Its work is done once an event that was recorded after it is."""

    def wait(self, event: Any) -> None: ...

    def copy(self, table: CopyTable) -> None: ...

    def run(self, work: Work) -> None:
        """`work` mixes torch's operations with copies, made by the function that it is given. They keep their order."""

    def record(self) -> Event: ...
