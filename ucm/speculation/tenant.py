"""One tenant's memory, kept equal to its file if it has one."""

import contextlib
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from ucm.speculation.index_file import IndexFile
from ucm.speculation.memory import Memory
from ucm.speculation.records import Record
from ucm.speculation.sources import Lessons, Source
from ucm.speculation.suffix_index import Tokens

_QUOTE_TOKENS = 6  # a response that shares so many in a row with a document is forgotten with it
_LOG_SHARE = 2  # a file may grow to 1 / this of its memory's size. Written anew, it has about a sixth
_SMALL_FILE_BYTES = 1 << 17


class Tenant:
    """Changes are made within `up_to_date`. They reach the file first, so one that fails there is not made."""

    def __init__(self, file: IndexFile | None, max_bytes: int) -> None:
        self.memory = Memory()
        self.forgettings = 0
        self._file = file
        self._max_bytes = max_bytes

    def catch_up(self, wait_s: float) -> None:
        if self._file and self._file.has_news():
            with self.up_to_date(wait_s):
                pass

    @contextlib.contextmanager
    def up_to_date(self, wait_s: float) -> Iterator[None]:
        with self._file.locked(wait_s) if self._file else contextlib.nullcontext():
            if self._file and self._file.has_news():
                era = self._file.era
                news, is_whole = self._file.read_news(self._max_bytes)
                self.forgettings += era is not None and era != self._file.era
                self._apply(news, is_whole)
            yield

    def add_response(self, response: Source) -> None:
        response.notes["used_at"] = self.memory.clock + 1
        news: list[Record] = [self.memory.lessons(only_new=True), response]
        if self._file:
            self._file.append(news)
        self._apply(news, is_whole=False)
        allowed_bytes = (self.memory.document_bytes + self.memory.response_bytes) // _LOG_SHARE + _SMALL_FILE_BYTES
        if self._file and self._file.size_bytes > allowed_bytes:
            self._file.replace([*self.memory.sources(), self.memory.lessons(only_new=False)], forgets=False)

    def add_documents(self, documents: list[Source]) -> None:
        """Each takes the place of the one of its name, which is forgotten unless it is the same."""
        known = {source.name: source.tokens for source in self.memory.sources()}
        changed = [each for each in documents if not np.array_equal(each.tokens, known.get(each.name, ()))]
        for document in changed:
            document.notes["used_at"] = self.memory.clock
        if replaced := {document.name for document in changed} & known.keys():
            self._replace([*self._without(replaced), *changed], forgets=True)
        elif changed:
            if self._file:
                self._file.replace([*self.memory.sources(), *changed, self.memory.lessons(False)], forgets=False)
            self.memory.add(changed)

    def forget(self, names: Collection[str] | None) -> None:
        self._replace([] if names is None else self._without(names), forgets=True)

    def drop_responses(self, size_bytes: int) -> None:
        """Those that were last used longest ago."""
        sources, dropped = self.memory.sources(), set()
        responses = [number for number, source in enumerate(sources) if source.name is None]
        for number in sorted(responses, key=lambda number: sources[number].notes["used_at"].max()):
            if size_bytes > 0:
                dropped.add(number)
                size_bytes -= sources[number].size_bytes
        self._replace([source for number, source in enumerate(sources) if number not in dropped], forgets=False)

    def _without(self, names: Collection[str | None]) -> list[Source]:
        sources = self.memory.sources()
        gone = [source.tokens for source in sources if source.name in names]
        quotes = np.unique(np.concatenate([_phrases(tokens) for tokens in gone]))

        def is_kept(source: Source) -> bool:
            if source.name is not None or not len(quotes):
                return source.name not in names
            phrases = _phrases(source.tokens)
            return not (quotes.take(np.searchsorted(quotes, phrases), mode="clip") == phrases).any()

        return list(filter(is_kept, sources))

    def _replace(self, sources: list[Source], forgets: bool) -> None:
        """Verdicts are about pairs of tokens from any source, so forgetting drops them all."""
        contents: list[Record] = [*sources] if forgets else [*sources, self.memory.lessons(only_new=False)]
        if self._file:
            self._file.replace(contents, forgets)
        self.forgettings += forgets
        self._apply(contents, is_whole=True)

    def _apply(self, news: list[Record], is_whole: bool) -> None:
        memory = Memory() if is_whole else self.memory
        memory.add([record for record in news if isinstance(record, Source)])
        for record in news:
            if isinstance(record, Lessons):
                memory.learn(record)
        self.memory = memory


def _phrases(tokens: Tokens) -> NDArray[np.uint64]:
    """A hash of each run of `_QUOTE_TOKENS`."""
    hashes = np.zeros(max(0, len(tokens) - _QUOTE_TOKENS + 1), np.uint64)
    for start in range(_QUOTE_TOKENS):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + tokens[start : start + len(hashes)]
    return hashes
