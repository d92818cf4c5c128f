"""Replays drafters over greedy answers that are known. A greedy answer does not depend on the drafts, so this counts
the passes of a real run without running the model.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from draft_workloads import Case
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from ucm.speculation import PMRTree
from ucm.speculation.weights import Weights

Nodes = Sequence[tuple[int, int]]  # token and parent

_VOCABULARY = 1 << 24


class Contender(Protocol):
    def begin(self, prompt: list[int]) -> None: ...
    def commit(self, tokens: list[int]) -> None: ...
    def draft(self) -> Nodes: ...
    def end(self) -> None: ...


class Tally(NamedTuple):
    tokens: int = 0  # behind the first of each answer, which the prompt's pass makes
    passes: int = 0
    drafted: int = 0


class Ours:
    def __init__(self, tree: PMRTree, weights: Weights | None = None, floor: float = 0.0) -> None:
        self.tree = tree
        self._floor = floor
        tree.weights = weights or tree.weights

    def begin(self, prompt: list[int]) -> None:
        self.drafter = self.tree.new_drafter(prompt, _VOCABULARY, None)
        self._planner = self.tree.new_planner(None, may_branch=True)

    def commit(self, tokens: list[int]) -> None:
        self.drafter.commit(tokens)

    def draft(self) -> Nodes:
        (draft,) = self._planner.plan([self.drafter], [self.tree.max_tokens], 1)
        return [(token, parent) for token, parent, probability in draft if probability >= self._floor]

    def end(self) -> None:
        self.drafter.remember()


class PromptLookup:
    def __init__(self, tokens: int) -> None:
        self._generator = PromptLookupCandidateGenerator(num_output_tokens=tokens, max_length=1 << 20)

    def begin(self, prompt: list[int]) -> None:
        self._tokens = list(prompt)

    def commit(self, tokens: list[int]) -> None:
        self._tokens += tokens

    def draft(self) -> Nodes:
        found = self._generator.get_candidates(torch.tensor([self._tokens]))[0][0, len(self._tokens) :]
        return list(zip(found.tolist(), itertools.count(-1)))

    def end(self) -> None:
        """It remembers nothing."""


class Arctic:
    """It has no place for documents, so it gets them as earlier responses."""

    def __init__(self, documents: Mapping[str, Sequence[int]], **options: Any) -> None:
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        self._cache, self._options, self._request = SuffixDecodingCache(), options, 0
        for tokens in documents.values():
            self.begin([0])
            self.commit(list(tokens))
            self.end()

    def begin(self, prompt: list[int]) -> None:
        self._request += 1
        self._tokens = list(prompt)
        self._cache.start_request(self._request, prompt)

    def commit(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._cache.add_active_response(self._request, tokens)

    def draft(self) -> Nodes:
        draft = self._cache.speculate(self._request, np.array(self._tokens[-64:], np.int32), **self._options)
        return list(zip(draft.token_ids, draft.parents, strict=True))

    def end(self) -> None:
        self._cache.stop_request(self._request)


def replay(contender: Contender, cases: Sequence[Case], before_step: Callable[[], object] = bool) -> Tally:
    tokens = passes = drafted = 0
    for prompt, answer in cases:
        contender.begin(prompt)
        made, done = answer[:1], 1
        while done < len(answer):
            before_step()
            contender.commit(made)
            children = {(parent, token): node for node, (token, parent) in enumerate(contender.draft())}
            count, node = 1, -1
            while done + count < len(answer) and (node := children.get((node, answer[done + count - 1]))) is not None:
                count += 1
            made, done = answer[done : done + count], done + count
            tokens, passes, drafted = tokens + count, passes + 1, drafted + len(children)
        contender.commit(made)
        contender.end()
    return Tally(tokens, passes, drafted)
