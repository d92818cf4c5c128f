"""The two kinds of layer in a sparse sequence. `rows` is always [kv_heads, tokens, key_dim + value_dim]."""

import time

import numpy as np
import torch
from numpy.typing import NDArray

from ucm.attention.blocks.pool import Missing
from ucm.attention.plain import LayerTraits, attend_causally
from ucm.base.arrays import Int64s, round_up
from ucm.sparse.offload import Arrival, Offload
from ucm.sparse.plan import Plan
from ucm.sparse.stats import SparseStats
from ucm.store.heads import HeadPages
from ucm.store.load import Load

_LEAST_STALL_S = 1e-4  # a finished prefetch returns sooner
_FADE, _HINT_WEIGHT = 0.7, 0.3  # they gave the fewest misses in a replay of SmolLM2's choices

Weights = NDArray[np.float32]  # estimated attention, [kv_heads, blocks]


class DenseLayer:
    """Resident, from the first block that its window still reaches."""

    def __init__(self, number: int, plan: Plan) -> None:
        self._number = number
        self._plan = plan
        self._traits = plan.traits[number]
        self._first = self._end = 0  # positions
        self._buffer = plan.empty_rows(number, 0)

    @property
    def held_bytes(self) -> int:
        return self._buffer.nbytes

    def load(self, offload: Offload) -> Arrival:
        self._end = offload.blocks * self._plan.block_tokens
        self._first = self._first_needed()
        self._buffer = self._plan.empty_rows(self._number, self._plan.dense_room(self._number, self._end))
        return offload.load_whole(self._number, self._first // self._plan.block_tokens, self._buffer)

    def attend(self, queries: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
        end = self._end + rows.shape[1]
        if end - self._first > self._buffer.shape[1]:
            kept = self._buffer[:, self._first_needed() - self._first : self._end - self._first]
            self._buffer = self._plan.empty_rows(self._number, self._plan.dense_room(self._number, end))
            self._buffer[:, : kept.shape[1]], self._first = kept, self._first_needed()
        self._buffer[:, self._end - self._first : end - self._first], self._end = rows, end
        return attend_causally(queries, self._buffer[:, : end - self._first], scale, self._traits.window_tokens)

    def last_block(self) -> torch.Tensor:
        return self._buffer[:, : self._end - self._first][:, -self._plan.block_tokens :]

    def _first_needed(self) -> int:
        size = self._plan.block_tokens
        return max(0, self._end - (self._traits.window_tokens or self._end)) // size * size


class SparseLayer:
    """Holds a summary of each stored block, and a pool of the blocks that were chosen lately."""

    def __init__(self, number: int, plan: Plan, offload: Offload, stats: SparseStats) -> None:
        self.number = number
        self.summaries = plan.empty_summaries(number, plan.room(0))
        self.pool = plan.new_pool(number, 0)
        self.weights: Weights | None = None  # of the last step
        self._likely = np.zeros((plan.traits[number].kv_heads, 0), np.float32)  # a fading mean of their logarithms
        self._plan = plan
        self._traits: LayerTraits = plan.traits[number]
        self._offload = offload
        self._stats = stats
        self._prefetch: tuple[Load, Missing] | None = None

    @property
    def held_bytes(self) -> int:
        return self.summaries.nbytes + self.pool.pages.nbytes

    def summarize(self, first_block: int, rows: torch.Tensor) -> None:
        """Of whole blocks."""
        size, count = self._plan.block_tokens, rows.shape[1] // self._plan.block_tokens
        if first_block + count > len(self.summaries):
            known = self.summaries[:first_block]
            self.summaries = self._plan.empty_summaries(self.number, self._plan.room((first_block + count) * size))
            self.summaries[:first_block] = known
        keys = torch.unflatten(rows[..., : self._traits.key_dim], 1, (count, size)).transpose(0, 1)
        at_once = self._plan.pass_tokens // size  # bounds the temporaries
        for start in range(0, count, at_once):
            with torch.autocast(rows.device.type, enabled=False):
                some = self._plan.scorer.summarize(keys[start : start + at_once].float())
            self.summaries[first_block + start :][: len(some)] = some

    def resize(self, slots: int) -> None:
        self.settle()
        tail = self.pool.tail.clone()
        del self.pool  # before the new one is made
        self.pool = self._plan.new_pool(self.number, slots)
        self.pool.tail.copy_(tail)

    def attend(
        self, queries: torch.Tensor, rows: torch.Tensor, scale: float, tail_tokens: int, budget_blocks: int
    ) -> tuple[torch.Tensor, Int64s]:
        """One step. Also gives the chosen blocks, [kv_heads, budget_blocks]."""
        self.pool.tail[:, tail_tokens : tail_tokens + 1] = rows
        grouped = self._grouped(queries, scale)
        chosen = self._choose(grouped, budget_blocks)
        self.settle()
        missing = self.pool.admit(chosen)
        self._stats.chosen_blocks += chosen.size
        self._stats.pool_hits += chosen.size - (missing.pages if missing else 0)
        if missing:
            self._fetch(missing)
        output = self.pool.attend(grouped, chosen, tail_tokens + 1)
        return output.reshape(len(queries), 1, -1).to(queries.dtype), chosen

    def prefetch(self, hint: Weights, budget_blocks: int) -> None:
        """Starts to load the likeliest blocks, by this layer's recent weights and those of the layer before it."""
        count = min((budget_blocks + self.pool.slots + 1) // 2, self._offload.blocks)
        if self.weights is None or self._prefetch or count <= budget_blocks:
            return
        likely, known = _log(self.weights), self._likely.shape[1]
        likely[:, :known] += _FADE * (self._likely - likely[:, :known])
        self._likely, guess = likely, np.zeros((len(likely), hint.shape[1]), np.float32)
        guess[:, : likely.shape[1]] = likely + _HINT_WEIGHT * _log(hint.mean(0))[: likely.shape[1]]
        if missing := self.pool.admit(self._top(guess, count)):
            pages = HeadPages(self.pool.pages, missing.places)
            self._prefetch = self._offload.reader.load(self.number, missing.blocks, pages), missing

    def settle(self) -> None:
        """Ends the prefetch. If it failed, its blocks are fetched once they are chosen."""
        if self._prefetch:
            (load, missing), self._prefetch, started_at = self._prefetch, None, time.perf_counter()
            if load.wait() < len(missing.blocks):
                self.pool.forget(missing)
            else:
                self._stats.prefetched_blocks += missing.pages
                self._stats.fetched_bytes += missing.pages * self.pool.pages[0].nbytes
            if (waited_s := time.perf_counter() - started_at) > _LEAST_STALL_S:
                self._count_stall(waited_s)

    def stop(self) -> None:
        if self._prefetch:
            self._prefetch[0].cancel()

    def last_block(self) -> torch.Tensor:
        return self.pool.tail

    def captured(self, queries: torch.Tensor, scale: float, chosen: Int64s, tail_tokens: int) -> float:
        """The share of dense attention that falls on the chosen blocks and the tail. It reads the whole layer."""
        size, blocks = self._plan.block_tokens, self._offload.blocks
        rows = self._plan.empty_rows(self.number, round_up(blocks * size + tail_tokens, size))
        self._offload.load_whole(self.number, 0, rows).wait()
        rows[:, blocks * size :] = self.pool.tail
        keys = rows[:, : blocks * size + tail_tokens, : self._traits.key_dim]
        weights = (self._grouped(queries, scale) @ keys.float().mT).softmax(-1).mean(1).float()
        by_block = torch.unflatten(weights[:, : blocks * size], 1, (blocks, size)).sum(2)
        return 1 - float(by_block.scatter(1, torch.from_numpy(chosen).to(rows.device), 0).sum(1).mean())

    def _choose(self, grouped: torch.Tensor, count: int) -> Int64s:
        plan, blocks = self._plan, self._offload.blocks
        if count == blocks:
            self.weights = None
            return np.tile(np.arange(blocks), (self._traits.kv_heads, 1))
        logits = plan.scorer.logits(grouped, self.summaries[:blocks], plan.block_tokens)
        # Each query head has one unit of attention to give, so none outshouts its group.
        self.weights = weights = logits.float().softmax(-1).sum(1).cpu().numpy()
        return self._top(np.fmax(weights, 0), count)

    def _top(self, scores: Weights, count: int) -> Int64s:
        """In the order of the blocks, so that the result does not depend on where the pool has them."""
        setting, blocks = self._plan.setting, scores.shape[1]
        scores[:, : setting.sink_blocks] = scores[:, blocks - setting.recent_blocks :] = np.inf
        return np.sort(scores.argpartition(-count)[:, -count:])

    def _grouped(self, queries: torch.Tensor, scale: float) -> torch.Tensor:
        return queries.reshape(self._traits.kv_heads, -1, self._traits.key_dim).float().contiguous() * scale

    def _fetch(self, missing: Missing) -> None:
        reader, pages = self._offload.reader, HeadPages(self.pool.pages, missing.places)
        started_at = time.perf_counter()
        if missing.blocks[-1] < reader.held_blocks:
            reader.copy_held(self.number, missing.blocks, pages)
        else:
            Arrival(reader.load(self.number, missing.blocks, pages), len(missing.blocks)).wait()
        self._stats.fetched_bytes += missing.pages * self.pool.pages[0].nbytes
        self._count_stall(time.perf_counter() - started_at)

    def _count_stall(self, seconds: float) -> None:
        self._stats.stalls += 1
        self._stats.stall_s += seconds


def _log(weights: Weights) -> Weights:
    return np.log(np.fmax(weights, np.float32(1e-12)))
