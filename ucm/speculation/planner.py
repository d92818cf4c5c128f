"""The drafts of a batch, step by step."""

from collections.abc import Sequence

from ucm.speculation.budget import Budget
from ucm.speculation.drafter import Draft, Drafter

_LEAST_PROBABILITY = 0.002


class StepPlanner:
    """With no budget, every step verifies all that is drafted."""

    def __init__(self, max_tokens: int, branches: bool, budget: Budget | None) -> None:
        self._max_tokens = max_tokens
        self._branches = branches
        self._budget = budget
        self._last_step: tuple[int, int, float] | None = None

    def plan(
        self,
        drafters: Sequence[Drafter],
        depths: Sequence[int],
        requests: int,
        steps_left: Sequence[float] | None = None,
    ) -> list[Draft]:
        """`requests` share the step, with a drafter or without. `steps_left` is a guess for a batch that none joins."""
        budget = self._budget
        worths = budget.worth_in_batch(steps_left) if budget and steps_left else [1.0] * len(drafters)
        least = budget.least_probability(requests) if budget else 0
        drafts = [
            drafter.draft(self._max_tokens, depth, max(_LEAST_PROBABILITY, least / max(worth, 1e-6)), self._branches)
            for drafter, depth, worth in zip(drafters, depths, worths, strict=True)
        ]
        return budget.share(drafts, requests, worths) if budget else drafts

    def note_time(self, requests: int, draft_tokens: int, seconds: float) -> None:
        earlier, self._last_step = self._last_step, (requests, draft_tokens, seconds)
        if self._budget and earlier and earlier[0] == requests and min(seconds, earlier[2]) > 0:
            self._budget.observe(requests, draft_tokens, earlier[1], seconds / earlier[2])

    def forget_time(self) -> None:
        """After a step that did other work too, which cannot be compared."""
        self._last_step = None
