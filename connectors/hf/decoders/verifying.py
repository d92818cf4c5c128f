"""Runs drafts through the model: each row's last token and its draft, in one pass."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention

from ucm.attention.plain import LayerTraits
from ucm.connectors.hf.buffers import BufferCache
from ucm.connectors.hf.model import Model
from ucm.connectors.hf.tap import TappedCache
from ucm.speculation.drafter import Draft

_CLEARED_TOKENS = 32  # at a time


class Verifier(Protocol):
    def run(self, rows: list[int], last_tokens: list[int], drafts: list[Draft]) -> torch.Tensor:
        """The logits after each token, [tokens, vocabulary]: row by row, the last token and then the nodes."""

    def keep(self, row: int, path: list[int]) -> None:
        """Keeps the KV of the row's last token and of these nodes. That of the others is overwritten later."""


class ChainVerifier:
    """For one row of any model: a chain is masked as any other run of tokens is."""

    def __init__(self, model: Model, cache: BufferCache) -> None:
        self._model = model
        self._cache = cache
        self._drafted = 0

    def run(self, rows: list[int], last_tokens: list[int], drafts: list[Draft]) -> torch.Tensor:
        self._drafted = len(drafts[0])
        fed = last_tokens + [token for token, _, _ in drafts[0]]
        return self._model.logits([fed], self._cache, len(fed))[0]

    def keep(self, row: int, path: list[int]) -> None:
        self._cache.crop(len(path) - self._drafted)


