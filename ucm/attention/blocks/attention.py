"""One token of each request attends to the pages that its KV heads chose."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from ucm.attention import plain
from ucm.attention.blocks import cpu


def group_queries(queries: torch.Tensor, kv_heads: int, scale: float) -> torch.Tensor:
    """From [requests, query_heads, key_dim] to scaled float32 [requests, kv_heads, group, key_dim]."""
    return torch.unflatten(queries, 1, (kv_heads, -1)).float().contiguous() * scale


def attend(queries: torch.Tensor, pages: torch.Tensor, page_ids: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """From grouped queries to [requests, kv_heads, group, value_dim], which is 0 for a request of no tokens.

    `pages` is [pages, kv_heads, block_tokens, key_dim + value_dim], with any strides. A head reads the first
    `tokens` [requests] of its row of `page_ids` [requests, kv_heads, count].
    """
    return (attend_in_turn if pages.is_cpu else attend_at_once)(queries, pages, page_ids, tokens)


def attend_at_once(
    queries: torch.Tensor, pages: torch.Tensor, page_ids: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    rows, key_dim = _gather(pages, page_ids), queries.shape[3]
    numbers = torch.arange(rows.shape[2], device=rows.device)
    # Unwritten memory may hold NaN, which would get through a mask.
    rows.masked_fill_((numbers >= tokens[:, None])[:, None, :, None], 0)
    mask = (numbers < tokens.clamp(min=1)[:, None])[:, None, None]
    keys, values = rows[..., :key_dim], rows[..., key_dim:]
    return scaled_dot_product_attention(queries.to(rows.dtype), keys, values, mask, scale=1.0)


def attend_in_turn(
    queries: torch.Tensor, pages: torch.Tensor, page_ids: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    """A CPU reads the lengths with no wait, and so does no work on padding."""
    outputs = queries.new_zeros(*queries.shape[:3], pages.shape[3] - queries.shape[3])
    for request, count in enumerate(tokens.tolist()):
        own, own_ids = queries[request], page_ids[request, :, : -(-count // pages.shape[2])]
        if count and not cpu.attend(own, pages, own_ids, count, outputs[request]):
            outputs[request] = plain.attend(own.to(pages.dtype), _gather(pages, own_ids)[:, :count], 1.0)
    return outputs


def _gather(pages: torch.Tensor, page_ids: torch.Tensor) -> torch.Tensor:
    """From [..., kv_heads, count] to a copy of their rows, [..., kv_heads, count * block_tokens, width]."""
    heads = torch.arange(pages.shape[1], device=pages.device)[:, None]
    if not pages.is_contiguous():
        return pages[page_ids, heads].flatten(-3, -2)
    # This copies whole pages, where indexing copies numbers.
    rows = pages.flatten(0, 1).index_select(0, heads.add(page_ids, alpha=len(heads)).flatten())
    return rows.view(*page_ids.shape[:-1], -1, pages.shape[3])
