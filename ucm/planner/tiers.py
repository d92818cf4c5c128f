"""The tiers of a simulated store, and their replays."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from ucm.base.errors import UCMError
from ucm.planner.replay import Replay, replay
from ucm.planner.traces.trace import Counts, Trace, depths

TIERS = ("gpu", "host", "disk")  # fastest first
TIER_TITLES = {"gpu": "GPU memory", "host": "Host memory", "disk": "NVMe"}
# The rest of a disk holds its index, and dead blocks in regions that are not yet reclaimed.
LIVE_SHARE = {"gpu": Fraction(1), "host": Fraction(1), "disk": Fraction(85, 100)}

_MAX_WORKERS = 4  # each holds a copy of the trace
_LEAST_IDS_FOR_WORKERS = 50_000  # a shorter replay ends before a process has started


@dataclass(frozen=True)
class Cache:
    """All that a replay depends on, so tiers that agree in it share one."""

    capacity_blocks: int
    policy: str
    target_tokens: int = 0
    write_blocks_per_day: int = 0


@dataclass(frozen=True)
class Tier:
    name: str
    size_bytes: int
    cache: Cache


@dataclass(frozen=True)
class TierRules:
    """How a tier of any size behaves."""

    name: str
    block_bytes: int
    policy: str
    target_tokens: int = 0
    write_budget_bytes: int = 0  # a day

    def of_size(self, size_bytes: int) -> Tier:
        blocks = size_bytes * LIVE_SHARE[self.name] // self.block_bytes
        budget_blocks = self.write_budget_bytes and max(1, self.write_budget_bytes // self.block_bytes)
        return Tier(self.name, size_bytes, Cache(blocks, self.policy, self.target_tokens, budget_blocks))

    def of_blocks(self, blocks: int) -> Tier:
        return self.of_size(-(-blocks * self.block_bytes // LIVE_SHARE[self.name]))


class Replays:
    """Replays of one trace. Each runs once, and several run side by side."""

    def __init__(self, trace: Trace, on_done: Callable[[int], None] = lambda count: None) -> None:
        self.trace = trace
        self._on_done = on_done
        self._results: dict[Cache, Replay] = {}
        self._pool: ProcessPoolExecutor | None = None

    @cached_property
    def reusable_blocks(self) -> Counts:
        """For each request, the full blocks that an earlier one had: its hit in a cache that never evicts."""
        blocks = np.diff(self.trace.starts)
        is_full = depths(blocks) < np.repeat(self.trace.full_blocks, blocks)
        _, first_uses = np.unique(self.trace.ids[is_full], return_index=True)
        requests = np.searchsorted(np.cumsum(self.trace.full_blocks), first_uses, side="right")
        return self.trace.full_blocks - np.bincount(requests, minlength=self.trace.requests)

    @cached_property
    def footprint_blocks(self) -> int:
        return int((self.trace.full_blocks - self.reusable_blocks).sum())

    def run(self, caches: Iterable[Cache]) -> None:
        missing = list(dict.fromkeys(cache for cache in map(self._plain, caches) if cache not in self._results))
        missing.sort(key=lambda cache: (cache.policy == "lru", cache.capacity_blocks))  # the slowest start first
        workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
        if len(missing) > 1 and workers > 1 and len(self.trace.ids) >= _LEAST_IDS_FOR_WORKERS:
            # Not forked, since the progress bar has a thread.
            context = multiprocessing.get_context("spawn")
            self._pool = self._pool or ProcessPoolExecutor(workers, context, _start_worker, (self.trace,))
            results: Iterable[Replay] = self._pool.map(_replay_in_worker, missing)
        else:
            results = (_replay(self.trace, cache) for cache in missing)
        try:
            for cache, result in zip(missing, results, strict=True):
                self._results[cache] = result
                self._on_done(1)
        except BrokenProcessPool as error:
            raise UCMError("a replay's process was killed, perhaps for lack of memory; use a shorter trace") from error

    def __getitem__(self, cache: Cache) -> Replay:
        self.run([cache])
        return self._results[self._plain(cache)]

    def _plain(self, cache: Cache) -> Cache:
        """Where nothing is evicted, all policies agree, and LRU is the quickest."""
        if cache.capacity_blocks < self.footprint_blocks:
            return cache
        plain = replace(cache, capacity_blocks=max(1, self.footprint_blocks))
        return plain if cache.write_blocks_per_day else replace(plain, policy="lru", target_tokens=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _replay(trace: Trace, cache: Cache) -> Replay:
    return replay(
        trace,
        cache.capacity_blocks,
        cache.policy,
        target_tokens=cache.target_tokens,
        write_blocks_per_day=cache.write_blocks_per_day,
    )


_worker_trace: Trace


def _start_worker(trace: Trace) -> None:
    global _worker_trace
    _worker_trace = trace
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _replay_in_worker(cache: Cache) -> Replay:
    return _replay(_worker_trace, cache)
