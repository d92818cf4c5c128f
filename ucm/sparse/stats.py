"""What one sparse request did."""

from dataclasses import dataclass


@dataclass
class SparseStats:
    """A block here is one KV head's part of it, in one layer. Counts are over all decoding steps."""

    steps: int = 0
    budget_tokens: int = 0  # that each head read from stored blocks in the last step
    chosen_blocks: int = 0
    pool_hits: int = 0  # chosen blocks that were in the pool already, prefetched ones included
    prefetched_blocks: int = 0
    fetched_bytes: int = 0  # into the pool, prefetches included
    stalls: int = 0  # times that a layer waited for the store; a device that fetches for itself does not
    stall_s: float = 0.0
    peak_bytes: int = 0  # of KV and summaries in the model's memory, while reading the prompt too
    summarized_blocks: int = 0  # of the prompt, over all layers and heads at once; a hit brings its summaries
    recoveries: int = 0  # times that a lost block was computed again
    captured_attention: float | None = None  # with `audit`: the mean share of it that fell on what was read

    @property
    def pool_hit_ratio(self) -> float:
        return self.pool_hits / max(1, self.chosen_blocks)
