"""The chores that the scheduler has given the workers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ucm.connectors.vllm.messages import Chore, ChoreTask, Plan
from ucm.connectors.vllm.origins import Inquiry
from ucm.connectors.vllm.tracked import Tracked


@dataclass
class Pending:
    number: int
    inquiry: Inquiry  # about the weights that its keys name
    on_end: Callable[[Any], None]  # takes the first rank's result, or None if the chore failed
    results: list[Any] = field(default_factory=list)
    is_cancelled: bool = False
    is_over: bool = False


class Chores:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._numbers = itertools.count()
        self._pending: dict[int, Pending] = {}
        self._unsent: list[Chore] = []
        self._unsent_cancels: list[int] = []

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def has_wanted(self) -> bool:
        return not all(pending.is_cancelled for pending in self._pending.values())

    def add(self, tracked: Tracked, task: ChoreTask, on_end: Callable[[Any], None]) -> Pending:
        """With the weights and the adapter of this request."""
        assert tracked.chain is not None and tracked.inquiry is not None
        self._unsent.append(chore := Chore(next(self._numbers), tracked.chain.origin, task))
        self._pending[chore.number] = pending = Pending(chore.number, tracked.inquiry, on_end)
        return pending

    def cancel(self, pending: Pending | None) -> None:
        if pending and not (pending.is_over or pending.is_cancelled):
            pending.is_cancelled = True
            self._unsent_cancels.append(pending.number)

    def write_into(self, plan: Plan) -> None:
        for pending in self._pending.values():
            if pending.inquiry.is_outdated:  # after a reset, the weights may be new or asleep
                self.cancel(pending)
        plan.chores, plan.cancelled_chores = self._unsent, self._unsent_cancels
        self._unsent, self._unsent_cancels = [], []

    def take_report(self, number: int, result: Any) -> None:
        pending = self._pending[number]
        pending.results.append(result)
        if len(pending.results) == self._workers:
            self._pending.pop(number).is_over = True
            if not pending.is_cancelled:
                pending.on_end(pending.results[0])
