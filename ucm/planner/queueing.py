"""Serves a trace on a fleet, step by step as vLLM does, with queues for the GPUs, links, drives and remote.

A step computes a token for each running answer, and spends the rest of its budget on prompts in their order of
arrival. A hit in host memory loads under its own prefill, as the connector has it; any other loads while its request
waits and others go on. Steps that are all alike are passed at once.
"""

import heapq
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from ucm.planner.deployment import Deployment
from ucm.planner.fleet import Routes
from ucm.planner.loads import Loads
from ucm.planner.traces.trace import Floats


class Times(NamedTuple):
    """For each request."""

    first_token_s: Floats  # from its arrival
    token_gap_s: Floats  # between its later tokens, on average; 0 if it has none


class _Request(NamedTuple):
    number: int
    arrival_s: float
    new_tokens: int
    token_s: float  # to compute one of them
    later_tokens: int  # of the answer
    decode_s: float
    own_bytes: float  # of KV, while it runs
    opening: int  # running requests that have the same one hold it once
    opening_bytes: float
    link_s: float
    disk_s: float
    remote_s: float
    latency_s: float
    may_overlap: bool


class _Queue:
    """A link, a host's drives or the remote: it serves one load at a time, at its whole speed."""

    def __init__(self) -> None:
        self._free_at_s = 0.0

    def done_at_s(self, now_s: float, seconds: float) -> float:
        if not seconds:
            return now_s
        self._free_at_s = max(self._free_at_s, now_s) + seconds
        return self._free_at_s


