"""Which blocks each KV head reads."""

import torch

from ucm.attention.blocks.batch import Batch
from ucm.attention.blocks.summaries import Scorer


def weigh(scorer: Scorer, queries: torch.Tensor, summaries: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The estimated attention on each earlier block, [requests, kv_heads, blocks]. See `Scorer.logits`."""
    logits = scorer.logits(queries, summaries, batch).float().masked_fill_(batch.is_beyond[:, None, None], -torch.inf)
    # Each query head has one unit of attention to give, so none outshouts its group.
    return logits.softmax(-1).sum(2).nan_to_num_(0)


def choose(weights: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[requests, kv_heads, count]: each request's `chosen_blocks`, and then its current block up to the row's end.

    They rise, so that attention's sums do not depend on how close calls were ranked.
    """
    best = rank(weights, batch, min(batch.most_blocks + 1, weights.shape[2]))
    is_spare = torch.arange(best.shape[2], device=best.device) >= batch.chosen_blocks[:, None, None]
    return torch.where(is_spare, batch.earlier_blocks[:, None, None], best).sort().values


def rank(scores: torch.Tensor, batch: Batch, count: int) -> torch.Tensor:
    """The forced blocks, and then the other earlier ones by falling score."""
    scores = scores.masked_fill(batch.is_forced[:, None], torch.inf)
    return scores.masked_fill_(batch.is_beyond[:, None], -torch.inf).topk(count).indices
