"""Tail-optimized LRU: a conversation needs only enough of its start for its next turn to meet the TTFT target."""

import math
from collections import deque

import numpy as np

from ucm.base.arrays import NO_ROW, Int64s, Rows, leading
from ucm.eviction.notes import Notes
from ucm.eviction.policy import Marks, Policy, Request, Tuning

_SPARE, _NEEDED = 0, 1  # levels
_RECENT_REQUESTS = 1024
_REVISE_EVERY = 64
_OWN_TARGET_PERCENTILE = 80


class TailLRU(Policy):
    """It gives up hits for a shorter tail. With no target, it aims at what most recent requests had to compute."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._notes = Notes()
        self._requests = 0
        self._uncached: deque[int] = deque(maxlen=_RECENT_REQUESTS)  # tokens of each request
        self._growths: deque[int] = deque(maxlen=_RECENT_REQUESTS)  # the same, of those that go on a conversation
        self._spare_tokens = 0.0  # at the end of each prompt

    def request(self, request: Request) -> None:
        is_here, blocks, block_tokens = request.rows != NO_ROW, len(request.rows), max(1, request.block_tokens)
        hit_blocks = leading(is_here)
        self._observe((blocks - hit_blocks) * block_tokens, goes_on=2 * hit_blocks > blocks)
        is_needed = np.arange(blocks) < blocks - math.floor(self._spare_tokens / block_tokens)
        self._set_levels(request.rows[is_here & is_needed], _NEEDED)  # and stays so, if another prompt could spare it
        self._notes.write(request.marks[~is_here], is_needed[~is_here].astype(np.int64))

    def _first_levels(self, rows: Rows, parents: Rows, marks: Marks) -> Int64s:
        is_behind_spare = self.leaves.ranks[parents[0]] and self._levels(parents[:1])[0] == _SPARE
        return self._notes.read(marks, _SPARE if is_behind_spare else _NEEDED)

    def _observe(self, uncached_tokens: int, goes_on: bool) -> None:
        self._uncached.append(uncached_tokens)
        if goes_on:
            self._growths.append(uncached_tokens)
        if self._requests % _REVISE_EVERY == 0:
            target_tokens = self.tuning.target_tokens or np.percentile(self._uncached, _OWN_TARGET_PERCENTILE)
            # A low quantile, since what was trimmed from a conversation looks like growth too.
            self._spare_tokens = max(0.0, float(target_tokens - np.percentile(self._growths or [0], 25)))
        self._requests += 1
