"""KV events for routers. A thread makes and publishes them, so they cost a step little and need none."""

import logging
import threading
import time
from collections import deque
from typing import Any

from vllm import envs
from vllm.distributed.kv_events import KVEventBatch
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from ucm.base.errors import StoreClosedError
from ucm.base.keys import digest_of
from ucm.base.sizes import MIB
from ucm.base.spec import KVSpec
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.ledger import Ledger
from ucm.connectors.vllm.listings import Span
from ucm.connectors.vllm.messages import Blocks, SaveJob
from ucm.connectors.vllm.shards import Shards
from ucm.daemon.client.catalog import DaemonAwayError
from ucm.daemon.client.source import DaemonSource

_log = logging.getLogger(__name__)

MAX_LISTED_BYTES = 256 * MIB  # beyond it, the longest unused blocks are announced as removed

_TICK_S = 0.1
_AWAY_S = 1.0
_MAX_WAITING_SPANS = 1 << 14
_EVENTS_PER_BATCH = 64
_REMOTE_BLOCKS_PER_CHECK = 1024
_REMOTE_CHECK_S = 1.0
_TOPIC_BYTES = 8

_Weights = tuple[bytes, ...]


class Events:
    """The scheduler calls the public methods, which only leave word for the thread."""

    def __init__(self, engine: Scheduler, shards: Shards, chain_spec: KVSpec) -> None:
        manager, runtime = engine.kv_cache_manager, shards.views[0][1].runtime
        self._engine = engine
        self._pool = manager.block_pool
        self._chain_spec = chain_spec
        self._catalog = next(source for source in runtime.sources if isinstance(source, DaemonSource)).catalog()
        # vLLM has no hash for a block that is smaller than those which it hashes.
        self._block_tokens = {
            n: size for n, size in shards.block_tokens.items() if not size % self._pool.hash_block_size
        }
        self._ledgers = {}
        for group in self._block_tokens:
            views = [view for its_group, view in shards.views if its_group == group]
            limit_bytes = MAX_LISTED_BYTES // len(self._block_tokens)
            self._ledgers[group] = Ledger(group, views, manager, self._catalog, self._send, limit_bytes)
        # The scheduler writes these.
        self._spans: deque[tuple[_Weights, Span]] = deque(maxlen=_MAX_WAITING_SPANS)
        self._weights: _Weights = ()
        self._prefix_cache = self._pool.cached_block_hash_to_block
        self._clears = self._published_clears = 0
        self._publishing = threading.Lock()
        self._closed = threading.Event()
        # And the thread these.
        self._listed_weights: _Weights = ()
        self._repaired_clears = 0
        self._must_check_all = False
        self._remote_checked_at = 0.0
        self._unsent: list[Any] = []
        threading.Thread(target=self._run, name="ucm-events", daemon=True).start()

    def prepare(self, request: Request, groups: dict[int, Blocks], end_token: int) -> list[Span]:
        """For a save that ends at this token."""
        return [Span(request, n, blocks.keys, end_token) for n, blocks in groups.items() if n in self._ledgers]

    def announce(self, spans: list[Span], job: SaveJob) -> None:
        self._spans.extend((job.origin.base if job.origin else self._weights, span) for span in spans)

    def recall(self, request: Request, chain: Chain, end_token: int) -> None:
        """For a request that has ended. Its hit may have been of blocks that this engine never saved."""
        for group, size in self._block_tokens.items():
            if keys := chain.keys(end_token, size):
                self._spans.append((chain.origin.base, Span(request, group, keys, len(keys) * size)))

    def keep_to(self, weights: _Weights) -> None:
        """The blocks of other weights may still be stored, but this engine does not hit them."""
        self._weights = weights

    def take(self) -> list[Any]:
        """vLLM calls this just before it publishes a step's events, and gets none.

        After a reset it publishes AllBlocksCleared, on which routers forget every tier. So the thread is silent from
        this call to the next, and then repeats all.
        """
        self._published_clears = self._clears
        if self._pool.cached_block_hash_to_block is not self._prefix_cache:
            self._prefix_cache = self._pool.cached_block_hash_to_block
            with self._publishing:
                self._clears += 1
        return []

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_TICK_S):
            try:
                if self._weights and self._clears == self._published_clears:
                    self._tick(self._published_clears)
            except StoreClosedError:
                return
            except Exception:
                _log.exception("KV events were lost")

    def _tick(self, clears: int) -> None:
        # First, so that the weights are at least as new as any of the spans.
        spans = [self._spans.popleft() for _ in range(len(self._spans))]
        if (weights := self._weights) != self._listed_weights:
            self._turn_to(weights)
        if clears != self._repaired_clears:
            self._unsent, self._repaired_clears = [], clears
            for ledger in self._ledgers.values():
                ledger.repeat_all()
        try:
            self._follow_store([span for its_weights, span in spans if its_weights == weights])
        except DaemonAwayError:
            for ledger in self._ledgers.values():
                ledger.withdraw_all()
            self._publish()
            self._closed.wait(_AWAY_S)
        self._publish()

    def _turn_to(self, weights: _Weights) -> None:
        self._listed_weights, self._must_check_all = weights, True
        for group, ledger in self._ledgers.items():
            hashing = f"listing-1 {group} {self._pool.hash_block_size} {envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES}"
            topic = digest_of(hashing.encode(), kv_cache_utils.NONE_HASH, self._chain_spec.namespace, *weights)
            ledger.turn_to(topic[:_TOPIC_BYTES])

    def _follow_store(self, spans: list[Span]) -> None:
        marks = self._catalog.changes()
        checks_all, self._must_check_all = self._must_check_all, False
        for ledger in self._ledgers.values():
            if checks_all or marks is None:
                ledger.check_all()
            else:
                ledger.check_marked(marks)
        for span in spans:
            self._ledgers[span.group].learn(span)
        if checks_remote := time.monotonic() > self._remote_checked_at + _REMOTE_CHECK_S:
            self._remote_checked_at = time.monotonic()
        for ledger in self._ledgers.values():
            if checks_remote:
                ledger.check_remote(_REMOTE_BLOCKS_PER_CHECK)
            ledger.trim()
            ledger.write_notes()

    def _send(self, event: Any) -> None:
        self._unsent.append(event)
        if len(self._unsent) >= _EVENTS_PER_BATCH:
            self._publish()

    def _publish(self) -> None:
        """The publisher has a queue, which any thread may add to."""
        events, self._unsent = self._unsent, []
        with self._publishing:
            if events and self._clears == self._repaired_clears and not self._closed.is_set():
                self._engine.kv_event_publisher.publish(KVEventBatch(time.time(), events))
