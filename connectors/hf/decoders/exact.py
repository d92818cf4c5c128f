"""Plain decoding on top of the longest stored prefix."""

import itertools

import torch

from ucm.connectors.hf.buffers import SPARE_TOKENS, BufferCache, clear_padding, stacked
from ucm.connectors.hf.cache import PromptSequence
from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.recurrent import open_prompt
from ucm.connectors.hf.sampling import Sampler, chooser
from ucm.connectors.hf.sequence import Context


class ExactDecoder:
    """Prompts are read one by one, so each gets its whole hit and no padding is computed. Steps are batched."""

    def __init__(self, context: Context, prompts: list[Prompt], samplers: list[Sampler], max_new_tokens: int) -> None:
        self._context = context
        self._samplers = samplers
        self._parts = prompts
        self._prompts = [list(itertools.chain.from_iterable(parts)) for parts in prompts]
        self._width = max(map(len, self._prompts))
        self._paddings = [self._width - len(prompt) for prompt in self._prompts]
        # A block more, since a row's blocks start where its padding ends.
        spare_tokens = min(max_new_tokens, SPARE_TOKENS) + context.layout.spec.block_tokens
        buffers = context.allocator.allocate(context.layout, len(prompts), self._width + spare_tokens)
        clear_padding(buffers, self._paddings)
        self._batch = self._running = BufferCache(context.layout, buffers, self._width)
        self._sequences: list[PromptSequence] = []
        self._prefilled = 0
        self._steps = 0
        self._generated: list[int] = []  # of the first row

    def prefill(self, row: int) -> int:
        if self._sequences:
            self._sequences[-1].await_saves()  # prompts of one batch often share a prefix
        self._sequences.append(sequence := open_prompt(self._context, self._parts[row]))
        logits = sequence.read(self._batch.row_buffers(row, self._paddings[row]))
        self._prefilled += 1
        if self._prefilled == len(self._prompts):
            self._batch.start_states(stacked([each.states for each in self._sequences]))
        return self._samplers[row](logits)[0]

    def step(self, last_tokens: list[int]) -> list[list[int]]:
        mask = positions = None
        model, fed = self._context.model, [[token] for token in last_tokens]
        self._generated.append(last_tokens[0])
        if self._width + self._steps == model.reusable_tokens and model.restarts_past_limit:
            # Such a row runs alone. New buffers, since the old ones are still to be saved.
            fed = [self._prompts[0] + self._generated]
            self._running = BufferCache(
                self._context.layout, self._context.allocator.allocate(self._context.layout, 1, len(fed[0])), 0
            )
        if any(self._paddings):
            device = self._context.layout.device
            columns = torch.arange(self._width + self._steps + 1, device=device)
            counted = columns - torch.tensor(self._paddings, device=device)[:, None]
            mask, positions = (counted >= 0).long(), counted[:, -1:]
        logits = model.forward(fed, self._running, mask, positions)
        self._steps += 1
        choose = chooser(self._samplers, logits)
        return [[choose(row, row)] for row in range(len(fed))]

    def finish(self, results: list[Result]) -> None:
        # Past that limit, the longest row changes the rotation of all rows' new keys.
        exact_steps = max(0, self._context.model.reusable_tokens - self._width)
        for sequence in self._sequences:
            sequence.stop()
        for row, sequence in enumerate(self._sequences[: self._prefilled]):
            result = results[row]
            fed = result.tokens[: self._fed_tokens(row)]
            sequence.report(result)
            result.kv_bytes = self._context.layout.sequence_bytes(len(sequence.prompt) + len(fed))
            buffers = self._batch.row_buffers(row, self._paddings[row])
            sequence.save_all(buffers, sequence.prompt + fed[:exact_steps])
        for sequence in self._sequences:
            sequence.settle()

    def learn(self) -> None:
        for sequence in self._sequences:
            sequence.learn()

    def _fed_tokens(self, row: int) -> int:
        """How many of the row's new tokens have KV."""
        return self._steps
