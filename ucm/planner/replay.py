"""Replays a trace through one tier, under the store's own policy code."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ucm.base.arrays import NO_ROW, Int64s
from ucm.base.policy_names import parse_policy
from ucm.eviction import POLICIES
from ucm.eviction.admission import WriteBudget
from ucm.eviction.auto import Auto
from ucm.eviction.key_cache import KeyCache, hit_blocks
from ucm.eviction.optimum import Optimum
from ucm.eviction.policy import Marks, Policy, Request, Tuning, marks_of
from ucm.planner.chains import Chains
from ucm.planner.traces.trace import Counts, Trace, depths

POLICY_NAMES = (*POLICIES, "optimum")

_BLOCK_BYTES = 1 << 20  # any size will do, as long as a sample's weights can be whole bytes


@dataclass(frozen=True, eq=False)
class Owners:
    """Which copy of a tier, such as which host's, each request meets."""

    of_request: Counts


@dataclass(frozen=True)
class Cache:
    """All that a replay depends on, so tiers that agree in it share one."""

    capacity_blocks: int
    policy: str
    target_tokens: int = 0
    write_blocks_per_day: float = 0
    is_in_engine: bool = False  # there, answers are kept as prompts are
    owners: Owners | None = None  # None if there is one copy

    @property
    def is_plain_lru(self) -> bool:
        return self.policy == "lru" and not self.write_blocks_per_day


@dataclass
class Replay:
    hit_blocks: NDArray[np.int32]  # for each request
    written_blocks: NDArray[np.int32]  # likewise
    refused_blocks: int = 0  # by the write budget
    switches: list[tuple[int, str]] = field(default_factory=list)  # of `auto`: at which request, and to what


def policy_named(text: str) -> str:
    return parse_policy("policy", text, POLICY_NAMES)


def replay(
    trace: Trace, capacity_blocks: int, policy: str, *, target_tokens: int = 0, write_blocks_per_day: float = 0
) -> Replay:
    """Of the prompts alone. Each is looked up, and its full blocks are then saved."""
    cache = Cache(capacity_blocks, policy_named(policy), target_tokens, write_blocks_per_day)
    return replay_chains(Chains.of_prompts(trace), cache)


def replay_chains(chains: Chains, cache: Cache) -> Replay:
    """Plain LRU takes a shorter way to the same result."""
    count = chains.trace.requests
    result = Replay(np.zeros(count, np.int32), np.zeros(count, np.int32))
    owners = cache.owners.of_request if cache.owners else np.zeros(count, np.int64)
    for owner in np.unique(owners) if cache.capacity_blocks else ():
        requests = np.flatnonzero(owners == owner)
        if cache.is_plain_lru:
            _replay_runs(chains, requests, cache.capacity_blocks, result)
        else:
            _replay_blocks(chains, requests, cache, result)
    result.switches.sort()
    return result


def _replay_runs(chains: Chains, requests: Counts, capacity_blocks: int, result: Replay) -> None:
    runs = chains.runs
    lengths, held_blocks, found = runs.blocks.tolist(), 0, []
    held = OrderedDict[int, int]()  # each run's leading blocks, in the order in which they will go
    ids = runs.ids.tolist()
    for start, end in zip(runs.starts[requests].tolist(), runs.starts[requests + 1].tolist(), strict=True):
        hit = 0
        for run in reversed(ids[start:end]):
            hit += held.pop(run, 0)
            held[run] = lengths[run]
            held_blocks += lengths[run]
        held_blocks -= hit
        found.append(hit)
        while held_blocks > capacity_blocks:
            run, blocks = held.popitem(last=False)
            held_blocks -= blocks
            if held_blocks < capacity_blocks:
                held[run], held_blocks = capacity_blocks - held_blocks, capacity_blocks
                held.move_to_end(run, last=False)
    hits, saved = np.array(found), np.minimum(np.diff(chains.starts)[requests], capacity_blocks)
    result.hit_blocks[requests] = np.minimum(hits, chains.trace.full_blocks[requests])
    result.written_blocks[requests] = saved - hits + chains.passing_blocks[requests]


