"""Each request as the chain of full blocks that it leaves in a cache."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ucm.planner.traces.trace import Counts, Trace, depths


@dataclass(frozen=True, eq=False)
class Runs:
    """A run is a stretch of blocks that only ever come together. Request r has `ids[starts[r] : starts[r + 1]]`."""

    ids: Counts  # from 0
    starts: Counts
    blocks: Counts  # by id

    @cached_property
    def openings(self) -> tuple[Counts, Counts]:
        """For each request, its last run after which prompts go three or more ways, or -1; and the blocks up to there.

        That is a system prompt or a document, which running requests share, and not a conversation's history.
        """
        counts = np.diff(self.starts)
        requests, places = np.repeat(np.arange(len(counts)), counts), np.flatnonzero(depths(counts) > 0)
        parents = np.full(len(self.blocks), -1)
        parents[self.ids[places]] = self.ids[places - 1]
        branches = np.bincount(parents[parents >= 0], minlength=len(self.blocks))
        forks = np.flatnonzero(branches[self.ids] >= 3)
        last_forks = np.full(len(counts), -1)
        np.maximum.at(last_forks, requests[forks], forks)
        blocks_before = np.append(0, np.cumsum(self.blocks[self.ids]))
        blocks = np.where(last_forks < 0, 0, blocks_before[last_forks + 1] - blocks_before[self.starts[:-1]])
        return np.append(self.ids, -1)[last_forks], blocks


@dataclass(frozen=True, eq=False)
class Chains:
    """Request r has the blocks `ids[starts[r] : starts[r + 1]]`: those of its prompt, and perhaps of its answer."""

    trace: Trace
    ids: NDArray[np.int32]
    starts: Counts
    passing_blocks: Counts  # of each answer: they are written, but are the first to be evicted and never hit

    @classmethod
    def of_prompts(cls, trace: Trace, passing_blocks: Counts | None = None) -> "Chains":
        counts = trace.full_blocks
        ids = trace.ids[np.repeat(trace.starts[:-1], counts) + depths(counts)]
        passing_blocks = np.zeros_like(counts) if passing_blocks is None else passing_blocks
        return cls(trace, ids, np.append(0, np.cumsum(counts)), passing_blocks)

    @cached_property
    def reusable_blocks(self) -> Counts:
        """For each prompt, its hit in a cache that never evicts."""
        _, first_uses = np.unique(self.ids, return_index=True)
        requests = np.searchsorted(self.starts[1:], first_uses, side="right")
        seen_before = np.diff(self.starts) - np.bincount(requests, minlength=self.trace.requests)
        return np.minimum(seen_before, self.trace.full_blocks)

    @cached_property
    def footprint_blocks(self) -> int:
        return int(np.count_nonzero(np.bincount(self.ids)))

    @cached_property
    def runs(self) -> Runs:
        uses = np.bincount(self.ids)[self.ids]
        is_last = np.diff(uses, append=0) != 0
        is_last[self.starts[self.starts > 0] - 1] = True
        ends = np.flatnonzero(is_last)
        _, first_places, ids = np.unique(self.ids[ends], return_index=True, return_inverse=True)
        return Runs(ids, np.searchsorted(ends, self.starts), np.diff(ends, prepend=-1)[first_places])
