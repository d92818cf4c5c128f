"""Sorts a prompt's positions into those that are exact, those that came with a moved chunk, and those with no KV."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import avg_pool1d

from ucm.attention.prompt_kv import Gather, PromptKV, one_rank
from ucm.attention.selection import SELECTIONS, Selection
from ucm.reuse.chunks import Found
from ucm.reuse.passes import Fill, Pass, Repair, Scout
from ucm.reuse.settings import ChunkReuse

_MOST_QUESTION_TOKENS = 128  # of its last; their attention weights are held for a whole layer
_LEAST_ATTENTION = 1e-12  # a token outside a sliding window still matters, through those that see it
_SINK_TOKENS = 4  # the first of a chunk with no lead-in, which draw the attention that belongs to the prompt's start
_NEIGHBOURS = 4  # on each side. An answer goes on to read the tokens beside those that the question looks at.


@dataclass(frozen=True)
class Engine:
    """What an engine's passes are like."""

    most_pass_tokens: int = sys.maxsize
    gather: Gather = one_rank
    reads_from: int = sys.maxsize  # it computes the tokens from here on itself, afterwards


class Plan:
    def __init__(
        self,
        setting: ChunkReuse,
        kv: PromptKV,
        found: list[Found],
        prefix_tokens: int,
        question_tokens: int,
        engine: Engine,
    ) -> None:
        """`question_tokens` is how many of the prompt's last may be its question."""
        self._setting = setting
        self._kv = kv
        self._engine = engine
        self._has_sinks = not any(each.lead_in_tokens for each in found)
        positions, origins = torch.arange(kv.tokens), torch.zeros(kv.tokens, dtype=torch.long)
        is_lacking, is_moved = positions >= prefix_tokens, torch.zeros(kv.tokens, dtype=torch.bool)
        for each in found:
            span = slice(each.start, each.stop)
            origins[span], is_lacking[span], is_moved[span] = each.origin, False, not each.is_exact
        self._unread = positions[is_lacking].to(kv.device)
        is_lacking[engine.reads_from :] = False
        self._moved, self._lacking = positions[is_moved].to(kv.device), positions[is_lacking].to(kv.device)
        self._offsets = (positions - origins)[is_moved].to(kv.device)
        behind_chunks = kv.tokens - (found[-1].stop if found else prefix_tokens)
        asked = min(_MOST_QUESTION_TOKENS, engine.most_pass_tokens // 2, question_tokens, behind_chunks)
        self._question = positions[kv.tokens - asked :].to(kv.device)

    def passes(self) -> Iterator[Pass]:
        """Each must have run before the next is asked for."""
        setting, lacking, moved = self._setting, self._lacking, self._moved
        attention = torch.zeros(len(self._kv.traits), len(moved), device=moved.device)
        if SELECTIONS[setting.method].asks_question and setting.recomputed_share and len(moved):
            opening, lacking = lacking[lacking < moved[0]], lacking[lacking > moved[0]]
            while len(opening) + len(self._question) > (most := self._engine.most_pass_tokens):
                yield Fill(self._kv, opening[:most])
                opening = opening[most:]
            gaps = self._unread[(self._unread > moved[0]) & (self._unread < self._question[0])]
            sinks = moved[self._offsets < _SINK_TOKENS * self._has_sinks]
            scout = Scout(self._kv, opening, self._question, gaps, sinks)
            yield scout
            attention = self._rated(scout)
        numbers = setting.recomputed_share, setting.threshold, setting.repaired_start_tokens(self._has_sinks)
        selection = SELECTIONS[setting.method](*numbers, self._kv.traits, self._offsets, attention, self._engine.gather)
        yield from self._repairs(lacking, selection)

    def _rated(self, scout: Scout) -> torch.Tensor:
        """[layers, moved]: what the question pays a token and its neighbours, in a layer and the deeper ones."""
        attention = self._engine.gather(torch.stack(scout.attention)).amax(0)[:, self._moved]
        attention = attention + avg_pool1d(attention, 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS)
        return attention.flip(0).cumsum(0).flip(0) + _LEAST_ATTENTION

    def _repairs(self, lacking: torch.Tensor, selection: Selection) -> Iterator[Repair]:
        """From the prompt's start to its end, since a token sees only earlier ones."""
        selected = selection.first()
        places = self._moved[selected]
        positions, most = torch.cat([lacking, places]).sort().values, self._engine.most_pass_tokens
        for start in range(0, len(positions), most):
            own = positions[start : start + most]
            own_selected = selected[torch.isin(places, own)]
            own_selection = replace(selection, portion=len(own_selected) / max(1, len(selected)))
            yield Repair(self._kv, lacking[torch.isin(lacking, own)], self._moved, own_selection, own_selected)
