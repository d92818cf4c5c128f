"""Load or recompute: learns how fast each tier and the model's prefill are, and cuts a hit where it stops paying."""

import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ucm.base.arrays import Bytes
from ucm.store.match import Match

LEAST_PREFILL_TOKENS = 32  # a shorter pass measures overhead

_SAMPLES = 5
_START_S = 0.02  # of each load, which does not grow with its length and so says nothing about the tier
_TRUSTED_S = 1.0  # one load that takes less may have met a hiccup, so it takes two to mark a tier as slow
_LEAST_GAIN_S = 0.05  # estimates are rough, and a load leaves the model free for other requests
_RETRY_S = 30.0  # a tier that is avoided is tried again this often,
_RETRY_LOSS_S = 0.25  # with as much of a hit as would lose this much time


class CostModel:
    """For one model on one machine. What has not been measured yet is loaded. Threads may share it."""

    def __init__(self, block_tokens: int, load_when: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._block_tokens = block_tokens
        self._always_loads = load_when == "always"
        self._clock = clock
        self._lock = threading.Lock()
        self._loads: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))  # seconds a block
        self._loaded_at: dict[int, float] = {}
        self._block_s = np.zeros(256)  # by tier
        # Seconds a token, by the bit length of its position: attention makes later tokens dearer.
        self._prefills: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))

    def observe_prefill(self, position: int, tokens: int, seconds: float) -> None:
        """A forward pass over this many tokens, whose mean position is given."""
        if tokens >= LEAST_PREFILL_TOKENS:
            with self._lock:
                self._prefills[position.bit_length()].append(seconds / tokens)

    def observe_load(self, tiers: Bytes, seconds: float) -> None:
        """`tiers` is the match's, for the blocks that were loaded. The slowest answers for any surprise."""
        slowest = int(tiers.max(initial=0))
        with self._lock:
            own_s = max(0.0, seconds - _START_S - self._block_s[tiers[tiers != slowest]].sum())
            samples = self._loads[slowest]
            if self._is_stale(slowest):
                samples.clear()
            samples.append(own_s / max(1, int((tiers == slowest).sum())))
            self._loaded_at[slowest] = self._clock()
            typical_s, is_trusted = statistics.median_low(samples), len(samples) > 1 or own_s >= _TRUSTED_S
            self._block_s[slowest] = typical_s if is_trusted else min(typical_s, self._block_s[slowest])

    def blocks_to_load(self, match: Match, start_token: int = 0) -> int:
        """The hit that gives the first token soonest. Its first block is at `start_token`."""
        whole = match.blocks
        with self._lock:
            load_s = self._block_s[match.tiers[:whole]]
            if self._always_loads or not self._prefills or not load_s.any():
                return whole
            gains_s = np.concatenate([[0], np.cumsum(self._compute_s(start_token, whole) - load_s)])
            gains_s[~match.ends[: whole + 1]] = -np.inf
            best = int(gains_s.argmax())
            if gains_s[best] - gains_s[whole] < _LEAST_GAIN_S:
                return whole
            if not self._is_stale(int(match.tiers[best:whole].max())):
                return best
            later = best + 1 + np.flatnonzero(match.ends[best + 1 : whole + 1])
            return int(later[gains_s[later] >= gains_s[best] - _RETRY_LOSS_S].max(initial=later[0]))

    def prefill_s(self, start_token: int, tokens: int) -> float:
        """How long computing these tokens would take, or 0 if that has not been measured."""
        with self._lock:
            return float(self._compute_s(start_token, 1)[0]) * tokens / self._block_tokens if self._prefills else 0

    def _is_stale(self, tier: int) -> bool:
        return self._clock() - self._loaded_at.get(tier, -np.inf) > _RETRY_S

    def _compute_s(self, start_token: int, blocks: int) -> NDArray[np.float64]:
        """For each block, by the nearest position at or before it that was measured."""
        lengths = sorted(self._prefills)
        block_s = [statistics.median_high(self._prefills[length]) * self._block_tokens for length in lengths]
        positions = start_token + (np.arange(blocks) + 0.5) * self._block_tokens
        nearest = np.searchsorted(lengths, np.frexp(positions)[1], side="right") - 1
        return np.array(block_s, np.float64)[np.maximum(nearest, 0)]


class SharedClock:
    """Runs n times slower while n loads share the tiers, so that a crowd does not pass for a slow tier."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._loads = 0
        self._now_s = self._read_at = 0.0

    def join(self) -> float:
        return self._read(1)

    def leave(self) -> float:
        return self._read(-1)

    def _read(self, change: int) -> float:
        with self._lock:
            last_read_at, self._read_at = self._read_at, self._clock()
            self._now_s += (self._read_at - last_read_at) / self._loads if self._loads else 0
            self._loads += change
            return self._now_s
