"""Geometric summaries: a block's keys as points in a space of four directions around their mean.

The first direction leads to the key of largest norm once the mean is taken out, and the others are the top singular
vectors of what is left. Each key keeps its coordinates, so a query gets an estimate of every logit in the block.

    float32 x 5       the scale of the mean, and of each direction's term
    int8 x dim        the mean
    int8 x 2 x dim    directions 0 and 1, then 2 and 3, as 16 * first + second + 8
    int8 x 4 x tokens the coordinates
"""

import torch

from ucm.attention.blocks import cpu
from ucm.attention.blocks.batch import Batch
from ucm.attention.blocks.summaries import earlier_summaries, pack, packed_bytes, to_levels, unpack

DIRECTIONS = 4
_MAX_KERNEL_SIDE = 256  # of a block's keys; more would not fit in a GPU's registers
# A matrix's 4,096th power leaves under 2% of an eigenvector whose value is 0.1% below the top one's.
_POWERS = (8, 8, 8, 8)  # in rounds, so that float32 does not overflow


class Geometric:
    def summary_bytes(self, block_tokens: int, key_dim: int) -> int:
        return packed_bytes(1 + DIRECTIONS, 3 * key_dim + DIRECTIONS * block_tokens)

    def summarize(self, keys: torch.Tensor) -> torch.Tensor:
        center, center_scale = to_levels(keys.mean(2), 127)
        rest = keys - (center * center_scale)[:, :, None]
        farthest = rest.take_along_dim(rest.norm(dim=-1, keepdim=True).argmax(2, keepdim=True), 2)[:, :, 0]
        terms = [_take_out(rest, farthest)]
        terms += [_take_out(rest, direction) for direction in _singular_directions(rest, DIRECTIONS - 1)]
        directions, coordinates, scales = zip(*terms, strict=True)
        pairs = [16 * first + second + 8 for first, second in zip(directions[::2], directions[1::2], strict=True)]
        return pack([center_scale, *scales], [center, *pairs, *coordinates])

    def logits(self, queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
        if queries.is_cuda and max(queries.shape[3], batch.block_tokens) <= _MAX_KERNEL_SIDE:
            from ucm.attention.blocks.kernel import kernel_logits

            return kernel_logits(queries, summaries, batch)
        if queries.is_cpu and (logits := _cpu_logits(queries, summaries, batch)) is not None:
            return logits
        return reference_logits(queries, summaries, batch)


def reference_logits(queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
    """What the kernels compute."""
    center, directions, coordinates = read(earlier_summaries(summaries, batch), batch.block_tokens, queries.shape[3])
    along = torch.unflatten(directions.flatten(2, 3) @ queries.mT, 2, (-1, DIRECTIONS))
    return queries @ center.mT + (coordinates @ along).logsumexp(3).mT


def read(summaries: torch.Tensor, block_tokens: int, key_dim: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For [..., heads, blocks]: the mean, the directions [4, key_dim], and the coordinates [block_tokens, 4]."""
    scales, codes = unpack(summaries, 1 + DIRECTIONS)
    pairs = torch.unflatten(codes[..., key_dim : 3 * key_dim], -1, (2, key_dim))
    directions = torch.stack([pairs >> 4, (pairs & 15) - 8], -2).flatten(-3, -2).float()
    coordinates = torch.unflatten(codes[..., 3 * key_dim :][..., : DIRECTIONS * block_tokens], -1, (DIRECTIONS, -1))
    return codes[..., :key_dim] * scales[..., :1], directions, (coordinates * scales[..., 1:, None]).mT


def _cpu_logits(queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor | None:
    logits = queries.new_empty(*queries.shape[:3], batch.block_table.shape[1])
    for request, count in enumerate(batch.earlier_blocks.tolist()):
        if count:
            own = cpu.gsa_logits(queries[request], summaries, batch.earlier_pages[request, :count], batch.block_tokens)
            if own is None:
                return None
            logits[request, :, :, :count] = own
    return logits


def _take_out(rest: torch.Tensor, direction: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Subtracts the rounded direction's term from `rest`, so that later terms make up for the rounding."""
    codes, _ = to_levels(direction, 7)
    along = (rest @ codes[..., None])[..., 0] / codes.square().sum(-1, keepdim=True).clamp(min=1)
    coordinates, scale = to_levels(along, 127)
    rest -= (coordinates * scale)[..., None] * codes[:, :, None]
    return codes, coordinates, scale


def _singular_directions(rest: torch.Tensor, count: int) -> list[torch.Tensor]:
    """The top ones, not normalized, from the tokens' small Gram matrix."""
    gram, directions = (rest @ rest.mT).nan_to_num_(0, 0, 0), []
    for _ in range(count):
        vector = _top_eigenvector(gram)
        directions.append((vector @ rest)[:, :, 0])
        gram = gram - (gram @ vector.mT) @ vector
    return directions


def _top_eigenvector(gram: torch.Tensor) -> torch.Tensor:
    """[..., 1, tokens]. torch's `eigh` would wait for the device, to see whether it has converged."""
    for power in _POWERS:
        largest = gram.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)
        gram = torch.linalg.matrix_power(gram / largest, power)
    # Now all rows are multiples of it, and the longest is the most exact.
    longest = gram.diagonal(dim1=-2, dim2=-1).argmax(-1, keepdim=True)[..., None]
    return torch.nn.functional.normalize(gram.take_along_dim(longest, -2), dim=-1)
