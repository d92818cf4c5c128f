"""Expected Attention: future queries are taken to be Gaussian, and entries stay by what they can expect from them."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar

import torch

from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.plain import LayerTraits
from ucm.attention.rope import Rope
from ucm.attention.scorers.base import ALL, Scorer

_RECENT_WHILE_DECODING = 32
_MAX_KERNEL_WIDTH = 128  # a wider covariance does not fit in a multiprocessor's memory


@dataclass(frozen=True)
class ExpectedAttention(Scorer):
    sinks: int = 4
    horizon: int = 512  # the positions over which the rotation is averaged
    head_floor: float = 0.5
    epsilon: float = 0.005  # with 0, small models retrieve nothing
    through_output: bool = False  # weigh by |W_o v| in place of |v|

    default_heads: ClassVar[str] = "adaptive"

    @property
    def queries_needed(self) -> int:
        return ALL

    def why_unfit(self, traits: LayerTraits) -> str | None:
        if traits.rope is None:
            return "it needs a rotary embedding that UCM can read"
        return "it has no o_proj for through_output" if self.through_output and traits.output_weight is None else None

    def protected(self, budget: int, is_decoding: bool) -> tuple[int, int]:
        return self.sinks, max(self.recent, _RECENT_WHILE_DECODING * is_decoding)

    def score(self, layer: Layer, entries: Entries, queries: torch.Tensor, budget: int) -> torch.Tensor:
        rope, end, device = entries.traits.rope, entries.end, queries.device
        assert rope is not None
        queries = queries[:, :, -max(1, end - self.sinks) :]
        unrotated = rope.rotate(queries, -torch.arange(end - queries.shape[2], end, device=device)) * entries.scale
        mean = unrotated.mean(2, keepdim=True)
        covariance = (centered := unrotated - mean).mT @ centered / queries.shape[2]
        # Keys get the mean rotation's transpose. That mean is no rotation, and must not be normalized.
        own, partner = (
            each.mean(0) for each in rope.tables(-torch.arange(end, end + max(1, self.horizon), device=device))
        )
        logits = expected_logits
        if device.type == "cuda" and entries.traits.key_dim <= _MAX_KERNEL_WIDTH and find_spec("triton"):
            from ucm.attention.scorers.kernel import expected_logits as logits
        expected = logits(entries.keys, mean[:, :, 0], covariance, rope, own, partner)
        attention = expected.masked_fill((entries.positions < self.sinks)[:, None], -math.inf).softmax(-1).mean(1)
        return (attention + self.epsilon) * self._sizes(entries, queries.shape[1])

    def _sizes(self, entries: Entries, group: int) -> torch.Tensor:
        values, weight = entries.values.float(), entries.traits.output_weight
        if not self.through_output or weight is None:
            return values.square().sum(-1).sqrt()
        slices = weight.float().T.reshape(len(values), group, values.shape[-1], -1)
        return ((values[:, None] @ (slices @ slices.mT)) * values[:, None]).sum(-1).clamp(min=0).sqrt().mean(1)


def expected_logits(
    keys: torch.Tensor,
    mean: torch.Tensor,
    covariance: torch.Tensor,
    rope: Rope,
    own: torch.Tensor,
    partner: torch.Tensor,
) -> torch.Tensor:
    """log E[exp(q u)], for u the keys mixed by `own` and `partner`: [heads, group, entries]. The kernel's reference."""
    mixed = rope.mix(keys.float(), own, partner)[:, None]
    return ((mixed @ covariance / 2 + mean[:, :, None]) * mixed).sum(-1)
