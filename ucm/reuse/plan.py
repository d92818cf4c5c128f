"""Sorts a prompt's positions into those that are exact, those that came with a moved chunk, and those with no KV."""

import torch

from ucm.attention.selection import SELECTIONS
from ucm.reuse.chunks import Found
from ucm.reuse.passes import Repair, Scout
from ucm.reuse.settings import ChunkReuse
from ucm.reuse.stitch import Stitch

_MOST_QUESTION_TOKENS = 128  # of its last; their attention weights are held for a whole layer
_LEAST_ATTENTION = 1e-12  # a token outside a sliding window still matters, through those that see it
_SINK_TOKENS = 4  # a chunk's first, which draw the attention that belongs to the prompt's own start


class Plan:
    def __init__(
        self, setting: ChunkReuse, stitch: Stitch, found: list[Found], prefix_tokens: int, question_tokens: int
    ) -> None:
        self._setting = setting
        self._stitch = stitch
        tokens, device = stitch.rows[0].shape[1], stitch.rows[0].device
        positions, origins = torch.arange(tokens), torch.full((tokens,), -1)  # 0 is exact, and -1 has no KV
        origins[:prefix_tokens] = 0
        for each in found:
            origins[each.start : each.stop] = each.origin
        self._moved, self._lacking = positions[origins > 0].to(device), positions[origins < 0].to(device)
        self._offsets = (positions - origins)[origins > 0].to(device)
        asked = min(_MOST_QUESTION_TOKENS, question_tokens, tokens - (found[-1].stop if found else prefix_tokens))
        self._question = self._lacking[-asked:]

    def scout(self) -> Scout | None:
        if not (SELECTIONS[self._setting.method].asks_question and self._setting.recomputed_share and len(self._moved)):
            return None
        opening = self._lacking[self._lacking < self._moved[0]]
        gaps = self._lacking[len(opening) : -len(self._question)]
        return Scout(self._stitch, opening, self._question, gaps, self._moved[self._offsets < _SINK_TOKENS])

    def repair(self, scout: Scout | None) -> Repair:
        setting, traits, lacking = self._setting, self._stitch.traits, self._lacking
        attention = torch.zeros(len(traits), len(self._moved), device=self._moved.device)
        if scout:
            attention = torch.stack(scout.attention)[:, self._moved].flip(0).cumsum(0).flip(0) + _LEAST_ATTENTION
            lacking = lacking[lacking > self._moved[0]]
        numbers = setting.recomputed_share, setting.threshold, setting.start_tokens
        selection = SELECTIONS[setting.method](*numbers, traits, self._offsets, attention)
        return Repair(self._stitch, lacking, self._moved, selection)
