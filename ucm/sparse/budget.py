"""How many blocks a step may read, and how many the pool holds. It knows no tensors and no clock."""

import math

from ucm.sparse.settings import Sparse

# Slots for each block of the budget. With more, keep=0.25 would hold over half of the bytes.
_POOL_FACTOR = 1.4
_LEAST_POOL_FACTOR = 1.15  # a pool is made anew, and empty, once the budget has grown this close to its size
_MOST_EXCESS = 1.5  # or once it is this much larger than needed

_SHRINK, _GROW, _GROW_BELOW = 0.8, 1.05, 0.9  # the controller for `step_s`


class Budget:
    def __init__(self, setting: Sparse, block_tokens: int, most_blocks: int) -> None:
        self._setting = setting
        self._block_tokens = block_tokens
        self._most_blocks = most_blocks
        self._forced = setting.sink_blocks + setting.recent_blocks
        self._paced = float(most_blocks)
        self._last = 0
        self.most_slots = most_blocks  # a memory cap lowers it

    @property
    def least_slots(self) -> int:
        """That a memory cap must leave room for."""
        return min(self._most_blocks, self._floor(self._fixed(self._most_blocks)))

    def blocks(self, stored: int, requests: int) -> int:
        """For a step over this many stored blocks, while this many requests are decoding."""
        paced = stored if stored * self._block_tokens < self._setting.dense_below else self._paced
        self._last = min(self._ceiling(stored, requests), int(max(paced, self._floor(self._fixed(stored)))))
        return self._last

    def slots(self, stored: int, requests: int, now: int) -> int:
        """The size for the pool, which is `now` unless that no longer suits."""
        ceiling = self._ceiling(stored, requests)
        wanted = min(self.most_slots, math.ceil(_POOL_FACTOR * ceiling))
        return now if min(wanted, math.ceil(_LEAST_POOL_FACTOR * ceiling)) <= now <= _MOST_EXCESS * wanted else wanted

    def observe_step(self, seconds: float) -> None:
        if (target_s := self._setting.step_s) is None:
            return
        if seconds > target_s:
            self._paced = self._last * _SHRINK
        elif seconds < _GROW_BELOW * target_s and self._paced < self._last + 1:
            self._paced = self._last * _GROW + 1

    def _fixed(self, stored: int) -> int:
        setting, size = self._setting, self._block_tokens
        if stored * size < setting.dense_below:
            return stored
        by_tokens = -(-setting.budget_tokens // size) if setting.budget_tokens else stored
        return min(stored, max(self._forced + 1, min(by_tokens, math.ceil(setting.kept_share * stored))))

    def _floor(self, fixed: int) -> int:
        return min(fixed, max(self._forced + 1, -(-self._setting.min_tokens // self._block_tokens)))

    def _ceiling(self, stored: int, requests: int) -> int:
        fixed = limit = self._fixed(stored)
        if stored > self.most_slots:
            limit = min(limit, int(self.most_slots / _LEAST_POOL_FACTOR))
        if self._setting.shared_tokens and stored * self._block_tokens >= self._setting.dense_below:
            limit = min(limit, self._setting.shared_tokens // max(1, requests) // self._block_tokens)
        return min(self.most_slots, max(limit, self._floor(fixed)))
