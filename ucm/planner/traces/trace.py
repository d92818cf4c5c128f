"""A trace in memory, and how one is put together from requests in any order."""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ucm.base.errors import InvalidArgumentError

MAX_BLOCK_IDS = 200_000_000
MAX_REQUESTS = 20_000_000
MAX_BLOCK_TOKENS = 1 << 20

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]
_Hashes = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class Trace:
    """Requests in order of arrival. Request r has the blocks `ids[starts[r] : starts[r + 1]]`."""

    block_tokens: int
    arrival_s: Floats  # the first is 0
    input_tokens: Counts
    output_tokens: Counts
    full_blocks: Counts  # those that can be stored: all but a partly filled last one
    starts: Counts
    ids: NDArray[np.int32]  # from 1 to distinct_blocks; each stands for its whole prefix
    distinct_blocks: int

    @property
    def requests(self) -> int:
        return len(self.arrival_s)

    @property
    def duration_s(self) -> float:
        return float(self.arrival_s[-1])


class TraceBuilder:
    def __init__(self) -> None:
        self._arrival_s = array("d")
        self._input_tokens = array("q")
        self._output_tokens = array("q")
        self._blocks = array("q")
        self._scopes = array("Q")
        self._ids = array("Q")

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def block_ids(self) -> int:
        return len(self._ids)

    def add(self, arrival_s: float, input_tokens: int, output_tokens: int, ids: "array[int]", scope: int = 0) -> None:
        """An id need only tell a block from others with the same prefix. Requests of two scopes share no blocks.

        `input_tokens` is 0 where it is not known.
        """
        check_size(len(self) + 1, self.block_ids + len(ids))
        self._arrival_s.append(arrival_s)
        self._input_tokens.append(input_tokens)
        self._output_tokens.append(output_tokens)
        self._blocks.append(len(ids))
        self._scopes.append(scope)
        self._ids.extend(ids)

    def has_only_lengths(self, block_tokens: int) -> bool:
        return not self._ids and max(self._input_tokens, default=0) >= block_tokens

    def share_that_fits(self, block_tokens: int) -> float:
        """Of the requests with a length, the share whose count of ids suits this block size."""
        tokens, blocks = np.asarray(self._input_tokens), np.asarray(self._blocks)
        fits = np.abs(tokens - blocks * block_tokens) < block_tokens
        return float(fits[tokens > 0].mean()) if tokens.any() else 1.0

    def build(self, block_tokens: int) -> Trace:
        if not len(self):
            raise InvalidArgumentError("the trace has no requests")
        if not self._ids:
            raise InvalidArgumentError(f"the trace has no request with a block of {block_tokens} tokens")
        blocks = np.asarray(self._blocks, dtype=np.int64)
        hashes = prefix_hashes(np.asarray(self._ids), blocks, np.asarray(self._scopes))
        # Numbered by hash and not by first use, so that the order of the requests does not change the ids.
        distinct, ranks = np.unique(hashes, return_inverse=True)
        order = np.argsort(self._arrival_s, kind="stable")
        first_places, blocks = _starts(blocks)[order], blocks[order]
        arrival_s, tokens = np.asarray(self._arrival_s)[order], np.asarray(self._input_tokens, dtype=np.int64)[order]
        ends_partly = ((blocks - 1) * block_tokens < tokens) & (tokens < blocks * block_tokens)
        full_blocks = blocks - ends_partly
        return Trace(
            block_tokens=block_tokens,
            arrival_s=(arrival_s - arrival_s[0]).round(6),  # a Unix time in a float is no finer
            input_tokens=np.maximum(tokens, full_blocks * block_tokens),
            output_tokens=np.asarray(self._output_tokens, dtype=np.int64)[order],
            full_blocks=full_blocks,
            starts=_starts(blocks),
            ids=ranks.astype(np.int32)[np.repeat(first_places, blocks) + depths(blocks)] + np.int32(1),
            distinct_blocks=len(distinct),
        )


def check_size(requests: int, block_ids: int) -> None:
    if requests > MAX_REQUESTS or block_ids > MAX_BLOCK_IDS:
        raise InvalidArgumentError(
            f"a trace may have {MAX_REQUESTS:,} requests and {MAX_BLOCK_IDS:,} block ids; use a part of this one"
        )


def check_pace(requests_per_s: float) -> None:
    if not 1e-6 <= requests_per_s <= 1e6:
        raise InvalidArgumentError(f"requests_per_s must be from 0.000001 to 1000000, not {requests_per_s}")


def as_array(ids: _Hashes) -> "array[int]":
    return array("Q", ids.tobytes())


def block_hashes(tokens: _Hashes, block_tokens: int) -> _Hashes:
    """One for the content of each full block."""
    blocks = tokens[: len(tokens) // block_tokens * block_tokens].reshape(-1, block_tokens)
    hashes: _Hashes = _mixed(blocks + _mixed(np.arange(block_tokens, dtype=np.uint64))).sum(axis=1)
    return hashes


def depths(blocks: Counts) -> Counts:
    """Each block's place in its request, given every request's count of blocks."""
    return np.arange(blocks.sum(), dtype=np.int64) - np.repeat(_starts(blocks)[:-1], blocks)


def _starts(blocks: Counts) -> Counts:
    return np.concatenate([[0], np.cumsum(blocks)]).astype(np.int64)


def prefix_hashes(ids: _Hashes, blocks: Counts, scopes: _Hashes) -> _Hashes:
    """The sum, modulo 2^64, of a hash of each (scope, depth, id) so far. Unlike a chain, a sum needs no loop."""
    places = _mixed(np.repeat(_mixed(scopes), blocks) + depths(blocks).astype(np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mixed(_mixed(ids) + _mixed(places)))])
    hashes: _Hashes = sums[1:] - np.repeat(sums[_starts(blocks)[:-1]], blocks)
    return hashes


def _mixed(values: _Hashes) -> _Hashes:
    """One step of SplitMix64."""
    mixed: _Hashes = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
