"""Why a prompt's tokens were computed, and not loaded."""

import enum
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ucm.base.arrays import Bytes, Tags
from ucm.base.keys import pack_tokens

_TOKEN_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIX_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


class Cause(enum.IntEnum):
    """The daemon's protocol has these numbers. 0 stands for a block that is stored."""

    NEVER_SEEN = 1
    OTHER_MODEL = 2
    EVICTED = 3
    EXPIRED = 4
    DAMAGED = 5
    STORE_AWAY = 6
    TOO_SHORT = 7
    CHEAPER_TO_COMPUTE = 8

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def counter(self) -> str:
        return f"missed_tokens_{self.label}"


class Wording(NamedTuple):
    """What some blocks' tokens are, whichever model reads them."""

    marks: Tags  # one for each block, of all tokens up to its end
    is_noted: bool = True  # so that another model's miss of the same tokens is known as that


def token_marks(token_ids: Any, block_tokens: int, owner: int) -> Tags:
    """A sum over the tokens, so blocks of any size have the same mark where they end together. It only counts."""
    tokens = np.frombuffer(pack_tokens(token_ids), np.uint32).astype(np.uint64)
    placed = tokens | np.arange(len(tokens), dtype=np.uint64) << np.uint64(32)
    sums = np.cumsum(_mixed(_mixed(placed + np.uint64(owner))))
    return sums[block_tokens - 1 :: block_tokens].copy()


def behind_gaps(causes: Bytes) -> Bytes:
    """For the blocks behind a hit. A stored one is of no use there, for the cause of the gap before it."""
    last_missing = np.maximum.accumulate(np.arange(len(causes)) * (causes != 0))
    filled: Bytes = np.maximum(causes[last_missing], np.uint8(Cause.NEVER_SEEN))
    return filled


def tokens_by_cause(causes: Bytes, block_tokens: int) -> Counter[Cause]:
    blocks = np.bincount(causes).tolist()
    return Counter({Cause(number): count * block_tokens for number, count in enumerate(blocks) if number and count})


def _mixed(words: Tags) -> Tags:
    words = words * _TOKEN_MULTIPLIER
    mixed: Tags = (words ^ words >> np.uint64(32)) * _MIX_MULTIPLIER
    return mixed
