"""Measures prefill from the scheduler, which sees each step go out and come back."""

import itertools
import time
from collections.abc import Iterable

from ucm.store.cost import LEAST_PREFILL_TOKENS, CostModel


class StepTimer:
    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._numbers = itertools.count()
        self._running: dict[int, tuple[float, int, int]] = {}  # since when, the mean position, and the tokens
        self._last_output_at = 0.0

    def start(self, spans: list[tuple[int, int]]) -> int | None:
        """Numbers a step that is mostly prefill. `spans` has each request's first token and number of tokens."""
        tokens = sum(count for _, count in spans)
        if 2 * sum(count for _, count in spans if count >= LEAST_PREFILL_TOKENS) <= tokens:
            return None
        position = sum((start + count // 2) * count for start, count in spans) // tokens
        self._running[number := next(self._numbers)] = time.monotonic(), position, tokens
        return number

    def on_output(self, numbers: Iterable[int]) -> None:
        now = time.monotonic()
        for number in numbers:
            if step := self._running.pop(number, None):
                sent_at, position, tokens = step
                # Where steps overlap, this one could not start before the last one ended.
                self._cost.observe_prefill(position, tokens, now - max(sent_at, self._last_output_at))
        self._last_output_at = now
