"""One layer's KV as attention and the scorers see it."""

import math
from typing import NamedTuple

import torch

from ucm.attention.plain import LayerTraits

PADDING = -1  # the position of a place that holds no entry


class Entries(NamedTuple):
    """Padded to the longest head, and in the order of their positions. It lives only while one layer runs."""

    keys: torch.Tensor  # [heads, entries, key_dim], rotated
    values: torch.Tensor
    positions: torch.Tensor  # [heads, entries]
    end: int  # the number of tokens seen
    scale: float
    traits: LayerTraits

    def visible(self, start: int, stop: int) -> torch.Tensor:
        """To the queries at these positions: [heads, 1, queries, entries]."""
        own, queries = self.positions[:, None, None], torch.arange(start, stop, device=self.positions.device)[:, None]
        oldest = (queries - (self.traits.window_tokens or stop) + 1).clamp(min=0)
        return (own <= queries) & (own >= oldest)

    def attention(self, queries: torch.Tensor, stop: int | None = None) -> torch.Tensor:
        """Of [heads, group, queries, key_dim] that end at `stop`, or at the end: [heads, group, queries, entries]."""
        stop = self.end if stop is None else stop
        logits = (queries.float().flatten(1, 2) * self.scale @ self.keys.float().mT).view(*queries.shape[:3], -1)
        logits.masked_fill_(~self.visible(stop - queries.shape[2], stop), -math.inf)
        return logits.softmax(-1).nan_to_num_()  # an old query may see nothing that is left
