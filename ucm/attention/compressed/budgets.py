"""Shares a number of entries out among layers and heads, and picks each one's best."""

import math
from collections.abc import Sequence

import numpy as np
import torch

HEADS = ("uniform", "adaptive")
LAYERS = ("uniform", "pyramid", "entropy", "global")

Ratios = tuple[float | tuple[float, ...], ...]  # for each layer, or for each of its heads

_LAYER_FLOOR = 0.2  # of the mean budget, which each layer has whatever its entropy
_PYRAMID_SLOPE = 20
_PYRAMID_WINDOW = 64


def choose(
    scores: Sequence[torch.Tensor],
    budget: float,
    head_floor: float,
    layers: str | Ratios,
    spreads: Sequence[float] = (),
) -> list[torch.Tensor]:
    """Masks like `scores`, [heads, entries] for each layer. `budget` is the mean for a head; -inf is never kept.

    A head has `head_floor` of its budget for sure, and the rest goes to its layer's best scores.
    `spreads` is for "entropy": among how many entries each layer spreads its attention.
    """
    if layers == "global":
        return _best_overall(scores, budget)
    if isinstance(layers, str):
        budgets: Sequence[int | list[int]] = _by_layer(
            layers, whole(budget), [each.shape[1] for each in scores], spreads
        )
    else:
        tokens = budget / (1 - mean_ratio(layers))
        budgets = [
            [whole(tokens * (1 - ratio)) for ratio in own] if isinstance(own, tuple) else whole(tokens * (1 - own))
            for own in layers
        ]
    return [_by_head(each, own, head_floor) for each, own in zip(scores, budgets, strict=True)]


def whole(budget: float) -> int:
    return max(1, math.floor(budget + 1e-9))


def mean_ratio(ratios: Ratios) -> float:
    return float(np.mean([np.mean(own) for own in ratios]))


def best(scores: torch.Tensor, counts: int | list[int]) -> torch.Tensor:
    """Of each row. Ties go to the later entry."""
    order = scores.argsort(dim=-1, stable=True)
    limits = scores.shape[-1] - torch.tensor(counts, device=scores.device)[..., None]
    is_best = (torch.arange(scores.shape[-1], device=scores.device) >= limits).expand_as(order)
    return torch.zeros_like(is_best).scatter(-1, order, is_best) & (scores > -math.inf)


def _by_head(scores: torch.Tensor, budget: int | list[int], floor: float) -> torch.Tensor:
    if floor == 1 or isinstance(budget, list):
        return best(scores, budget)
    raised = scores.masked_fill(best(scores, whole(floor * budget)), math.inf)
    return best(raised.T.flatten(), budget * len(scores)).view(-1, len(scores)).T


def _best_overall(scores: Sequence[torch.Tensor], budget: float) -> list[torch.Tensor]:
    """Each head keeps at least one."""
    flat = torch.cat([each.masked_fill(best(each, 1), math.inf).flatten() for each in scores])
    kept = best(flat, whole(max(1, budget) * sum(map(len, scores)))).split_with_sizes([each.numel() for each in scores])
    return [own.view(each.shape) for own, each in zip(kept, scores, strict=True)]


def _by_layer(kind: str, budget: int, lengths: list[int], spreads: Sequence[float]) -> list[int]:
    count, total = len(lengths), budget * len(lengths)
    if kind == "pyramid":
        first = min(2 * budget - budget / _PYRAMID_SLOPE, max(lengths) - _PYRAMID_WINDOW)
        if count > 1 and _PYRAMID_WINDOW <= 2 * budget - first <= first:
            return _rounded(np.linspace(first, 2 * budget - first, count), total)
    if kind == "entropy" and total < sum(lengths):
        shares = np.minimum(lengths, max(1, _LAYER_FLOOR * budget))
        while (left := total - shares.sum()) > 1e-6:  # what a full layer cannot take goes round again
            weights = np.array(spreads) * (shares < lengths)
            shares = np.minimum(lengths, shares + left * weights / weights.sum())
        return _rounded(shares, total)
    return [budget] * count


def _rounded(shares: np.ndarray, total: int) -> list[int]:
    """By largest remainder."""
    counts = np.floor(shares).astype(int)
    counts[np.argsort(counts - shares, kind="stable")[: total - counts.sum()]] += 1
    return [int(count) for count in counts]
