"""What a lookup found: where a hit may end, and which tier each block would come from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Bytes, Mask, leading


class Match(NamedTuple):
    tiers: Bytes  # [blocks]: a tier's bit, or 0 for a block that is not stored. A larger bit is a slower tier.
    ends: Mask  # [blocks + 1]: whether a hit can have this many blocks

    @classmethod
    def of(cls, tiers: Bytes, window_blocks: int) -> "Match":
        """For one layer group, which needs its last `window_blocks` blocks, or with 0 all of them."""
        if not window_blocks:
            ends = np.zeros(len(tiers) + 1, np.bool_)
            ends[: leading(tiers) + 1] = True
            return cls(tiers, ends)
        missing_before = np.concatenate([[0], np.cumsum(tiers == 0)])
        starts = np.maximum(0, np.arange(len(tiers) + 1) - window_blocks)
        return cls(tiers, missing_before == missing_before[starts])

    @classmethod
    def empty(cls) -> "Match":
        return cls.of(np.zeros(0, np.uint8), 0)

    @classmethod
    def common(cls, matches: Sequence["Match"]) -> "Match":
        """What all of them have. A block is as slow as its slowest part."""
        if len(matches) == 1:
            return matches[0]
        blocks = min(len(match.tiers) for match in matches)
        tiers = np.max([match.tiers[:blocks] for match in matches], axis=0)
        return cls(tiers, np.all([match.ends[: blocks + 1] for match in matches], axis=0))

    @property
    def blocks(self) -> int:
        """Of the longest hit."""
        return self.ends.tobytes().rindex(1)

    def between(self, start: int, stop: int) -> "Match":
        """For one who has the first `start` blocks, and takes none from `stop` on."""
        return Match(self.tiers[start:stop], np.concatenate([[True], self.ends[start + 1 : stop + 1]]))

    def coarsened(self, factor: int) -> "Match":
        """In blocks that are `factor` times as long."""
        blocks = len(self.tiers) // factor
        tiers = self.tiers[: blocks * factor].reshape(blocks, factor).max(axis=1)
        return Match(tiers, self.ends[::factor])
