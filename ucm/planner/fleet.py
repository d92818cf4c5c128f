"""Replicas on hosts, and the router in front of them."""

from dataclasses import dataclass

import numpy as np

from ucm.planner.deployment import Deployment
from ucm.planner.replay import Owners
from ucm.planner.traces.trace import Counts

_STORE_WORTH = 0.9  # of a hit in the host's tiers, against one in the replica's GPUs
_REQUESTS_AHEAD_PER_PREFILL = 16  # a replica that has had so many more than another counts as one prefill later


@dataclass(frozen=True)
class Fleet:
    replicas: int
    hosts: int
    gpus: int
    routing: str

    @classmethod
    def of(cls, deployment: Deployment, replicas: int) -> "Fleet":
        hosts = -(-replicas // deployment.replicas_per_host)
        return cls(replicas, hosts, replicas * deployment.tp, deployment.hardware.routing)

    @property
    def host_of_replica(self) -> Counts:
        return np.arange(self.replicas) * self.hosts // self.replicas

    def copies(self, tier: str) -> int:
        return {"gpu": self.replicas, "host": self.hosts, "disk": self.hosts, "remote": 1}[tier]


class Routes:
    """Where each request goes. `gpu_blocks` is the size of a replica's own cache, and `host_blocks` of its host's."""

    def __init__(self, deployment: Deployment, fleet: Fleet, gpu_blocks: int, host_blocks: int) -> None:
        self.fleet = fleet
        if fleet.routing == "round-robin" or fleet.replicas == 1:
            self.replica = np.arange(deployment.trace.requests) % fleet.replicas
        else:
            self.replica = _by_prefix(deployment, fleet, gpu_blocks, host_blocks)
        self.host = fleet.host_of_replica[self.replica]
        self._by_replica, self._by_host = Owners(self.replica), Owners(self.host)

    def owners(self, tier: str) -> Owners | None:
        if self.fleet.copies(tier) == 1:
            return None
        return self._by_replica if tier == "gpu" else self._by_host


class _Memory:
    """What a router takes each of several caches to hold."""

    def __init__(self, runs: int, caches: int, capacity_blocks: int) -> None:
        self._capacity_blocks = capacity_blocks
        self._sent_blocks = np.zeros(caches, np.int64)  # that were new to each
        self._kept_until = np.zeros((runs, caches), np.int64)  # by that count

    def hits(self, runs: Counts, lengths: Counts) -> Counts:
        blocks: Counts = lengths.dot(self._kept_until.take(runs, axis=0) > self._sent_blocks)
        return blocks

    def note(self, runs: Counts, cache: int, new_blocks: int) -> None:
        self._sent_blocks[cache] += new_blocks
        self._kept_until[runs, cache] = self._sent_blocks[cache] + self._capacity_blocks


def _by_prefix(deployment: Deployment, fleet: Fleet, gpu_blocks: int, host_blocks: int) -> Counts:
    """Each request goes where the router expects its first token soonest. Like real ones, it knows only what it has
    sent where: it takes each replica and each host to have the latest blocks of that."""
    trace, runs, host_of = deployment.trace, deployment.traffic.prompts.runs, fleet.host_of_replica
    saved_s = deployment.speeds.prefill_s(np.arange(trace.full_blocks.max() + 1) * trace.block_tokens)
    host_saved_s = _STORE_WORTH * saved_s
    work_s = deployment.cold_s + deployment.decode_s * trace.output_tokens
    ahead_s = float(deployment.cold_s.mean()) / _REQUESTS_AHEAD_PER_PREFILL
    filled_blocks = trace.full_blocks + deployment.traffic.answer_blocks

    gpus = _Memory(len(runs.blocks), fleet.replicas, gpu_blocks)
    hosts = _Memory(len(runs.blocks), fleet.hosts, host_blocks)
    free_at_s, handicap_s = np.zeros(fleet.replicas), np.zeros(fleet.replicas)
    run_blocks, chosen = runs.blocks[runs.ids], []
    columns = runs.starts[:-1], runs.starts[1:], trace.arrival_s, work_s, filled_blocks
    for start, end, now_s, cold_s, blocks in zip(*(column.tolist() for column in columns), strict=True):
        path, lengths = runs.ids[start:end], run_blocks[start:end]
        in_gpu = gpus.hits(path, lengths)
        gain_s = saved_s[in_gpu]
        if host_blocks:
            on_host = hosts.hits(path, lengths)
            gain_s = np.maximum(gain_s, host_saved_s[on_host][host_of])
        replica = int((np.maximum(free_at_s, now_s) + handicap_s - gain_s).argmin())
        free_at_s[replica] = max(free_at_s[replica], now_s) + cold_s - gain_s[replica]
        handicap_s[replica] += ahead_s
        gpus.note(path, replica, blocks - in_gpu[replica])
        if host_blocks:
            hosts.note(path, host_of[replica], blocks - on_host[host_of[replica]])
        chosen.append(replica)
    return np.array(chosen)
