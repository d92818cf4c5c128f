"""The passes over a stitched prompt. An engine runs its model on a pass's `positions`, and calls its `attend`."""

import torch

from ucm.attention.plain import attend_at, visible
from ucm.attention.prompt_kv import PromptKV
from ucm.attention.selection import Selection


class Fill:
    """Computes tokens that have no KV, where all before them have."""

    def __init__(self, kv: PromptKV, positions: torch.Tensor) -> None:
        self.positions = positions
        self.token_layers = 0
        self._kv = kv

    def attend(self, layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        rows = self._kv.layer(layer)
        self._kv.write(layer, rows, self.positions, fresh)
        self.token_layers += len(self.positions)
        return attend_at(queries, self.positions, rows, scale, self._kv.traits[layer].window_tokens)


class Scout:
    """Reads the question over the chunks as they were stored, to see which of their tokens it attends to.

    It also computes the `opening`, which lies before the first moved chunk and is exact. The question does not see the
    `gaps`, which have no KV yet, or the chunks' own `sinks`.
    """

    def __init__(
        self, kv: PromptKV, opening: torch.Tensor, question: torch.Tensor, gaps: torch.Tensor, sinks: torch.Tensor
    ) -> None:
        self.positions = torch.cat([opening, question])
        self.token_layers = 0
        self.attention: list[torch.Tensor] = []  # [tokens] for each layer
        self._kv = kv
        self._opening = opening
        self._question = question
        self._gaps = gaps
        self._hidden = torch.cat([gaps, sinks])

    def attend(self, layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        rows, traits, split = self._kv.layer(layer), self._kv.traits[layer], len(self._opening)
        self._kv.write(layer, rows, self.positions, fresh)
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

    `positions` are those that go on to the next layer. They only become fewer, and the last of them is never let go.
    """

    positions: torch.Tensor

    def __init__(
        self, kv: PromptKV, lacking: torch.Tensor, moved: torch.Tensor, selection: Selection, selected: torch.Tensor
    ) -> None:
        self.token_layers = 0
        self._kv = kv
        self._lacking = lacking
        self._moved = moved
        self._selection = selection
        self._selected = selected
        self.positions = torch.cat([lacking, moved[selected]]).sort().values

    def attend(self, layer: int, queries: torch.Tensor, fresh: torch.Tensor, scale: float) -> torch.Tensor:
        rows, traits, positions = self._kv.layer(layer), self._kv.traits[layer], self.positions
        self.token_layers += len(positions)
        if layer == len(self._kv.traits) - 1:
            self.positions = positions[-1:]  # only its logits are needed
        elif len(own := self._moved[self._selected]):
            own_fresh = fresh.index_select(1, torch.searchsorted(positions, own))
            self._select(self._selection.further(layer, self._selected, own_fresh, rows.index_select(1, own)))
        self._kv.write(layer, rows, positions, fresh)
        going_on = torch.searchsorted(positions, self.positions)
        output = queries.new_zeros(*queries.shape[:2], traits.value_dim)
        attended = attend_at(queries.index_select(1, going_on), self.positions, rows, scale, traits.window_tokens)
        return output.index_copy_(1, going_on, attended.to(output.dtype))

    def _select(self, tokens: torch.Tensor) -> None:
        self._selected = tokens
        self.positions = torch.unique(torch.cat([self._lacking, self._moved[tokens], self.positions[-1:]]))


Pass = Fill | Scout | Repair
