"""One layer's KV as attention and the scorers see it."""

import math
from typing import NamedTuple

import torch

from ucm.attention.plain import LayerTraits

PADDING = -1  # the position of a place that holds no entry

_QUERIES_AT_ONCE = 128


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
        window = self.traits.window_tokens or stop
        oldest = queries // window * window if self.traits.is_chunked else (queries - window + 1).clamp(min=0)
        return (own <= queries) & (own >= oldest)

    def attention(self, queries: torch.Tensor, stop: int | None = None) -> torch.Tensor:
        """Of [heads, group, queries, key_dim] that end at `stop`, or at the end: [heads, group, queries, entries]."""
        logits = self._logits(queries, self.end if stop is None else stop)
        weights = logits.softmax(-1).nan_to_num_()  # an old query may see nothing that is left
        return weights if self.traits.sink_logits is None else weights * self._share_beside_sink(logits)

    def beside_sink(self, output: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
        """The last queries' output, [heads, group, queries, value_dim], from that of a softmax with no sink."""
        if self.traits.sink_logits is None:
            return output
        shares, stop = [], self.end - queries.shape[2]
        for some in torch.split(queries, _QUERIES_AT_ONCE, 2):
            shares.append(self._share_beside_sink(self._logits(some, stop := stop + some.shape[2])))
        return (output * torch.cat(shares, 2)).to(output.dtype)

    def _logits(self, queries: torch.Tensor, stop: int) -> torch.Tensor:
        logits = (queries.float().flatten(1, 2) * self.scale @ self.keys.float().mT).view(*queries.shape[:3], -1)
        return logits.masked_fill_(~self.visible(stop - queries.shape[2], stop), -math.inf)

    def _share_beside_sink(self, logits: torch.Tensor) -> torch.Tensor:
        assert self.traits.sink_logits is not None
        return (logits.logsumexp(-1, keepdim=True) - self.traits.sink_logits.view(len(logits), -1, 1, 1)).sigmoid()
