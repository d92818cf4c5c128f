"""The replays of one trace. Each runs once, and slow ones run side by side."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Self

import numpy as np

from ucm.base.errors import UCMError
from ucm.planner.chains import Chains
from ucm.planner.replay import Cache, Replay, replay_chains
from ucm.planner.traffic import Traffic

_MAX_WORKERS = 4  # each holds a copy of the trace
_LEAST_IDS_FOR_WORKERS = 50_000  # a shorter replay ends before a process has started


class Replays:
    def __init__(self, traffic: Traffic, on_done: Callable[[int], None] = lambda count: None) -> None:
        self._traffic = traffic
        self._on_done = on_done
        self._results: dict[Cache, Replay] = {}
        self._pool: ProcessPoolExecutor | None = None

    def run(self, caches: Iterable[Cache]) -> None:
        missing = dict.fromkeys(cache for cache in map(self._plain, caches) if cache not in self._results)
        slow = sorted((cache for cache in missing if not cache.is_plain_lru), key=lambda cache: cache.capacity_blocks)
        workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
        if len(slow) > 1 and workers > 1 and len(self._traffic.trace.ids) >= _LEAST_IDS_FOR_WORKERS:
            self._run_in_workers(slow, workers)
        for cache in missing:
            if cache not in self._results:
                self._keep(cache, _replay(self._traffic, cache))

    def __getitem__(self, cache: Cache) -> Replay:
        self.run([cache])
        return self._results[self._plain(cache)]

    def _run_in_workers(self, caches: list[Cache], workers: int) -> None:
        context = multiprocessing.get_context("spawn")  # not forked, since the progress bar has a thread
        self._pool = self._pool or ProcessPoolExecutor(workers, context, _start_worker, (self._traffic,))
        try:
            for cache, result in zip(caches, self._pool.map(_replay_in_worker, caches), strict=True):
                self._keep(cache, result)
        except BrokenProcessPool as error:
            raise UCMError("a replay's process was killed, perhaps for lack of memory; use a shorter trace") from error

    def _keep(self, cache: Cache, result: Replay) -> None:
        self._results[cache] = result
        self._on_done(1)

    def footprint_blocks(self, cache: Cache) -> int:
        """What the fullest copy of a tier would hold if it never evicted."""
        chains = _chains(self._traffic, cache)
        if not cache.owners:
            return chains.footprint_blocks
        endless = Cache(chains.footprint_blocks, "lru", is_in_engine=cache.is_in_engine, owners=cache.owners)
        if endless not in self._results:
            self._keep(endless, _replay(self._traffic, endless))
        return int(
            np.bincount(cache.owners.of_request, self._results[endless].written_blocks - chains.passing_blocks).max()
        )

    def _plain(self, cache: Cache) -> Cache:
        """Where nothing is evicted, all policies agree, and LRU is the quickest."""
        if cache.is_plain_lru or cache.capacity_blocks < self.footprint_blocks(cache):
            return cache
        plain = replace(cache, capacity_blocks=max(1, _chains(self._traffic, cache).footprint_blocks))
        return plain if cache.write_blocks_per_day else replace(plain, policy="lru", target_tokens=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _chains(traffic: Traffic, cache: Cache) -> Chains:
    return traffic.in_engine if cache.is_in_engine else traffic.in_store


def _replay(traffic: Traffic, cache: Cache) -> Replay:
    return replay_chains(_chains(traffic, cache), cache)


_worker_traffic: Traffic


def _start_worker(traffic: Traffic) -> None:
    global _worker_traffic
    _worker_traffic = traffic
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _replay_in_worker(cache: Cache) -> Replay:
    return _replay(_worker_traffic, cache)
