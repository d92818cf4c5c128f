"""One sequence under sparse attention. An engine runs its model inside `reading` and `stepping`, and calls `attend`."""

import contextlib
import time
from collections.abc import Iterator

import torch

from ucm.attention.blocks.batch import Batch
from ucm.sparse.layers import DenseLayer, SparseLayer
from ucm.sparse.offload import Offload
from ucm.sparse.plan import Plan
from ucm.sparse.reading import Reading
from ucm.sparse.stats import SparseStats


class SparseKV:
    """After any error, only `close` is left. All calls need torch's inference mode."""

    def __init__(self, plan: Plan, offload: Offload, stats: SparseStats) -> None:
        self.seen_tokens = 0
        self._plan = plan
        self._offload = offload
        self._stats = stats
        self._sparse = {number: SparseLayer(number, plan, offload, stats) for number in plan.sparse_layers}
        self._layers = [self._sparse.get(number) or DenseLayer(number, plan) for number in range(len(plan.traits))]
        self._following = dict(zip(plan.sparse_layers, plan.sparse_layers[1:] + plan.sparse_layers[:1], strict=True))
        self._reading: Reading | None = None
        self._summarized_blocks = self._stored_summaries = 0
        self._batch: Batch | None = None  # of the last step
        self._captured: list[float] = []

    @property
    def held_bytes(self) -> int:
        return sum(layer.held_bytes for layer in self._layers)

    def start(self, most_tokens: int) -> None:
        """Goes on from the stored prefix, or from its first `most_tokens`."""
        self.seen_tokens = self._offload.adopt_hit(most_tokens // self._plan.block_tokens) * self._plan.block_tokens
        with contextlib.ExitStack() as loads:
            arrivals = [layer.load(self._offload) for layer in self._layers if isinstance(layer, DenseLayer)]
            for arrival in arrivals:
                loads.callback(arrival.cancel)
            if self._sparse:
                self._stored_summaries = self._offload.load_summaries(self._plan.setting.method, self._summaries())
                self._summarized_blocks = self._stored_summaries
            for arrival in arrivals:
                arrival.wait()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a dense pass. All but the last have `pass_tokens`."""
        self._reading = reading = Reading(self._plan, self._offload, self._summarized_blocks)
        try:
            yield
        finally:
            self._reading = None
            reading.stop()
        self._note_peak(self._plan.reading_bytes())
        count = reading.rows[0].shape[1]
        self.seen_tokens += count
        if whole := count - count % self._plan.block_tokens:
            self._offload.append([rows[:, :whole] for rows in reading.rows])
        self._stats.summarized_blocks += self._offload.blocks - self._summarized_blocks
        self._summarized_blocks = self._offload.blocks

    def end_prompt(self, requests: int) -> None:
        if self._sparse and self._summarized_blocks > self._stored_summaries:
            self._offload.save_summaries(self._plan.setting.method, self._summaries())
        self._fit_pools(requests)

    @contextlib.contextmanager
    def stepping(self, requests: int) -> Iterator[None]:
        """Around a pass over one token, while this many requests are decoding."""
        started_at, size = time.perf_counter(), self._plan.block_tokens
        self._fit_pools(requests)
        budget_blocks = self._plan.budget.blocks(self._offload.blocks, requests)
        self._batch = self._plan.batch(self.seen_tokens + 1, budget_blocks)
        try:
            self._offload.reader.hold()
            yield
        finally:
            self._offload.reader.release()
        self._plan.budget.observe_step(time.perf_counter() - started_at)
        self._stats.steps += 1
        self._stats.budget_tokens = budget_blocks * size
        self.seen_tokens += 1
        if self.seen_tokens % size == 0:
            for layer in self._sparse.values():
                layer.summarize(self._offload.blocks, layer.last_block())
            self._offload.append([layer.last_block() for layer in self._layers])

    def attend(self, number: int, queries: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
        layer = self._layers[number]
        if self._reading:
            self._reading.rows.append(rows)
        if isinstance(layer, DenseLayer):
            return layer.attend(queries, rows, scale)
        if self._reading:
            return self._reading.attend(layer, queries, rows, scale)
        assert self._batch is not None
        tail_tokens = self.seen_tokens % self._plan.block_tokens
        output, chosen = layer.attend(queries, rows, scale, tail_tokens, self._batch)
        if layer.weights is not None and self._plan.prefetches(self._offload.reader.is_direct):
            self._sparse[self._following[number]].prefetch(layer.weights, self._batch)
        if self._plan.setting.audit:
            self._captured.append(layer.captured(queries, scale, chosen, tail_tokens + 1))
        return output

    def close(self) -> None:
        for layer in self._sparse.values():
            layer.stop()
        self._offload.close()
        for layer in self._sparse.values():
            layer.report()
        if self._captured:
            self._stats.captured_attention = sum(self._captured) / len(self._captured)

    def _fit_pools(self, requests: int) -> None:
        now = next((layer.pool.slots for layer in self._sparse.values()), 0)
        if (slots := self._plan.budget.slots(self._offload.blocks, requests, now)) != now:
            for layer in self._sparse.values():
                layer.resize(slots)
        self._note_peak((slots + 1) * self._plan.block_tokens * self._plan.widest_token_bytes)

    def _summaries(self) -> dict[int, torch.Tensor]:
        return {number: layer.summaries for number, layer in self._sparse.items()}

    def _note_peak(self, passing_bytes: int) -> None:
        self._stats.peak_bytes = max(self._stats.peak_bytes, self.held_bytes + passing_bytes)
