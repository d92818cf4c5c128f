"""A sequence of a model with recurrent layers. Their state cannot be cut back, so a hit ends where one was saved."""

import contextlib
import itertools
import time

import numpy as np
import torch

from ucm.base.arrays import leading, round_up
from ucm.base.errors import StoreClosedError
from ucm.connectors.hf.buffers import BufferCache
from ucm.connectors.hf.cache import PromptSequence
from ucm.connectors.hf.generation import Prompt
from ucm.connectors.hf.reuse import open_sequence
from ucm.connectors.hf.sequence import Context
from ucm.connectors.hf.stopwatch import await_device

_LEAST_INTERVAL_TOKENS = 512  # between regular checkpoints, each of which ends a pass


def open_prompt(context: Context, parts: Prompt, most_tokens: int = 0) -> PromptSequence:
    """`most_tokens` is given if the first passes go beyond the prompt."""
    if not context.layout.states:
        return open_sequence(context, parts, most_tokens)
    return RecurrentSequence(context, parts, max(most_tokens, sum(map(len, parts))) <= context.model.reusable_tokens)


class RecurrentSequence(PromptSequence):
    """A checkpoint is the states at a block's end, stored under that block's key. A pass yields only its last states.

    So all up to the prompt's last checkpoint is loaded and computed ahead, and the pass behind it saves nothing.
    """

    def __init__(self, context: Context, parts: Prompt, shares_prefix: bool) -> None:
        super().__init__(context, list(itertools.chain(*parts)), shares_prefix)
        self._context_tokens = sum(map(len, parts[:-1]))
        self._checkpoint: tuple[int, list[torch.Tensor]] = 0, []  # the latest: its tokens, and its states

    @property
    def stored_tokens(self) -> int:
        """Also those that `start_load` computes."""
        return self._whole_blocks(len(self.prompt) - 1) if self._keys else 0

    def start_load(self, buffers: list[torch.Tensor], tokens: int) -> None:
        self._load_checkpoint(buffers, min(self._wanted_blocks, tokens // self._spec.block_tokens))
        cache = self._cache_at_checkpoint(buffers)
        for stop in self._stops(tokens):
            self._compute(cache, self.prompt[:stop])
            if stop == self._whole_blocks(stop):
                self._checkpoint = stop, cache.states()
                self._has_new_blocks = True
                self._save_checkpoint(buffers, self._keys[: stop // self._spec.block_tokens])
        self.states = cache.states()

    def forgo_load(self) -> None:
        self.await_saves()
        if self._committed:  # its buffers are about to be written again
            self._committed.cancel()
        self.reused_tokens = 0

    def begin_prompt_save(self, buffers: list[torch.Tensor]) -> None:
        """The prompt's checkpoints are saved already."""

    def save_all(self, buffers: list[torch.Tensor], tokens: list[int]) -> None:
        """Decoding has passed the last block's end, so the tokens behind the checkpoint are computed again."""
        tokens = tokens[: self._whole_blocks(min(len(tokens), self._context.model.reusable_tokens))]
        if len(tokens) <= self._checkpoint[0] or not self._watch.holds():
            return
        keys = self._spec.keys(tokens, self._context.salt)
        # The answer is there, and worth more than the save.
        with contextlib.suppress(StoreClosedError, torch.OutOfMemoryError):
            if self._context.store.attach(self._spec).match(keys, is_counted=False).blocks == len(keys):
                return
            cache = self._cache_at_checkpoint(buffers)
            for start in range(self._checkpoint[0], len(tokens), _LEAST_INTERVAL_TOKENS):
                self._compute(cache, tokens[: start + _LEAST_INTERVAL_TOKENS])
            if self._watch.confirm():
                self._save_blocks(buffers, keys, cache.states())

    def _stops(self, tokens: int) -> list[int]:
        """Where the passes up to `tokens` end: also at the context's end, and where the prompt leaves stored ones."""
        layout, size = self._context.layout, self._spec.block_tokens
        # At this interval, checkpoints take no more room than the KV between them.
        interval = round_up(max(_LEAST_INTERVAL_TOKENS, layout.state_bytes // layout.token_bytes), size)
        ends = [*range(interval, tokens, interval), self._context_tokens, leading(self._match.tiers) * size, tokens]
        return sorted(end for end in {*map(self._whole_blocks, ends), tokens} if self._checkpoint[0] < end <= tokens)

    def _load_checkpoint(self, buffers: list[torch.Tensor], most_blocks: int) -> None:
        """The last one that loads whole, with the KV before it."""
        layout = self._context.layout
        while blocks := int(np.flatnonzero(self._match.ends[: most_blocks + 1])[-1]):
            with torch.inference_mode(False):
                states = [torch.empty(1, *each.shape, dtype=each.dtype, device=layout.device) for each in layout.states]
            load = self._attach(buffers, states).load(self._keys[:blocks], self._page_ids(blocks))
            try:
                intact_blocks = load.wait()
            except BaseException:
                load.cancel()
                raise
            self._end_load(load, blocks)
            if intact_blocks == blocks:
                self.reused_tokens = blocks * self._spec.block_tokens
                self._checkpoint = self.reused_tokens, states
                break
            most_blocks = intact_blocks
        self._stored_blocks = blocks

    def _cache_at_checkpoint(self, buffers: list[torch.Tensor]) -> BufferCache:
        return BufferCache(self._context.layout, buffers, *self._checkpoint)

    def _compute(self, cache: BufferCache, tokens: list[int]) -> None:
        """Those that the cache lacks."""
        start, started_at = cache.get_seq_length(), time.perf_counter()
        self._context.model.forward([tokens[start:]], cache)
        await_device(self._context.layout.device)
        seconds = time.perf_counter() - started_at
        self._context.cost.observe_prefill((start + len(tokens)) // 2, len(tokens) - start, seconds)

    def _save_checkpoint(self, buffers: list[torch.Tensor], keys: list[bytes]) -> None:
        if self._watch.holds():
            self._save_blocks(buffers, keys, self._checkpoint[1])

    def _save_blocks(self, buffers: list[torch.Tensor], keys: list[bytes], states: list[torch.Tensor]) -> None:
        self.await_saves()
        self._committed = self._attach(buffers, states).save(keys, self._page_ids(len(keys)))

    def _page_ids(self, blocks: int) -> list[range]:
        """For each group. States have one page, which goes with the last block."""
        return [range(1 if group.window_blocks else blocks) for group in self._spec.page_groups]

    def _whole_blocks(self, tokens: int) -> int:
        return tokens // self._spec.block_tokens * self._spec.block_tokens
