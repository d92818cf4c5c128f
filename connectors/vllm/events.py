"""KV events for routers: blocks that this engine has saved, and those of them that have left the store since."""

import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

from ucm.base.workers import Workers
from ucm.connectors.vllm.messages import Blocks, SaveJob
from ucm.connectors.vllm.shards import Shards

MAX_ANNOUNCED_BLOCKS = 1 << 19  # beyond it, the oldest are announced as removed

_CHECK_EVERY_S = 0.1
_RUNS_PER_CHECK = 16


class _Run(NamedTuple):
    group: int
    keys: list[bytes]
    hashes: list[Any]


class Events:
    """It looks its blocks up again in turn, which sees evictions from every tier, and a daemon's death."""

    def __init__(self, shards: Shards, hash_tokens: int, has_disk: bool, threads: Workers) -> None:
        self._shards = shards
        self._hash_tokens = hash_tokens
        self._medium = MEDIUM_STORAGE if has_disk else MEDIUM_CPU
        self._threads = threads
        self._weights: tuple[bytes, ...] = ()
        self._ready: list[Any] = []
        self._announced: deque[_Run] = deque()
        self._announced_blocks = 0
        self._check: tuple[list[_Run], Future[list[list[int]]]] | None = None
        self._checked_at = 0.0

    def prepare(self, request: Request, groups: dict[int, Blocks], end_token: int) -> list[BlockStored]:
        """For a save that ends at this token. Blocks go by vLLM's own hashes."""
        events, lora = [], request.lora_request
        for group, blocks in groups.items():
            size = self._shards.block_tokens[group]
            start = end_token - len(blocks.keys) * size
            ends = range(start, end_token + 1, size)
            hashes = [self._hash_before(request, end) for end in ends]
            extras = [generate_block_hash_extra_keys(request, end - size, end, 0)[0] for end in ends[1:]]
            event = BlockStored(
                block_hashes=hashes[1:],
                parent_block_hash=hashes[0],
                token_ids=request.all_token_ids[start:end_token],
                block_size=size,
                lora_id=lora and lora.adapter_id,
                medium=self._medium,
                lora_name=lora and lora.name,
                extra_keys=to_event_extra_keys(extras),
                group_idx=group,
            )
            events.append(event)
        return events

    def announce(self, events: list[BlockStored], job: SaveJob) -> None:
        if job.origin and job.origin.base != self._weights:
            return
        self._ready += events
        for event in events:
            self._remember(_Run(event.group_idx, job.groups[event.group_idx].keys, event.block_hashes))
        while self._announced_blocks > MAX_ANNOUNCED_BLOCKS:
            self._withdraw(run := self._oldest(), range(len(run.keys)))

    def keep_to(self, weights: tuple[bytes, ...]) -> None:
        """The blocks of earlier weights are still stored, but this engine no longer hits them."""
        if weights == self._weights:
            return
        self._weights = weights
        runs, self._check = self._check[0] if self._check else [], None
        for run in [*runs, *(self._oldest() for _ in range(len(self._announced)))]:
            self._withdraw(run, range(len(run.keys)))

    def take(self) -> list[Any]:
        if self._check and self._check[1].done():
            (runs, missing), self._check = self._check, None
            for run, places in zip(runs, missing.result(), strict=True):
                self._withdraw(run, places)
        if not self._check and self._announced and time.monotonic() > self._checked_at + _CHECK_EVERY_S:
            runs = [self._oldest() for _ in range(min(_RUNS_PER_CHECK, len(self._announced)))]
            self._check = runs, self._threads.submit(lambda: [self._shards.missing(r.group, r.keys) for r in runs])
            self._checked_at = time.monotonic()
        ready, self._ready = self._ready, []
        return ready

    def _hash_before(self, request: Request, token: int) -> Any:
        return maybe_convert_block_hash(request.block_hashes[token // self._hash_tokens - 1]) if token else None

    def _remember(self, run: _Run) -> None:
        if run.keys:
            self._announced.append(run)
            self._announced_blocks += len(run.keys)

    def _oldest(self) -> _Run:
        self._announced_blocks -= len(self._announced[0].keys)
        return self._announced.popleft()

    def _withdraw(self, run: _Run, places: range | list[int]) -> None:
        if places:
            self._ready.append(BlockRemoved([run.hashes[n] for n in places], self._medium, run.group))
        kept = sorted(set(range(len(run.keys))) - set(places))
        self._remember(_Run(run.group, [run.keys[n] for n in kept], [run.hashes[n] for n in kept]))
