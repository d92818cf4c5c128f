"""The requests of one decoding step. All layers share it, so what follows from it is worked out once."""

from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class Batch:
    """A request's current block holds its new token, and is always read. The choice is among the earlier blocks."""

    block_table: torch.Tensor  # [requests, blocks]: page ids, and anything behind a request's current block
    lengths: torch.Tensor  # [requests]: tokens, the new one included; 0 for a row that only pads the batch
    budgets: torch.Tensor  # [requests]: how many earlier blocks each KV head may read
    most_blocks: int  # caps the budgets, and so fixes the shapes
    block_tokens: int
    sink_blocks: int
    recent_blocks: int

    @cached_property
    def earlier_blocks(self) -> torch.Tensor:
        """[requests]. The count is also the number of the current block."""
        return (self.lengths.long() - 1).clamp(min=0) // self.block_tokens

    @cached_property
    def is_beyond(self) -> torch.Tensor:
        """[requests, blocks]: true from the current block on."""
        return self._numbers >= self.earlier_blocks[:, None]

    @cached_property
    def is_forced(self) -> torch.Tensor:
        """[requests, blocks]"""
        is_recent = self._numbers >= self.earlier_blocks[:, None] - self.recent_blocks
        return ((self._numbers < self.sink_blocks) | is_recent) & ~self.is_beyond

    @cached_property
    def earlier_pages(self) -> torch.Tensor:
        """The block table, with page 0 for all but the earlier blocks."""
        return self.block_table.masked_fill(self.is_beyond, 0).long()

    @cached_property
    def chosen_blocks(self) -> torch.Tensor:
        """[requests]: how many of the earlier blocks are read."""
        return self.earlier_blocks.minimum(self.budgets).clamp(max=self.most_blocks)

    @cached_property
    def read_tokens(self) -> torch.Tensor:
        """[requests]: those of the chosen blocks and of the current one."""
        return self.lengths - (self.earlier_blocks - self.chosen_blocks) * self.block_tokens

    def pages_of(self, blocks: torch.Tensor) -> torch.Tensor:
        """From block numbers to page ids, both [requests, kv_heads, count]. A padding row may have -1 in the table."""
        return self.block_table[:, None].take_along_dim(blocks, 2).clamp(min=0)

    @cached_property
    def _numbers(self) -> torch.Tensor:
        return torch.arange(self.block_table.shape[1], device=self.block_table.device)
