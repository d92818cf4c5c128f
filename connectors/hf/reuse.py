"""Reading a prompt from stored chunks, and storing them."""

import itertools
import logging

import torch

from ucm.base.errors import UnsupportedModelError
from ucm.connectors.hf.buffers import Allocator, BufferCache
from ucm.connectors.hf.cache import PromptSequence
from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.narrowing import narrowing_forward
from ucm.connectors.hf.sequence import Context
from ucm.reuse import ReuseStats
from ucm.reuse.chunks import Chunks, behind
from ucm.reuse.passes import Pass
from ucm.reuse.plan import Engine, Plan
from ucm.reuse.stitch import ChunkLostError, Stitch

_log = logging.getLogger(__name__)


def open_sequence(context: Context, parts: Prompt, most_tokens: int = 0) -> PromptSequence:
    """`most_tokens` is given if the first passes go beyond the prompt."""
    if context.reuse:
        return StitchedSequence(context, parts)
    prompt = list(itertools.chain(*parts))
    return PromptSequence(context, prompt, max(most_tokens, len(prompt)) <= context.model.reusable_tokens)


def store_chunks(context: Context, parts: Prompt, is_optional: bool = False) -> int:
    """Computes each that is not stored yet, behind the lead-in. Returns the count of their tokens."""
    chunks, size, computed_tokens = _chunks(context), context.block_tokens, 0
    lead_in = context.model.lead_in
    most_tokens = max(0, context.model.reusable_tokens - len(lead_in))
    allocator = Allocator()  # the runner's has lent its memory to the request
    for part in parts:
        if context.watch.holds() and not chunks.has(tokens := part[: min(len(part), most_tokens) // size * size]):
            buffers = allocator.allocate(context.layout, 1, len(lead_in) + len(tokens))
            context.model.forward([[*lead_in, *tokens]], BufferCache(context.layout, buffers, 0))
            computed_tokens += len(tokens)
            is_saved = context.watch.confirm() and chunks.save(tokens, [buffer[0] for buffer in buffers])
            if not is_saved and is_optional:
                break  # a stalled store would cost its timeout for each
    if context.watch.reason and not is_optional:
        raise UnsupportedModelError(f"chunks cannot be stored: {context.watch.explanation}")
    return computed_tokens


def _chunks(context: Context) -> Chunks:
    return Chunks(context.store, context.layout.spec, context.salt, context.model.lead_in)


class StitchedSequence(PromptSequence):
    """Behind its exact prefix it loads the stored chunks. From the first that has moved, nothing is saved as exact."""

    def __init__(self, context: Context, parts: Prompt) -> None:
        assert context.reuse is not None
        self._parts = [part for part in parts if part]
        super().__init__(context, list(itertools.chain(*parts)), shares_prefix=True)
        self._setting, self._traits = context.reuse
        self._chunks = _chunks(context)
        found, self._named = self._chunks.find(self._parts) if self._watch.holds() else ([], [])
        self._found = behind(found, self._stored_blocks * context.block_tokens)
        if self._setting.recomputed_share == 1:
            self._found = []
        self._stats = ReuseStats(full_token_layers=len(self.prompt) * len(self._traits))

    @property
    def has_chunks(self) -> bool:
        return bool(self._found)

    def read(self, buffers: list[torch.Tensor]) -> torch.Tensor:
        if not self._found:
            logits = super().read(buffers)
            self._stats.computed_token_layers = (len(self.prompt) - self.reused_tokens) * len(self._traits)
            return logits
        self.start_load(buffers, self.stored_tokens)
        while True:
            try:
                return self._stitch([buffer[0, :, : len(self.prompt)] for buffer in buffers])
            except ChunkLostError as error:
                _log.warning("%s, so it is computed", str(error))
                self._found.remove(error.found)
                self._stats.lost_chunks += 1

    def save_all(self, buffers: list[torch.Tensor], tokens: list[int]) -> None:
        super().save_all(buffers, tokens[: next((each.start for each in self._found if not each.is_exact), None)])

    def count_tokens(self, tokens: int) -> None:
        """That went through every layer for this prompt, outside `read`."""
        self._stats.computed_token_layers += tokens * len(self._traits)

    def report(self, result: Result) -> None:
        stats = result.reuse = self._stats
        stats.chunks, stats.chunk_tokens = len(self._found), sum(each.stop - each.start for each in self._found)
        stats.is_exact = all(each.is_exact for each in self._found)
        result.reused_tokens = self.reused_tokens + stats.chunk_tokens

    def learn(self) -> None:
        if self._setting.learn:
            store_chunks(self._context, self._named, is_optional=True)

    @torch.inference_mode()
    def _stitch(self, rows: list[torch.Tensor]) -> torch.Tensor:
        stitch = Stitch(rows, self._traits, self.await_layer)
        plan = Plan(self._setting, stitch, self._found, self.stored_tokens, len(self._parts[-1]), Engine())
        try:
            stitch.start(self._chunks, self._found)
            return [self._run(each) for each in plan.passes()][-1]
        finally:
            stitch.stop()

    def _run(self, one: Pass) -> torch.Tensor:
        try:
            return narrowing_forward(self._context.model, self.prompt, one.attend, lambda: one.positions)
        finally:
            self._stats.computed_token_layers += one.token_layers
