"""The interface of block summaries, and the two simple kinds."""

from typing import Protocol

import torch

from ucm.attention.blocks.batch import Batch
from ucm.base.arrays import round_up

SCALE_BYTES = 4


class Scorer(Protocol):
    """A summary is a row of bytes for one block and KV head. Stored ones depend on its layout: see `Offload`."""

    def summary_bytes(self, block_tokens: int, key_dim: int) -> int: ...

    def summarize(self, keys: torch.Tensor) -> torch.Tensor:
        """From float32 [blocks, heads, block_tokens, key_dim] to uint8 [blocks, heads, summary_bytes]."""

    def logits(self, queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Estimates the log of each earlier block's attention weight, [requests, heads, group, blocks].

        `queries` is float32 [requests, heads, group, key_dim], and scaled. `summaries` has a row for each page id.
        The other blocks' logits may be anything.
        """


class Mean:
    """The mean key, in 8 bits."""

    def summary_bytes(self, block_tokens: int, key_dim: int) -> int:
        return packed_bytes(1, key_dim)

    def summarize(self, keys: torch.Tensor) -> torch.Tensor:
        codes, scale = to_levels(keys.mean(2), 127)
        return pack([scale], [codes])

    def logits(self, queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
        scales, codes = unpack(earlier_summaries(summaries, batch), 1)
        return queries @ codes[..., : queries.shape[-1]].float().mT * scales.mT


class Quest:
    """Each channel's range (arXiv 2406.10774). It is rounded outwards to 8 bits, so the score stays an upper bound."""

    def summary_bytes(self, block_tokens: int, key_dim: int) -> int:
        return packed_bytes(1, 2 * key_dim)

    def summarize(self, keys: torch.Tensor) -> torch.Tensor:
        _, scale = to_levels(keys.flatten(2), 126)
        return pack([scale], [(keys.amin(2) / scale).floor(), (keys.amax(2) / scale).ceil()])

    def logits(self, queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
        scales, codes = unpack(earlier_summaries(summaries, batch), 1)
        by_sign = torch.cat([queries.clamp(max=0), queries.clamp(min=0)], -1)
        return by_sign @ codes[..., : by_sign.shape[-1]].float().mT * scales.mT


def summarize_pages(scorer: Scorer, pages: torch.Tensor, key_dim: int) -> torch.Tensor:
    """From [count, heads, block_tokens, key_dim + value_dim]. A page that is not full gives one that is of no use."""
    return scorer.summarize(pages[..., :key_dim].float())


def earlier_summaries(summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[requests, blocks, heads, summary_bytes]"""
    page_ids = batch.earlier_pages
    return torch.unflatten(summaries.index_select(0, page_ids.flatten()), 0, page_ids.shape)


def to_levels(vectors: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole numbers from -top to top, and each vector's scale."""
    scale = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-20) / top
    return (vectors / scale).round(), scale


def packed_bytes(scales: int, codes: int) -> int:
    return round_up(scales * SCALE_BYTES + codes, SCALE_BYTES)


def pack(scales: list[torch.Tensor], codes: list[torch.Tensor]) -> torch.Tensor:
    """The scales as float32, and then the codes as int8."""
    packed = torch.cat([torch.cat(scales, -1).view(torch.int8), torch.cat(codes, -1).to(torch.int8)], -1)
    return torch.nn.functional.pad(packed, (0, -packed.shape[-1] % SCALE_BYTES)).view(torch.uint8)


def unpack(summaries: torch.Tensor, scales: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From [..., blocks, heads, bytes] to [..., heads, blocks, scales] and [..., heads, blocks, codes and padding]."""
    by_head = summaries.transpose(-3, -2)
    return by_head.view(torch.float32)[..., :scales], by_head.view(torch.int8)[..., scales * SCALE_BYTES :]
