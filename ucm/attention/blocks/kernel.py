# mypy: allow-untyped-decorators
"""The logits of `gsa` summaries in one Triton kernel, which reads each summary once for its whole group of queries."""

import torch
import triton
import triton.language as tl

from ucm.attention.blocks.batch import Batch

TILE_BLOCKS = 16


@triton.jit(do_not_specialize=["blocks"])
def logits_kernel(
    queries: tl.tensor,  # [requests, heads, GROUP, DIM]
    codes: tl.tensor,  # the summaries as int8, [pages, heads, SUMMARY_BYTES]
    scales: tl.tensor,  # the same memory as float32
    page_ids: tl.tensor,  # int64 [requests, blocks]
    counts: tl.tensor,  # [requests]: how many of those are scored
    logits: tl.tensor,  # [requests, heads, GROUP, blocks]
    blocks: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    SUMMARY_BYTES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, head, request = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    count = tl.load(counts + request)
    if first >= count:
        return
    block, first_query = first + tl.arange(0, TILE), (request * tl.num_programs(1) + head) * GROUP
    channel, token, direction = tl.arange(0, PADDED_DIM), tl.arange(0, PADDED_TOKENS), tl.arange(0, 4)
    # The last tile reads its last block again, and stores it once.
    page = tl.load(page_ids + request * blocks + tl.minimum(block, count - 1))
    start = (page * tl.num_programs(1) + head) * SUMMARY_BYTES
    own_scales, own_codes = scales + start // 4, codes + start[:, None, None] + 20
    is_channel, is_token, each = channel < DIM, (token < TOKENS)[None, None, :], direction[None, :, None]
    center = tl.load(codes + start[:, None] + 20 + channel[None, :], mask=is_channel[None, :], other=0).to(tl.float32)
    center *= tl.load(own_scales)[:, None]
    pairs = tl.load(own_codes + (1 + each // 2) * DIM + channel[None, None, :], mask=is_channel[None, None, :], other=0)
    pairs = pairs.to(tl.int32)
    directions = tl.where(each % 2 == 0, pairs >> 4, (pairs & 15) - 8).to(tl.float32)
    coordinates = tl.load(own_codes + 3 * DIM + each * TOKENS + token[None, None, :], mask=is_token, other=0)
    coordinates = coordinates.to(tl.float32) * tl.load(own_scales[:, None] + 1 + direction[None, :])[:, :, None]
    for member in range(GROUP):
        query = tl.load(queries + (first_query + member) * DIM + channel, mask=is_channel, other=0.0)
        along = tl.sum(directions * query[None, None, :], axis=2)
        own = tl.where((token < TOKENS)[None, :], tl.sum(coordinates * along[:, :, None], axis=1), -float("inf"))
        top = tl.max(own, axis=1)
        total = tl.sum(center * query[None, :], axis=1) + top + tl.log(tl.sum(tl.exp(own - top[:, None]), axis=1))
        tl.store(logits + (first_query + member) * blocks + block, total, mask=block < count)


def kernel_logits(queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
    (requests, heads, group, dim), blocks, tokens = queries.shape, batch.block_table.shape[1], batch.block_tokens
    logits, summaries = queries.new_empty(requests, heads, group, blocks), summaries.contiguous()
    given = queries.contiguous(), summaries.view(torch.int8), summaries.view(torch.float32)
    table = batch.earlier_pages.contiguous(), batch.earlier_blocks
    sizes = group, dim, triton.next_power_of_2(dim), tokens, triton.next_power_of_2(tokens), summaries.shape[2]
    grid = triton.cdiv(blocks, TILE_BLOCKS), heads, requests
    with torch.cuda.device(queries.get_device()):  # -1, on a CPU, changes nothing
        logits_kernel[grid](*given, *table, logits, blocks, *sizes, TILE_BLOCKS)
    return logits
