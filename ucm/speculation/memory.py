"""One tenant's responses and documents, indexed together."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ucm.speculation.sources import NOTE, PASSAGE_TOKENS, USE, VERDICT, VERDICT_SLOTS, Lessons, Source, passage_count
from ucm.speculation.suffix_index import GROWTH, SuffixIndex

if TYPE_CHECKING:
    from ucm.speculation._native import Remembered

EMPTY_BYTES = 2 * 8 * VERDICT_SLOTS + 4096

_ORDERS = 2, 4, 10  # one token says too little about a text that is not the request's
_END = np.array([2**32 - 1], np.uint32)  # behind each source
_RESPONSE, _DOCUMENT = 2, 3  # as in native/drafts.h
_PASSAGE = np.dtype([("start", "<u4"), ("source", "<u4"), ("note", NOTE)])


class _Span(NamedTuple):
    name: str | None
    start: int
    tokens: int
    first_passage: int


class Memory:
    """It only grows: to drop a source, another is made of the rest. The clock counts responses."""

    def __init__(self) -> None:
        self.clock = self.document_bytes = self.response_bytes = 0
        self._index = SuffixIndex(_ORDERS)
        self._spans: list[_Span] = []
        self._passages = np.zeros(0, _PASSAGE)
        self._passage_count = 0
        self._verdicts = np.zeros(VERDICT_SLOTS, [("pair", "<u4"), ("log_odds", "<f4")])
        self._recorded_verdicts = self._verdicts.copy()

    @property
    def arrays(self) -> "Remembered":
        """What is used now counts as used by the next response."""
        return self._index.arrays, self._passages, self._passage_count, self._verdicts, self.clock + 1

    @property
    def held_bytes(self) -> int:
        return self._index.held_bytes + self._passages.nbytes + 2 * self._verdicts.nbytes

    def sources(self) -> list[Source]:
        tokens, notes = self._index.tokens, self._passages["note"]
        return [
            Source(name, tokens[start : start + count], notes[first : first + passage_count(count)])
            for name, start, count, first in self._spans
        ]

    def add(self, sources: Sequence[Source]) -> None:
        if not sources:
            return
        needed = self._passage_count + sum(len(source.notes) for source in sources)
        if needed > len(self._passages):
            self._passages = np.resize(self._passages, int(needed * GROWTH))
        start = self._index.length
        for source in sources:
            self._describe(source, start)
            start += len(source.tokens) + 1
        self._index.extend(np.concatenate([part for source in sources for part in (source.tokens, _END)]))

    def lessons(self, only_new: bool) -> Lessons:
        """The new ones are those since the last response, and since the last `learn`."""
        used_at = self._passages["note"]["used_at"][: self._passage_count]
        used = np.flatnonzero(used_at > self.clock)
        slots = np.flatnonzero(self._verdicts.view(np.uint64) != (only_new and self._recorded_verdicts.view(np.uint64)))
        uses, verdicts = np.empty(len(used) if only_new else 0, USE), np.empty(len(slots), VERDICT)
        if only_new:
            uses["passage"], uses["used_at"] = used, used_at[used]
        verdicts["slot"], verdicts[["pair", "log_odds"]] = slots, self._verdicts[slots]
        return Lessons(uses, verdicts)

    def learn(self, lessons: Lessons) -> None:
        self._passages["note"]["used_at"][lessons.uses["passage"]] = lessons.uses["used_at"]
        for table in (self._verdicts, self._recorded_verdicts):
            table[lessons.verdicts["slot"]] = lessons.verdicts[["pair", "log_odds"]]

    def _describe(self, source: Source, start: int) -> None:
        first = self._passage_count
        self._passage_count += len(source.notes)
        self._spans.append(_Span(source.name, start, len(source.tokens), first))
        passages = self._passages[first : self._passage_count]
        passages["start"] = np.arange(start, start + len(source.tokens), PASSAGE_TOKENS)
        passages["source"], passages["note"] = _RESPONSE if source.name is None else _DOCUMENT, source.notes
        self.clock = max(self.clock, int(source.notes["used_at"].max()))
        if source.name is None:
            self.response_bytes += source.size_bytes
        else:
            self.document_bytes += source.size_bytes