def alone(deployment: Deployment, loads: Loads) -> Times:
    """If each request had the whole fleet to itself."""
    speeds, layers = deployment.speeds, len(deployment.model.layers)
    steps = -(-loads.new_tokens // deployment.hardware.step_tokens)
    weights_s = speeds.weights_s[np.minimum(loads.new_tokens, len(speeds.weights_s) - 1)]
    compute_s = steps * speeds.step_s + np.maximum(steps * weights_s, _prefill_s(deployment, loads))
    load_s, first_step_s = np.max(list(loads.read_s.values()), axis=0) + loads.latency_s, compute_s / steps
    hidden_s = np.minimum(load_s, first_step_s) * (1 - 1 / layers) * _may_overlap(deployment, loads)
    gap_s = speeds.step_s + speeds.weights_s[:2][-1] + deployment.decode_s
    return Times(speeds.overhead_s + load_s + compute_s - hidden_s, gap_s * (deployment.trace.output_tokens > 1))


def served(deployment: Deployment, routes: Routes, loads: Loads, gpu_size: int) -> Times:
    """`gpu_size` is the room that running requests share with the prefix cache, or 0 if there is no such cache."""
    trace, fleet = deployment.trace, routes.fleet
    inboxes: list[list[_Request]] = [[] for _ in range(fleet.replicas)]
    for replica, request in zip(routes.replica.tolist(), _requests(deployment, loads, gpu_size > 0), strict=True):
        inboxes[replica].append(request)
    room_bytes = gpu_size or (deployment.free_gpu_bytes if deployment.free_gpu_bytes > 0 else math.inf)
    first_at_s, last_at_s = [0.0] * trace.requests, [0.0] * trace.requests
    drives, remote = [_Queue() for _ in range(fleet.hosts)], _Queue()
    replicas = [
        _Replica(deployment, inbox, room_bytes, drives[host], remote, first_at_s, last_at_s)
        for inbox, host in zip(inboxes, fleet.host_of_replica.tolist(), strict=True)
    ]
    clocks = [(0.0, number) for number in range(fleet.replicas)]  # the earliest goes first, since they share queues
    while clocks:
        number = clocks[0][1]
        if (now_s := replicas[number].advance()) < math.inf:
            heapq.heapreplace(clocks, (now_s, number))
        else:
            heapq.heappop(clocks)
    gap_s = np.subtract(last_at_s, first_at_s) / np.maximum(trace.output_tokens - 1, 1)
    return Times(np.array(first_at_s) - trace.arrival_s + deployment.speeds.overhead_s, gap_s)


def work_s(deployment: Deployment, loads: Loads) -> Floats:
    """What each request adds to its replica's steps, however many others share them."""
    return _prefill_s(deployment, loads) + deployment.decode_s * np.maximum(deployment.trace.output_tokens - 1, 0)


def _prefill_s(deployment: Deployment, loads: Loads) -> Floats:
    return deployment.speeds.start_s + deployment.attend_s + loads.prefill_s


def _may_overlap(deployment: Deployment, loads: Loads) -> np.ndarray:
    is_by_layer = not (deployment.traffic.has_states or deployment.engine.codec)
    return np.asarray(is_by_layer & (loads.read_s["disk"] + loads.read_s["remote"] == 0))


def _requests(deployment: Deployment, loads: Loads, shares_openings: bool) -> list[_Request]:
    trace = deployment.trace
    openings, opening_blocks = deployment.traffic.prompts.runs.openings
    tokens = trace.input_tokens + trace.output_tokens
    opening_bytes = shares_openings * opening_blocks * trace.block_tokens * deployment.lasting_bytes_per_token
    columns = (
        np.arange(trace.requests),
        trace.arrival_s,
        loads.new_tokens,
        _prefill_s(deployment, loads) / loads.new_tokens,
        np.maximum(trace.output_tokens - 1, 0),
        deployment.decode_s,
        deployment.live_bytes(tokens) - opening_bytes,
        openings,
        opening_bytes,
        *(loads.read_s[tier] for tier in ("host", "disk", "remote")),
        loads.latency_s,
        _may_overlap(deployment, loads),
    )
    return list(map(_Request._make, zip(*(column.tolist() for column in columns), strict=True)))


class _Replica:
    def __init__(
        self,
        deployment: Deployment,
        inbox: list[_Request],
        room_bytes: float,
        drives: _Queue,
        remote: _Queue,
        first_at_s: list[float],
        last_at_s: list[float],
    ) -> None:
        self._step_tokens = deployment.hardware.step_tokens
        self._most_requests = min(deployment.hardware.max_running_requests, self._step_tokens - 1)
        self._step_s, self._weights_s = deployment.speeds.step_s, deployment.speeds.weights_s.tolist()
        self._layers = len(deployment.model.layers)
        self._link, self._drives, self._remote = _Queue(), drives, remote
        self._first_at_s, self._last_at_s = first_at_s, last_at_s
        self._now_s, self._steps = 0.0, 0

        self._inbox = inbox[::-1]  # the next is last
        self._loading: list[tuple[float, _Request]] = []  # a heap, by when each load ends
        self._prompt: _Request  # the one that is being computed, while `_left_tokens` of it are left
        self._left_tokens = 0
        self._decoding: list[tuple[int, _Request]] = []  # a heap, by the step that ends each answer
        self._decode_s = 0.0  # their part of a step
        self._admitted, self._free_bytes, self._users = 0, room_bytes, Counter[int]()  # the last by opening
        self._layers_loaded_at_s = self._first_layer_s = 0.0  # of the loads under the next step

    def advance(self) -> float:
        """Takes one step, or several like ones, or waits for work. Gives the time then, or infinity at the end."""
        budget = self._step_tokens - len(self._decoding)
        if self._left_tokens > budget:
            steps = min((self._left_tokens - 1) // budget, self._steps_to_an_end())
            self._left_tokens -= steps * budget
            self._pass(steps, self._time_of_step(budget, budget * self._prompt.token_s))
        elif self._left_tokens or self._take_prompt():
            self._compute_prompts(budget)
        elif self._decoding:
            step_s = self._time_of_step(0, 0.0)
            quiet_steps = min((self._next_news_s() - self._now_s) / step_s, self._steps_to_an_end())
            self._pass(max(1, math.ceil(quiet_steps)), step_s)
        else:
            self._now_s = self._next_news_s()
        return self._now_s

    def _compute_prompts(self, budget: int) -> None:
        tokens, prefill_s, done = 0, 0.0, []
        while tokens < budget and (self._left_tokens or self._take_prompt()):
            taken = min(self._left_tokens, budget - tokens)
            tokens, prefill_s = tokens + taken, prefill_s + taken * self._prompt.token_s
            self._left_tokens -= taken
            if not self._left_tokens:
                done.append(self._prompt)
        step_s = self._time_of_step(tokens, prefill_s)
        if self._first_layer_s:  # the step waits for the first layer, and its last layer for the whole load
            step_s = max(step_s + self._first_layer_s, self._layers_loaded_at_s - self._now_s + step_s / self._layers)
            self._first_layer_s = 0.0
        self._pass(1, step_s)
        for request in done:
            self._first_at_s[request.number] = self._now_s
            if request.later_tokens:
                heapq.heappush(self._decoding, (self._steps + request.later_tokens, request))
                self._decode_s += request.decode_s
            else:
                self._end(request)

    def _take_prompt(self) -> bool:
        """Starts the loads of waiting requests, up to the first request that can be computed now."""
        if self._loading and self._loading[0][0] <= self._now_s:
            return self._begin(heapq.heappop(self._loading)[1])
        while self._inbox and self._inbox[-1].arrival_s <= self._now_s and self._admit(self._inbox[-1]):
            request = self._inbox.pop()
            if not request.link_s:
                return self._begin(request)
            crossed_at_s = self._link.done_at_s(self._now_s, request.link_s)
            step_s = min(request.new_tokens, self._step_tokens) * request.token_s
            if request.may_overlap and (self._admitted == 1 or request.link_s + request.latency_s <= step_s):
                self._layers_loaded_at_s = crossed_at_s + request.latency_s
                self._first_layer_s += (request.link_s + request.latency_s) / self._layers
                return self._begin(request)
            read_at_s = self._drives.done_at_s(self._now_s, request.disk_s)
            fetched_at_s = self._remote.done_at_s(self._now_s, request.remote_s)
            heapq.heappush(self._loading, (max(crossed_at_s, read_at_s, fetched_at_s) + request.latency_s, request))
        return False

    def _begin(self, request: _Request) -> bool:
        self._prompt, self._left_tokens = request, request.new_tokens
        return True

    def _admit(self, request: _Request) -> bool:
        """A request that is larger than the whole room runs alone."""
        size_bytes = request.own_bytes + (0 if self._users[request.opening] else request.opening_bytes)
        if self._admitted and (size_bytes > self._free_bytes or self._admitted >= self._most_requests):
            return False
        self._admitted += 1
        self._free_bytes -= size_bytes
        self._users[request.opening] += 1
        return True

    def _end(self, request: _Request) -> None:
        self._last_at_s[request.number] = self._now_s
        self._admitted -= 1
        self._users[request.opening] -= 1
        self._free_bytes += request.own_bytes + (0 if self._users[request.opening] else request.opening_bytes)

    def _pass(self, steps: int, step_s: float) -> None:
        self._now_s += steps * step_s
        self._steps += steps
        while self._decoding and self._decoding[0][0] <= self._steps:
            request = heapq.heappop(self._decoding)[1]
            self._decode_s -= request.decode_s
            self._end(request)

    def _time_of_step(self, prompt_tokens: int, prefill_s: float) -> float:
        weights_s = self._weights_s[min(prompt_tokens + len(self._decoding), len(self._weights_s) - 1)]
        return float(self._step_s + max(weights_s, prefill_s) + self._decode_s)

    def _steps_to_an_end(self) -> int:
        return self._decoding[0][0] - self._steps if self._decoding else 1 << 62

    def _next_news_s(self) -> float:
        """When a load ends or a request arrives. One that has arrived is waiting for room."""
        at_s = self._loading[0][0] if self._loading else math.inf
        if self._inbox and self._inbox[-1].arrival_s > self._now_s:
            return min(at_s, self._inbox[-1].arrival_s)
        return at_s
