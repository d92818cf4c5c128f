"""Replays a trace through one tier, under the store's own policy code."""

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
from ucm.planner.traces import Trace

POLICY_NAMES = (*POLICIES, "optimum")

_BLOCK_BYTES = 1 << 20  # any size will do, as long as a sample's weights can be whole bytes


@dataclass
class Replay:
    hit_blocks: NDArray[np.int32]  # for each request
    written_blocks: int = 0
    refused_blocks: int = 0  # by the write budget
    switches: list[tuple[int, str]] = field(default_factory=list)  # of `auto`: at which request, and to what


def policy_named(text: str) -> str:
    return parse_policy("policy", text, POLICY_NAMES)


def replay(
    trace: Trace, capacity_blocks: int, policy: str, *, target_tokens: int = 0, write_blocks_per_day: float = 0
) -> Replay:
    """Each request is looked up, and its full blocks are then saved."""
    result, tuning = (
        Replay(np.zeros(len(trace.full_blocks), np.int32)),
        Tuning(capacity_blocks * _BLOCK_BYTES, target_tokens),
    )
    cache = KeyCache(chooser := _new_policy(policy_named(policy), tuning), tuning.capacity_bytes)
    budget = WriteBudget(write_blocks_per_day * _BLOCK_BYTES) if write_blocks_per_day else None
    all_marks, next_requests = (
        _marks_by_id(trace)[trace.ids],
        next_requests_of(trace) if isinstance(chooser, Optimum) else None,
    )
    bounds = zip(trace.starts.tolist(), trace.full_blocks.tolist(), trace.arrival_s.tolist(), strict=False)
    for number, (start, count, arrival_s) in enumerate(bounds):
        if not count or not capacity_blocks:
            continue
        rows = cache.find(marks := all_marks[start : start + count])
        result.hit_blocks[number] = hit = hit_blocks(rows)
        chooser.request(Request(marks, rows, _BLOCK_BYTES, trace.block_tokens))
        if budget:
            budget.request(marks, _BLOCK_BYTES)
            admitted = hit + budget.admit(marks[hit:], _BLOCK_BYTES, arrival_s)
            result.refused_blocks += count - admitted
            marks, rows = marks[:admitted], rows[:admitted]
        if next_requests is None:
            result.written_blocks += cache.save(marks, rows, _BLOCK_BYTES)
        else:
            result.written_blocks += _save_what_pays(cache, marks, rows, next_requests[start : start + len(rows)])
        if isinstance(chooser, Auto) and chooser.switches > len(result.switches):
            result.switches.append((number, chooser.leader))
    return result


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
    cache.make_room(0, set())
    return int(np.count_nonzero(cache.find(marks[new])))


def _marks_by_id(trace: Trace) -> Marks:
    keys = np.zeros((trace.distinct_blocks + 1, 4), np.uint64)
    keys[:, 0] = np.arange(len(keys))
    return marks_of(keys)


def next_requests_of(trace: Trace) -> Int64s:
    """For each id in the trace, the next request that has it as a full block, or one past the last."""
    never = len(trace.full_blocks)
    requests = np.repeat(np.arange(never), np.diff(trace.starts))
    places = np.flatnonzero(np.arange(len(requests)) - trace.starts[requests] < trace.full_blocks[requests])
    places = places[np.argsort(trace.ids[places], kind="stable")]
    following = np.full(len(requests), never)
    following[places[:-1]] = np.where(trace.ids[places[1:]] == trace.ids[places[:-1]], requests[places[1:]], never)
    return following
