"""The two kinds of layer in a sparse sequence. `rows` is always [kv_heads, tokens, key_dim + value_dim]."""

import time

import torch

from ucm.attention.blocks.attention import attend, group_queries
from ucm.attention.blocks.batch import Batch
from ucm.attention.blocks.choice import choose, rank, weigh
from ucm.attention.blocks.pool import Admission
from ucm.attention.blocks.summaries import summarize_pages
from ucm.attention.plain import LayerTraits, attend_causally
from ucm.base.arrays import round_up
from ucm.base.errors import BlockLostError
from ucm.sparse.fetch import Arrival
from ucm.sparse.offload import Offload
from ucm.sparse.plan import Plan
from ucm.sparse.stats import SparseStats
from ucm.transfer.pages import row_pages

_LEAST_STALL_S = 1e-4  # a finished prefetch returns sooner
_FADE, _HINT_WEIGHT = 0.7, 0.3  # they gave the fewest misses in a replay of SmolLM2's choices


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
        self.weights: torch.Tensor | None = None  # the last step's estimated attention, [kv_heads, stored blocks]
        # A fading mean of their logarithms.
        self._likely = torch.zeros(plan.traits[number].kv_heads, 0, dtype=torch.float32, device=plan.device)
        # Counted on the device, and read once.
        self._missed_blocks, self._prefetched_blocks = torch.zeros(2, dtype=torch.int64, device=plan.device)
        self._chosen_blocks = 0
        self._plan = plan
        self._traits: LayerTraits = plan.traits[number]
        self._offload = offload
        self._stats = stats
        self._prefetch: tuple[Arrival, Admission] | None = None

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
        pages = row_pages(rows, size)
        at_once = self._plan.pass_tokens // size  # bounds the temporaries
        for start in range(0, count, at_once):
            with torch.autocast(rows.device.type, enabled=False):
                some = summarize_pages(self._plan.scorer, pages[start : start + at_once], self._traits.key_dim)
            self.summaries[first_block + start :][: len(some)] = some

    def resize(self, slots: int) -> None:
        self.settle()
        tail = self.pool.tail.clone()
        del self.pool  # before the new one is made
        self.pool = self._plan.new_pool(self.number, slots)
        self.pool.tail.copy_(tail)

    def attend(
        self, queries: torch.Tensor, rows: torch.Tensor, scale: float, tail_tokens: int, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One step. Also gives the chosen blocks, [kv_heads, budget]."""
        self.pool.tail[:, tail_tokens : tail_tokens + 1] = rows
        grouped = group_queries(queries.transpose(0, 1), self._traits.kv_heads, scale)
        chosen = self._choose(grouped, batch)
        self.settle()
        admission = self.pool.admit(chosen)
        self._fetch(admission)
        output = attend(grouped, self.pool.pages, self.pool.page_ids(admission)[None], batch.read_tokens)
        return output.reshape(len(queries), 1, -1).to(queries.dtype), chosen

    def prefetch(self, hint: torch.Tensor, batch: Batch) -> None:
        """Starts to load the likeliest blocks, by this layer's recent weights and those of the layer before it."""
        count = min((batch.most_blocks + self.pool.slots + 1) // 2, self._offload.blocks)
        if self.weights is None or self._prefetch or count <= batch.most_blocks:
            return
        likely, known = _log(self.weights), self._likely.shape[1]
        likely[:, :known] += _FADE * (self._likely - likely[:, :known])
        self._likely, guess = likely, likely.new_zeros(1, len(likely), batch.block_table.shape[1])
        guess[0, :, : likely.shape[1]] = likely + _HINT_WEIGHT * _log(hint.mean(0))[: likely.shape[1]]
        admission = self.pool.admit(rank(guess, batch, count)[0])
        self._prefetch = self._offload.reader.start_fetch(self.number, self.pool.pages, admission), admission

    def settle(self) -> None:
        """Ends the prefetch. If it failed, its blocks are fetched once they are chosen."""
        if self._prefetch:
            (arrival, admission), self._prefetch, started_at = self._prefetch, None, time.perf_counter()
            try:
                arrival.wait()
                self._prefetched_blocks += admission.is_missing.sum()
            except BlockLostError:
                self.pool.forget(admission)
            if (waited_s := time.perf_counter() - started_at) > _LEAST_STALL_S:
                self._count_stall(waited_s)

    def report(self) -> None:
        """Adds its counts to the request's, at the end."""
        missed, prefetched = int(self._missed_blocks), int(self._prefetched_blocks)
        self._stats.chosen_blocks += self._chosen_blocks
        self._stats.pool_hits += self._chosen_blocks - missed
        self._stats.prefetched_blocks += prefetched
        self._stats.fetched_bytes += (missed + prefetched) * self.pool.tail[0].nbytes

    def stop(self) -> None:
        if self._prefetch:
            self._prefetch[0].cancel()

    def last_block(self) -> torch.Tensor:
        return self.pool.tail

    def captured(self, queries: torch.Tensor, scale: float, chosen: torch.Tensor, tail_tokens: int) -> float:
        """The share of dense attention that falls on the chosen blocks and the tail. It reads the whole layer."""
        size, blocks = self._plan.block_tokens, self._offload.blocks
        rows = self._plan.empty_rows(self.number, round_up(blocks * size + tail_tokens, size))
        self._offload.load_whole(self.number, 0, rows).wait()
        rows[:, blocks * size :] = self.pool.tail
        keys = rows[:, : blocks * size + tail_tokens, : self._traits.key_dim]
        grouped = group_queries(queries.transpose(0, 1), self._traits.kv_heads, scale)[0]
        weights = (grouped @ keys.float().mT).softmax(-1).mean(1).float()
        by_block = torch.unflatten(weights[:, : blocks * size], 1, (blocks, size)).sum(2)
        return 1 - float(by_block.scatter(1, chosen, 0).sum(1).mean())

    def _choose(self, grouped: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Without the current block, which is the pool's tail."""
        if batch.most_blocks == self._offload.blocks:
            self.weights = None
            return batch.block_table[:, :-1].expand(self._traits.kv_heads, -1)
        weights = weigh(self._plan.scorer, grouped, self.summaries, batch)
        self.weights = weights[0, :, :-1]
        return choose(weights, batch)[0, :, :-1]

    def _fetch(self, admission: Admission) -> None:
        self._chosen_blocks += admission.blocks.numel()
        self._missed_blocks += admission.is_missing.sum()
        reader, started_at = self._offload.reader, time.perf_counter()
        if reader.is_direct:
            reader.fetch_directly(self.number, self.pool.pages, admission)
        elif reader.fetch_by_store(self.number, self.pool.pages, admission):
            self._count_stall(time.perf_counter() - started_at)

    def _count_stall(self, seconds: float) -> None:
        self._stats.stalls += 1
        self._stats.stall_s += seconds


def _log(weights: torch.Tensor) -> torch.Tensor:
    return weights.clamp(min=1e-12).log()