def _replay_blocks(chains: Chains, requests: Counts, settings: Cache, result: Replay) -> None:
    trace, tuning = chains.trace, Tuning(settings.capacity_blocks * _BLOCK_BYTES, settings.target_tokens)
    cache = KeyCache(chooser := _new_policy(settings.policy, tuning), tuning.capacity_bytes)
    budget = WriteBudget(settings.write_blocks_per_day * _BLOCK_BYTES) if settings.write_blocks_per_day else None
    counts = np.diff(chains.starts)[requests]
    ids = chains.ids[np.repeat(chains.starts[requests], counts) + depths(counts)]
    all_marks, next_requests = _marks(ids), _next_requests(ids, counts) if isinstance(chooser, Optimum) else None
    end, switches = 0, 0
    columns = requests, counts, trace.full_blocks[requests], chains.passing_blocks[requests], trace.arrival_s[requests]
    for number, count, asked, passing, arrival_s in zip(*(column.tolist() for column in columns), strict=True):
        start, end = end, end + count
        rows = cache.find(marks := all_marks[start:end])
        stored = hit_blocks(rows)
        result.hit_blocks[number] = min(stored, asked)
        if asked:
            chooser.request(Request(marks[:asked], rows[:asked], _BLOCK_BYTES, trace.block_tokens))
        if budget and count + passing:
            budget.request(marks[:asked], _BLOCK_BYTES)
            offered = np.append(marks[stored:], np.zeros(passing, np.uint64))
            admitted = stored + budget.admit(offered, _BLOCK_BYTES, arrival_s)
            result.refused_blocks += count + passing - admitted
            marks, rows, passing = marks[:admitted], rows[:admitted], max(0, admitted - count)
        if next_requests is None:
            written = cache.save(marks, rows, _BLOCK_BYTES)
        else:
            written = _save_what_pays(cache, marks, rows, next_requests[start : start + len(rows)])
        result.written_blocks[number] = written + passing
        if isinstance(chooser, Auto) and chooser.switches > switches:
            switches = chooser.switches
            result.switches.append((number, chooser.leader))


def _new_policy(name: str, tuning: Tuning) -> Policy:
    if name == "auto":
        return Auto(tuning, sizes_too=False)
    return Optimum(tuning) if name == "optimum" else POLICIES[name](tuning)


def _save_what_pays(cache: KeyCache, marks: Marks, rows: NDArray[np.int32], next_requests: Int64s) -> int:
    assert isinstance(cache.policy, Optimum)
    new, capacity_bytes = rows == NO_ROW, cache.capacity_bytes
    cache.capacity_bytes += len(marks) * _BLOCK_BYTES
    cache.save(marks, rows, _BLOCK_BYTES)
    cache.policy.foresee(rows, next_requests)
    cache.capacity_bytes = capacity_bytes
    cache.make_room(0, rows[:0])
    return int(np.count_nonzero(cache.find(marks[new])))


def _marks(ids: NDArray[np.int32]) -> Marks:
    keys = np.zeros((ids.max(initial=0) + 1, 4), np.uint64)
    keys[:, 0] = np.arange(len(keys))
    return marks_of(keys)[ids]


def next_requests_of(trace: Trace) -> Int64s:
    """For each id in the trace, the next request that has it as a full block, or one past the last."""
    following, counts = np.full(len(trace.ids), trace.requests), trace.full_blocks
    places = np.repeat(trace.starts[:-1], counts) + depths(counts)
    following[places] = _next_requests(trace.ids[places], counts)
    return following


def _next_requests(ids: NDArray[np.int32], counts: Counts) -> Int64s:
    requests, places = np.repeat(np.arange(len(counts)), counts), np.argsort(ids, kind="stable")
    following = np.full(len(ids), len(counts))
    following[places[:-1]] = np.where(ids[places[1:]] == ids[places[:-1]], requests[places[1:]], len(counts))
    return following
