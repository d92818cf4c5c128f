"""Chooses the hits that load under their own forward pass, and holds their blocks in host memory for that.

vLLM cannot take such a pass back, so the load must be unable to fail. Any other hit loads while its request waits.
"""

import contextlib
import statistics
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from ucm.base.arrays import Bytes
from ucm.base.workers import Workers
from ucm.connectors.vllm.arenas import ArenaRoll
from ucm.connectors.vllm.shards import HeldHit, KeysByGroup, Shards
from ucm.store.books.index import HOST
from ucm.store.cost import CostModel

_MAX_ATTEMPTS = 32  # each takes a connection to the daemon, and keeps host memory from others
_WAIT_S = 0.02  # a local daemon answers in well under this
_FORGET_S = 1.0  # vLLM asks in every step about the request that is next
_SAMPLES = 5


@dataclass
class _Attempt:
    keys: KeysByGroup
    future: "Future[HeldHit | None]"
    asked_at: float


class Overlap:
    def __init__(self, mode: str | None, shards: Shards, cost: CostModel, roll: ArenaRoll) -> None:
        self.roll = roll
        self.threads = Workers("hold", _MAX_ATTEMPTS, on_demand=True)
        self._mode = mode
        self._shards = shards
        self._cost = cost
        self._attempts: dict[str, _Attempt] = {}  # by request
        self._block_s: deque[float] = deque(maxlen=_SAMPLES)  # of loads from host memory

    def observe_load(self, tiers: Bytes, seconds: float) -> None:
        if tiers.max() == HOST:
            self._block_s.append(seconds / len(tiers))

    def is_wanted(self, tiers: Bytes, end_token: int, step_tokens: int, is_alone: bool) -> bool:
        """For a hit that ends at `end_token`, and whose request would compute `step_tokens` in the same step."""
        if self._mode != "auto":
            return self._mode == "layerwise"
        if tiers.max() > HOST:  # the copy to the GPU hides behind the read anyway
            return False
        if is_alone:
            return True
        # Others are in the same pass, so it must take no longer than it would without the load.
        compute_s = self._cost.prefill_s(end_token, step_tokens)
        return bool(self._block_s) and statistics.median(self._block_s) * len(tiers) <= compute_s

    def is_settled(self, request_id: str, keys: KeysByGroup, tiers: Bytes) -> bool:
        """Tries to hold the blocks. Once this is true, `held` says whether they are."""
        if (arena := self.roll.kept_arena()) is None:
            return False
        attempt = self._attempts.get(request_id)
        if attempt and (attempt.keys != keys or not arena):
            self.drop(request_id)
            attempt = None
        if not attempt:
            if not arena or len(self._attempts) == _MAX_ATTEMPTS:
                return True
            self._attempts[request_id] = attempt = self._attempt(keys, needs_fetch=tiers.max() > HOST)
        attempt.asked_at = time.monotonic()
        if not attempt.future.done():
            return False
        if (held := attempt.future.result()) and any(places.arena != arena for places in held.places.values()):
            self.drop(request_id)
        return True

    def held(self, request_id: str) -> HeldHit | None:
        attempt = self._attempts.get(request_id)
        return attempt.future.result() if attempt else None

    def hand_over(self, request_id: str) -> None:
        """Its load now has the hold."""
        del self._attempts[request_id]

    def drop(self, request_id: str) -> None:
        if attempt := self._attempts.pop(request_id, None):
            attempt.future.add_done_callback(_release)

    def drop_forgotten(self) -> None:
        for request_id, attempt in list(self._attempts.items()):
            if time.monotonic() > attempt.asked_at + _FORGET_S:
                self.drop(request_id)

    def _attempt(self, keys: KeysByGroup, needs_fetch: bool) -> _Attempt:
        def fetch_and_hold() -> HeldHit | None:
            if needs_fetch:
                self._shards.prefetch(keys)
            return self._shards.hold(keys)

        future = self.threads.submit(fetch_and_hold)
        if not needs_fetch and all(other.future.done() for other in self._attempts.values()):
            with contextlib.suppress(TimeoutError):
                future.exception(_WAIT_S)
        return _Attempt(keys, future, time.monotonic())


def _release(future: "Future[HeldHit | None]") -> None:
    if not future.exception() and (held := future.result()):
        held.hold.release(was_loaded=False)
