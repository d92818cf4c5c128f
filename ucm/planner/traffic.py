"""What a trace's requests leave in the engine's cache and in the store, answers and recurrent states included."""

from functools import cached_property

import numpy as np

from ucm.base.errors import InvalidArgumentError
from ucm.planner.chains import Chains
from ucm.planner.traces.trace import MAX_BLOCK_IDS, Counts, Trace, depths


class Traffic:
    """A trace names no answer's blocks. With `answers_return`, a prompt that has room for the answer to the one that it
    continues is taken to repeat it. Otherwise no answer hits, and the connector lets them go before any prompt."""

    def __init__(self, trace: Trace, *, answers_return: bool = False, has_states: bool = False) -> None:
        self.trace, self.answers_return, self.has_states = trace, answers_return, has_states
        # With recurrent states, answers are not saved.
        self.answer_blocks = np.zeros_like(trace.full_blocks) if has_states else _answer_blocks(trace)
        self.prompts = Chains.of_prompts(trace, self.answer_blocks)
        self.in_store = self.in_engine if answers_return else self.prompts

    @cached_property
    def in_engine(self) -> Chains:
        trace, prompts = self.trace, self.prompts
        counts = trace.full_blocks + self.answer_blocks
        starts, is_answer = np.append(0, np.cumsum(counts)), depths(counts) >= np.repeat(trace.full_blocks, counts)
        ids = np.empty(starts[-1], np.int32)
        ids[~is_answer] = prompts.ids
        ids[is_answer] = trace.distinct_blocks + 1 + np.arange(self.answer_blocks.sum())
        for earlier, later in self.continuations.items() if self.answers_return else ():
            first, end = trace.full_blocks[earlier], counts[earlier]
            ids[starts[earlier] :][first:end] = prompts.ids[prompts.starts[later] :][first:end]
        return Chains(trace, ids, starts, np.zeros_like(counts))

    @cached_property
    def continuations(self) -> dict[int, int]:
        """For a request whose answer fills a block, the first later one that may repeat its prompt and that answer."""
        trace, prompts = self.trace, self.prompts
        own_ends, known_ends = self._last_ids(trace.full_blocks), self._last_ids(prompts.reusable_blocks)
        prompt_tokens, whole_tokens = trace.input_tokens.tolist(), (trace.input_tokens + trace.output_tokens).tolist()
        prompt_blocks, whole_blocks = trace.full_blocks.tolist(), (trace.full_blocks + self.answer_blocks).tolist()
        answered: dict[int, int] = {}  # by a prompt's last block
        found = {}
        for later, (own_end, known_end) in enumerate(zip(own_ends.tolist(), known_ends.tolist(), strict=True)):
            if (earlier := answered.get(known_end)) is not None:
                has_room = prompt_tokens[later] >= whole_tokens[earlier]
                if has_room and prompt_blocks[later] >= whole_blocks[earlier]:
                    found[answered.pop(known_end)] = later
            if own_end and whole_blocks[later] > prompt_blocks[later]:
                answered[own_end] = later
        return found

    @property
    def states(self) -> int:
        """How many recurrent states a cache that never evicts would hold."""
        return int(np.count_nonzero(self._state_makers[1:] < self.trace.requests))

    def usable(self, hit_blocks: Counts) -> Counts:
        """With recurrent states, a hit can end only where an earlier request left one."""
        if not self.has_states:
            return hit_blocks
        return np.where(hit_blocks > 0, self._blocks_to_a_state[self.prompts.starts[:-1] + hit_blocks], 0)

    @cached_property
    def _state_makers(self) -> Counts:
        """By block, the first request that leaves a state there: its prompt ends there, or parts from a stored one."""
        makers = np.full(self.trace.distinct_blocks + 1, self.trace.requests)
        for blocks in (self.trace.full_blocks, self.prompts.reusable_blocks):
            np.minimum.at(makers, self._last_ids(blocks), np.arange(self.trace.requests))
        return makers

    @cached_property
    def _blocks_to_a_state(self) -> Counts:
        """At `start + n`, the longest part of a prompt's first n blocks that ends in a state."""
        counts = self.trace.full_blocks
        has_state = self._state_makers[self.prompts.ids] < np.repeat(np.arange(len(counts)), counts)
        starts = np.repeat(self.prompts.starts[:-1], counts)
        return np.append(0, np.maximum.accumulate(starts + has_state * (depths(counts) + 1)) - starts)

    def _last_ids(self, blocks: Counts) -> Counts:
        """Of so many leading blocks of each prompt; 0 for none."""
        return np.where(blocks > 0, np.append(0, self.prompts.ids)[self.prompts.starts[:-1] + blocks], 0)


def _answer_blocks(trace: Trace) -> Counts:
    """The last generated token never gets KV."""
    rest_tokens = np.minimum(trace.input_tokens - trace.full_blocks * trace.block_tokens, trace.block_tokens - 1)
    blocks: Counts = (rest_tokens + np.maximum(trace.output_tokens - 1, 0)) // trace.block_tokens
    if blocks.sum(dtype=np.float64) > MAX_BLOCK_IDS:
        raise InvalidArgumentError(f"a trace's answers may fill {MAX_BLOCK_IDS:,} blocks; use a part of this one")
    return blocks
