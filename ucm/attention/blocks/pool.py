"""One sequence's working set in one layer: a fixed number of slots for each KV head, and the block that is filling."""

from typing import NamedTuple

import torch

from ucm.attention.plain import LayerTraits


class Admission(NamedTuple):
    """Each is [kv_heads, count]."""

    blocks: torch.Tensor
    slots: torch.Tensor
    is_missing: torch.Tensor  # the slot has yet to be filled


class Pool:
    """Heads choose for themselves, so each has its own slots. The least recently chosen block gives way.

    Its tables lie with its pages. Each has a last column that stands for none, and absorbs the writes that a mask
    would leave out: selecting by a mask would wait for the device.
    """

    def __init__(
        self, traits: LayerTraits, block_tokens: int, slots: int, most_blocks: int, device: torch.device
    ) -> None:
        heads = traits.kv_heads
        self.slots = slots
        self.pages = torch.empty(slots + 1, heads, block_tokens, traits.width, dtype=traits.dtype, device=device)
        self.tail = self.pages[slots]
        self._no_slot, self._no_block = slots, most_blocks
        self._slot_of = torch.full((heads, most_blocks + 1), self._no_slot, device=device)
        self._block_in = torch.full((heads, slots + 1), self._no_block, device=device)
        self._chosen_at = torch.zeros_like(self._block_in)
        self._clock = 0

    def admit(self, blocks: torch.Tensor) -> Admission:
        """Gives a slot to each of [kv_heads, count] distinct blocks. The caller fills those that were missing."""
        self._clock += 1
        slots = self._slot_of.gather(1, blocks)
        is_missing = slots == self._no_slot
        self._chosen_at.scatter_(1, slots, self._clock)
        oldest_first = self._chosen_at[:, :-1].topk(blocks.shape[1], largest=False).indices
        turns = is_missing.cumsum(1).sub_(1).clamp_(min=0)
        slots = torch.where(is_missing, oldest_first.gather(1, turns), slots)
        self._slot_of.scatter_(1, self._block_in.gather(1, slots), self._no_slot)
        self._slot_of.scatter_(1, blocks, slots)
        self._block_in.scatter_(1, slots, blocks)
        self._chosen_at.scatter_(1, slots, self._clock)
        return Admission(blocks, slots, is_missing)

    def forget(self, admission: Admission) -> None:
        """Its missing slots were not filled after all."""
        blocks, slots, is_missing = admission
        emptied = slots.where(is_missing, self._no_slot)
        self._slot_of.scatter_(1, blocks.where(is_missing, self._no_block), self._no_slot)
        self._block_in.scatter_(1, emptied, self._no_block)
        self._chosen_at.scatter_(1, emptied, 0)

    def page_ids(self, admission: Admission) -> torch.Tensor:
        """For each head, the pages of the admitted blocks and then its tail."""
        return torch.nn.functional.pad(admission.slots, (0, 1), value=self.slots)