class PackedVerifier:
    """The model sees all rows' tokens as one sequence, so a long draft pads no other row. Attention is run here."""

    def __init__(self, model: Model, traits: list[LayerTraits], cache: BufferCache, paddings: list[int]) -> None:
        self._model = model
        self._traits = traits
        self._cache = cache
        self._layers = cache.buffer_layers
        self._device = self._layers[0].device
        self._has_windows = any(layer.window_tokens for layer in traits)
        self._starts = paddings
        self._cleared = cache.get_seq_length()
        self._ends = [self._cleared] * len(paddings)  # the column behind each row's kept KV

    def run(self, rows: list[int], last_tokens: list[int], drafts: list[Draft]) -> torch.Tensor:
        self._make_room(max(self._ends[row] + 1 + len(draft) for row, draft in zip(rows, drafts, strict=True)))
        if len(rows) == len(self._ends) and not any(drafts) and (len(set(self._ends)) == 1 or not self._has_windows):
            return self._run_plainly(last_tokens)
        tokens: list[int] = []
        positions, places = [], []
        self._drafted: list[tuple[int, slice, torch.Tensor, torch.Tensor]] = []
        for row, last, draft in zip(rows, last_tokens, drafts, strict=True):
            depths = [0]
            for _, parent, _ in draft:
                depths.append(depths[parent + 1] + 1)
            if draft:
                span = slice(len(tokens), len(tokens) + len(depths))
                self._drafted.append((row, span, self._tensor(depths), self._ancestry(draft)))
            tokens += [last, *(token for token, _, _ in draft)]
            positions += [self._ends[row] - self._starts[row] + depth for depth in depths]
            places += [(row, self._ends[row] + node) for node in range(len(depths))]
        self._rows, self._columns = self._tensor(places).unbind(1)
        self._plain_rows = self._find_plain_rows(rows, drafts)
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}
        tapped = TappedCache(len(self._layers), self._attend, lambda: 0)
        return self._model.logits([tokens], tapped, len(tokens), None, self._tensor([positions]))[0]

    def keep(self, row: int, path: list[int]) -> None:
        start = self._ends[row] + 1
        self._ends[row] = start + len(path)
        if path and path[-1] != len(path) - 1:
            columns = start + self._tensor(path)
            for layer in self._layers:
                layer.buffer[row, :, start : self._ends[row]] = layer.buffer[row].index_select(1, columns)

    def _run_plainly(self, last_tokens: list[int]) -> torch.Tensor:
        """The model's own attention costs less Python. It puts all new KV in one column, and windows end there."""
        column, mask, positions = max(self._ends), None, None
        behind = [row for row, end in enumerate(self._ends) if end < column]
        if behind or any(self._starts):
            starts, ends = self._tensor(self._starts)[:, None], self._tensor(self._ends)[:, None]
            columns = torch.arange(column + 1, device=self._device)
            mask, positions = ((columns >= starts) & (columns < ends) | (columns == column)).long(), ends - starts
        self._cache.set_length(column)
        logits = self._model.forward([[token] for token in last_tokens], self._cache, mask, positions)
        if behind:
            rows, own_columns = self._tensor(behind), self._tensor([self._ends[row] for row in behind])
            for layer in self._layers:
                layer.buffer[rows, :, own_columns] = layer.buffer[rows, :, column]
        return logits

    def _make_room(self, end: int) -> None:
        """A row attends to columns that only longer rows have filled, with a weight of zero: they must be no NaN."""
        self._cache.reserve(max(self._cleared, *self._ends), end + _CLEARED_TOKENS)
        if len(self._ends) > 1 and end > self._cleared:
            for layer in self._layers:
                layer.buffer[:, :, self._cleared : end + _CLEARED_TOKENS] = 0
            self._cleared = end + _CLEARED_TOKENS

    def _find_plain_rows(self, rows: list[int], drafts: list[Draft]) -> tuple[slice, torch.Tensor, int] | None:
        """The rows from the first to the last with no draft, the pass's token for each, and the columns they take."""
        if not (plain := [row for row, draft in zip(rows, drafts, strict=True) if not draft]):
            return None
        roots = dict(zip(rows, itertools.accumulate((1 + len(draft) for draft in drafts), initial=0), strict=False))
        spanned = range(plain[0], plain[-1] + 1)
        self._plain_targets = self._tensor([roots[row] for row in plain])
        self._plain_sources = self._tensor([row - plain[0] for row in plain])
        tokens = self._tensor([roots.get(row, 0) for row in spanned])
        return slice(spanned.start, spanned.stop), tokens, max(self._ends[row] for row in plain) + 1

    def _attend(self, layer: int, queries: torch.Tensor, new: torch.Tensor, scale: float) -> torch.Tensor:
        """From [query_heads, tokens, key_dim] and [kv_heads, tokens, width], to [query_heads, tokens, value_dim]."""
        buffer, traits = self._layers[layer].buffer, self._traits[layer]
        buffer[self._rows, :, self._columns] = new.transpose(0, 1).to(buffer.dtype)
        output = queries.new_empty(queries.shape[1], traits.query_heads, traits.value_dim)

        def attend(own: torch.Tensor, kv: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            # A group's heads pass for queries of one head, so its KV is read once.
            grouped, kv = own.reshape(len(kv), traits.kv_heads, -1, traits.key_dim), kv.to(own.dtype)
            keys, values = kv[..., : traits.key_dim], kv[..., traits.key_dim :]
            return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)

        if self._plain_rows:
            rows, tokens, end = self._plain_rows
            mask = self._plain_mask(rows, end, traits, queries.dtype)
            mixed = attend(queries.transpose(0, 1)[tokens], buffer[rows, :, end - mask.shape[-1] : end], mask)
            output[self._plain_targets] = mixed.flatten(1, 2)[self._plain_sources]
        for row, span, depths, ancestry in self._drafted:
            mask = self._draft_mask(row, depths, ancestry, traits, queries.dtype)
            end = self._ends[row] + len(depths)
            mixed = attend(queries[:, span], buffer[row : row + 1, :, end - mask.shape[-1] : end], mask)
            output[span] = mixed.reshape(traits.query_heads, len(depths), -1).transpose(0, 1)
        return output.transpose(0, 1)

    def _plain_mask(self, rows: slice, end: int, traits: LayerTraits, dtype: torch.dtype) -> torch.Tensor:
        """[rows, 1, 1, columns before `end`]."""
        if (key := (None, traits.window_tokens, dtype)) not in self._masks:
            lasts = [min(last, end - 1) for last in self._ends[rows]]
            window = traits.window_tokens or end
            firsts = [max(start, last + 1 - window) for start, last in zip(self._starts[rows], lasts, strict=True)]
            columns = torch.arange(min(firsts), end, device=self._device)
            visible = (columns >= self._tensor(firsts)[:, None]) & (columns <= self._tensor(lasts)[:, None])
            self._masks[key] = _additive(visible, dtype)[:, None, None]
        return self._masks[key]

    def _draft_mask(
        self, row: int, depths: torch.Tensor, ancestry: torch.Tensor, traits: LayerTraits, dtype: torch.dtype
    ) -> torch.Tensor:
        """[group * nodes, columns up to the last node]. A node sees the kept tokens, its ancestors and itself."""
        window, group = traits.window_tokens, traits.query_heads // traits.kv_heads
        if (key := (row, window, group, dtype)) not in self._masks:
            kept = min(self._ends[row] - self._starts[row], window or self._ends[row])
            visible = torch.cat([ancestry.new_ones(len(depths), kept), ancestry], 1)
            if window:
                visible &= depths[:, None] - torch.cat([torch.arange(-kept, 0, device=self._device), depths]) < window
            self._masks[key] = _additive(visible, dtype).repeat(group, 1)
        return self._masks[key]

    def _ancestry(self, draft: Draft) -> torch.Tensor:
        """[1 + nodes, 1 + nodes]"""
        lines = [[True] + [False] * len(draft)]
        for node, (_, parent, _) in enumerate(draft, 1):
            lines.append(lines[parent + 1].copy())
            lines[node][node] = True
        return self._tensor(lines)

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self._device)


def _additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Attention would otherwise convert it in every layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
