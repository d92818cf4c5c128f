"""Decoding that verifies drafted tokens, and so makes several tokens in one pass."""

import time
from collections.abc import Callable

from ucm.attention.plain import LayerTraits
from ucm.connectors.hf.decoders.exact import ExactDecoder
from ucm.connectors.hf.decoders.verifying import ChainVerifier, PackedVerifier, Verifier
from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.sampling import Sampler, chooser
from ucm.connectors.hf.sequence import Context
from ucm.speculation import DraftStats, PMRTree
from ucm.speculation.drafter import Draft, Drafter

_ASSUMED_PASSES = 4  # of one token each, so that one lucky draft does not set a row's pace


class DraftingDecoder(ExactDecoder):
    """Every token is the model's own choice. A draft only decides which logits are ready without another pass.

    With no `traits`, which are needed to run the model's attention, it takes one prompt and drafts chains.
    """

    def __init__(
        self,
        context: Context,
        prompts: list[Prompt],
        samplers: list[Sampler],
        max_new_tokens: int,
        tree: PMRTree,
        traits: list[LayerTraits] | None,
    ) -> None:
        super().__init__(context, prompts, samplers, max_new_tokens)
        model, layout = context.model, context.layout
        self._tree = tree
        self._verifier: Verifier = (
            PackedVerifier(model, traits, self._batch, self._paddings) if traits else ChainVerifier(model, self._batch)
        )
        self._planner = tree.new_planner(
            (layout.spec.model, layout.spec.weights, layout.device), may_branch=bool(traits)
        )
        self._drafters: list[Drafter] = []
        self._left = [max_new_tokens - 1] * len(prompts)  # tokens that each row may still make
        self._stats = [DraftStats() for _ in prompts]

    def step(self, last_tokens: list[int]) -> list[list[int]]:
        if not self._drafters:  # behind the first token
            self._start_drafters(last_tokens)
        rows = [row for row, sampler in enumerate(self._samplers) if not sampler.has_ended]
        depths = [self._left[row] - 1 for row in rows]
        steps_left = [self._steps_left(row) for row in rows]
        drafts = self._planner.plan([self._drafters[row] for row in rows], depths, len(rows), steps_left)
        started_at = time.perf_counter()
        logits = self._verifier.run(rows, [last_tokens[row] for row in rows], drafts)
        choose, root = chooser(self._samplers, logits), 0
        made: list[list[int]] = [[] for _ in last_tokens]
        for row, draft in zip(rows, drafts, strict=True):
            made[row] = self._accept(row, draft, root, choose)
            root += 1 + len(draft)
        self._planner.note_time(len(rows), sum(map(len, drafts)), time.perf_counter() - started_at)
        for row in rows:
            self._drafters[row].commit(made[row])
        return made

    def finish(self, results: list[Result]) -> None:
        super().finish(results)
        for result, stats in zip(results, self._stats, strict=True):
            result.draft = stats
        for drafter, result in zip(self._drafters, results, strict=False):
            drafter.remember(len(result.tokens))

    def _fed_tokens(self, row: int) -> int:
        return self._stats[row].passes + self._stats[row].accepted_tokens

    def _steps_left(self, row: int) -> float:
        """If it goes on at its pace so far, up to its limit."""
        passes = self._stats[row].passes + _ASSUMED_PASSES
        return self._left[row] * passes / (passes + self._stats[row].accepted_tokens)

    def _start_drafters(self, first_tokens: list[int]) -> None:
        vocabulary = self._context.model.module.get_input_embeddings().weight.shape[0]
        config = self._context.model.module.config  # its path is all that stands for its tokenizer
        model = f"{config.name_or_path or config.model_type} with {vocabulary} tokens"
        for prompt, first in zip(self._prompts, first_tokens, strict=True):
            self._drafters.append(self._tree.new_drafter(prompt, vocabulary, self._context.salt, model))
            self._drafters[-1].commit([first])

    def _accept(self, row: int, draft: Draft, root: int, choose: Callable[[int, int], int]) -> list[int]:
        """A sample is drawn only on the accepted path, as in plain decoding."""
        children = {(parent, token): node for node, (token, parent, _) in enumerate(draft)}
        tokens, path, node = [choose(row, root)], [], -1
        while not self._samplers[row].has_ended and (node, tokens[-1]) in children:
            path.append(node := children[node, tokens[-1]])
            tokens.append(choose(row, root + 1 + node))
        self._verifier.keep(row, path)
        self._left[row] -= len(tokens)
        stats = self._stats[row]
        stats.passes += 1
        stats.drafted_tokens += len(draft)
        stats.accepted_tokens += len(path)
        return tokens
