"""The two passes over a stitched prompt. An engine runs its model on a pass's `positions`, and calls its `attend`."""

import torch

from ucm.attention.plain import attend_at, visible
from ucm.attention.selection import Selection
from ucm.reuse.stitch import Stitch


class Scout:
    """Reads the question over the chunks as they were stored, to see which of their tokens it attends to.

    It also computes the `opening`, which lies before the first moved chunk and is exact. The question does not see the
    `gaps`, which have no KV yet, or the chunks' own `sinks`.
    """

    def __init__(
        self, stitch: Stitch, opening: torch.Tensor, question: torch.Tensor, gaps: torch.Tensor, sinks: torch.Tensor
    ) -> None:
        self.positions = torch.cat([opening, question])
        self.token_layers = 0
        self.attention: list[torch.Tensor] = []  # [tokens] for each layer
        self._stitch = stitch
        self._opening = opening
        self._question = question
        self._gaps = gaps
        self._hidden = torch.cat([gaps, sinks])

    def attend(self, layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        rows, traits, split = self._stitch.layer(layer), self._stitch.traits[layer], len(self._opening)
        rows[:, self.positions] = fresh.to(rows.dtype)
        rows[:, self._gaps] = 0  # a weight of zero times a leftover NaN is still NaN
        self.token_layers += len(self.positions)
        grouped = queries[:, split:].reshape(len(rows), -1, traits.key_dim).to(rows.dtype) * scale
        logits = (grouped @ rows[..., : traits.key_dim].mT).view(len(queries), len(self._question), -1)
        is_seen = visible(self._question, rows.shape[1], traits.window_tokens).index_fill_(1, self._hidden, False)
        weights = logits.float().masked_fill_(~is_seen, -torch.inf).softmax(-1)
        # The few heads that retrieve would drown in a sum over all of them.
        self.attention.append(weights.amax((0, 1)))
        output = weights.view(len(rows), -1, rows.shape[1]).to(rows.dtype) @ rows[..., traits.key_dim :]
        output = output.view(len(queries), len(self._question), -1).to(queries.dtype)
        if not split:
            return output
        return torch.cat([attend_at(queries[:, :split], self._opening, rows, scale, traits.window_tokens), output], 1)


class Repair:
    """Computes the tokens that have no KV, and writes fresh KV over that of the moved tokens that are selected.

    `positions` are those that go on to the next layer. They only become fewer, and the last is the prompt's.
    """

    positions: torch.Tensor

    def __init__(self, stitch: Stitch, lacking: torch.Tensor, moved: torch.Tensor, selection: Selection) -> None:
        self.token_layers = 0
        self._stitch = stitch
        self._lacking = lacking
        self._moved = moved
        self._selection = selection
        self._select(selection.first())

    def attend(self, layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        rows, traits, positions = self._stitch.layer(layer), self._stitch.traits[layer], self.positions
        self.token_layers += len(positions)
        if layer == len(self._stitch.traits) - 1:
            self.positions = positions[-1:]  # only its logits are needed
        elif len(own := self._moved[self._selected]):
            own_fresh = fresh[:, torch.searchsorted(positions, own)]
            self._select(self._selection.further(layer, self._selected, own_fresh, rows[:, own]))
        rows[:, positions] = fresh.to(rows.dtype)
        going_on = torch.searchsorted(positions, self.positions)
        output = queries.new_zeros(*queries.shape[:2], traits.value_dim)
        attended = attend_at(queries[:, going_on], self.positions, rows, scale, traits.window_tokens)
        output[:, going_on] = attended.to(output.dtype)
        return output

    def _select(self, tokens: torch.Tensor) -> None:
        self._selected = tokens
        self.positions = torch.cat([self._lacking, self._moved[tokens]]).sort().values


Pass = Scout | Repair
