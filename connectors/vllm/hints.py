"""Acts on what a request says of its own blocks: when they may go, and that they must stay or come back."""

import functools
import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable

from ucm.base.errors import UCMError
from ucm.base.workers import Workers
from ucm.connectors.vllm.saves import Saves
from ucm.connectors.vllm.shards import KeysByGroup, Shards
from ucm.connectors.vllm.tracked import Tracked
from ucm.connectors.vllm.wishes import Wishes

_log = logging.getLogger(__name__)

_MOST_WAITING_KEYS = 1 << 20  # of prefetches that are not due yet


class Hints:
    """Each waits for its request's saves, which bound their number."""

    def __init__(self, shards: Shards, saves: Saves, threads: Workers) -> None:
        self._shards = shards
        self._saves = saves
        self._threads = threads
        self._waiting: dict[str, Callable[[], None]] = {}
        self.prefetches = Prefetches(shards)

    def begin(self, tracked: Tracked) -> None:
        """For a request whose keys have just become known."""
        if tracked.wishes.prefetch and tracked.chain and not tracked.was_prefetched:
            tracked.was_prefetched = True
            self.prefetches.add(self._keys(tracked, tracked.request.num_prompt_tokens), 0)

    def end(self, tracked: Tracked) -> None:
        wishes, request = tracked.wishes, tracked.request
        if tracked.chain and (wishes.ttl_s or wishes.ended or wishes.pin_s or wishes.prefetch_in_s):
            keys, prompt_keys = self._keys(tracked, request.num_tokens), self._keys(tracked, request.num_prompt_tokens)
            self._waiting[request.request_id] = functools.partial(self._send, wishes, keys, prompt_keys)
            self.send_if_saved(request.request_id)

    def send_if_saved(self, request_id: str) -> None:
        if request_id in self._waiting and not self._saves.has_any_of(request_id):
            self._threads.start(self._waiting.pop(request_id))

    def _keys(self, tracked: Tracked, tokens: int) -> KeysByGroup:
        assert tracked.chain is not None
        end = min(tokens, tracked.chain.named_tokens) // self._shards.hit_tokens * self._shards.hit_tokens
        return self._shards.keys_of(tracked.chain, range(end))

    def _send(self, wishes: Wishes, keys: KeysByGroup, prompt_keys: KeysByGroup) -> None:
        try:
            if wishes.ttl_s or wishes.ended:
                self._shards.hint(keys, wishes.ttl_s or None, wishes.ended)
            if wishes.pin_s and not self._shards.pin_for(prompt_keys, wishes.pin_s):
                _log.warning("a request's prompt was not pinned whole: hint_share is used up, or the daemon is away")
            if wishes.prefetch_in_s:
                self.prefetches.add(keys, wishes.prefetch_in_s)
        except UCMError as error:
            _log.warning("a request's hint was ignored: %s", error)


class Prefetches:
    """On a thread of its own, since an idle engine takes no steps, and a slow disk must not hold up lookups."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._changed = threading.Condition()
        self._due: list[tuple[float, int, KeysByGroup]] = []  # a heap
        self._numbers = itertools.count()
        self._waiting_keys = 0
        self._is_closed = False
        threading.Thread(target=self._serve, name="ucm-prefetch", daemon=True).start()

    def add(self, keys: KeysByGroup, delay_s: float) -> None:
        with self._changed:
            if self._waiting_keys + _count(keys) > _MOST_WAITING_KEYS:
                _log.warning("a request's prefetch was ignored, since too many are waiting")
            elif _count(keys):
                self._waiting_keys += _count(keys)
                heapq.heappush(self._due, (time.monotonic() + delay_s, next(self._numbers), keys))
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _serve(self) -> None:
        while keys := self._next():
            try:
                self._shards.recall(keys)
            except UCMError as error:
                _log.warning("a request's prefetch failed: %s", error)

    def _next(self) -> KeysByGroup | None:
        with self._changed:
            while not self._is_closed:
                if self._due and self._due[0][0] <= time.monotonic():
                    keys = heapq.heappop(self._due)[2]
                    self._waiting_keys -= _count(keys)
                    return keys
                self._changed.wait(self._due[0][0] - time.monotonic() if self._due else None)
        return None


def _count(keys: KeysByGroup) -> int:
    return sum(map(len, keys.values()))
