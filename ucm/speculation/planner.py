"""The drafts of a batch, step by step."""

from collections.abc import Sequence

from ucm.speculation.budget import Budget
from ucm.speculation.drafter import Draft, Drafter

_LEAST_PROBABILITY = 0.01


class StepPlanner:
    """With no budget, every step verifies all that is drafted."""

    def __init__(self, max_tokens: int, branches: bool, budget: Budget | None) -> None:
        self._max_tokens = max_tokens
        self._branches = branches
        self._budget = budget
        self._planned = 0, 0  # requests and draft tokens
        self._timed: tuple[int, int, float] | None = None  # the same of the step before, and its seconds

    def plan(self, drafters: Sequence[Drafter], depths: Sequence[int]) -> list[Draft]:
        least = max(_LEAST_PROBABILITY, self._budget.least_probability(len(drafters)) if self._budget else 0)
        drafts = [
            drafter.draft(self._max_tokens, depth, least, self._branches)
            for drafter, depth in zip(drafters, depths, strict=True)
        ]
        drafts = self._budget.share(drafts) if self._budget else drafts
        self._planned = len(drafts), sum(map(len, drafts))
        return drafts

    def note_time(self, seconds: float | None) -> None:
        """Of the step that was planned last. None if it did other work too."""
        (requests, tokens), earlier = self._planned, self._timed
        self._timed = (requests, tokens, seconds) if seconds and requests else None
        if self._budget and seconds and earlier and earlier[0] == requests:
            self._budget.observe(requests, tokens, earlier[1], seconds / earlier[2])
