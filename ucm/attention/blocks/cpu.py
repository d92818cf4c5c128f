"""The compiled loops for one request's CPU tensors. `numpy()` hands them the tensors' own memory, with no copy."""

import torch

from ucm import _native

_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of `Number` in native.h
_MOST_THREADS = 4  # the loop has one; with more than these, torch wins although it copies


def gsa_logits(
    queries: torch.Tensor, summaries: torch.Tensor, page_ids: torch.Tensor, block_tokens: int
) -> torch.Tensor | None:
    """[kv_heads, group, len(page_ids)], or None on other processors and at unusual sizes."""
    first, count = int(page_ids[0]), len(page_ids)
    is_one_run = page_ids.equal(torch.arange(first, first + count))
    own = summaries[first : first + count] if is_one_run else summaries.index_select(0, page_ids)
    logits = queries.new_empty(count, *queries.shape[:2])
    memory = own.contiguous().numpy(), queries.contiguous().numpy(), logits.numpy()
    is_done = _native.score_summaries(*memory, *queries.shape, block_tokens, summaries.shape[2])
    return logits.permute(1, 2, 0) if is_done else None


def attend(
    queries: torch.Tensor, pages: torch.Tensor, page_ids: torch.Tensor, tokens: int, output: torch.Tensor
) -> bool:
    """Fills `output` [kv_heads, group, dim] from the pages where they lie. False if it cannot, or torch is faster."""
    _, heads, block_tokens, width = pages.shape
    suits = pages.is_contiguous() and pages.dtype in _TYPES and width == 2 * queries.shape[2]
    if not suits or torch.get_num_threads() > _MOST_THREADS:
        return False
    places = torch.arange(heads)[:, None].add(page_ids, alpha=heads).contiguous()
    memory = pages.view(torch.uint8).numpy(), places.numpy(), queries.contiguous().numpy(), output.numpy()
    last_tokens = (tokens - 1) % block_tokens + 1
    return _native.attend_pages(*memory, *queries.shape, block_tokens, last_tokens, _TYPES.index(pages.dtype))
