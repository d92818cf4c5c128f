"""The texts that are remembered, and what a request adds to the knowledge about them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ucm.speculation._native import SKETCH_BYTES
from ucm.speculation.sketch import Embed, sketch
from ucm.speculation.suffix_index import GROWTH, TOKEN_BYTES, Tokens

PASSAGE_TOKENS = 512  # each has a sketch and a time of last use
VERDICT_SLOTS = 4096

NOTE = np.dtype([("used_at", "<u4"), ("sketch", "i1", SKETCH_BYTES)])
USE = np.dtype([("passage", "<u4"), ("used_at", "<u4")])
VERDICT = np.dtype([("slot", "<u4"), ("pair", "<u4"), ("log_odds", "<f4")])

_BOOKKEEPING_BYTES = 256  # the Python objects of a source


class Source(NamedTuple):
    name: str | None  # of a document; a response has none
    tokens: Tokens
    notes: NDArray[Any]  # a NOTE for each passage

    @property
    def size_bytes(self) -> int:
        """The most that it takes in an index, with its share of the room to grow."""
        arrays = (len(self.tokens) + 1) * TOKEN_BYTES + len(self.notes) * (NOTE.itemsize + 8)
        return int(arrays * GROWTH) + _BOOKKEEPING_BYTES + 4 * len(self.name or "")


class Lessons(NamedTuple):
    uses: NDArray[Any]  # USE; passages are numbered through all sources
    verdicts: NDArray[Any]  # VERDICT


def passage_count(tokens: int) -> int:
    return -(-tokens // PASSAGE_TOKENS)


def document(name: str, tokens: Tokens, embed: Embed | None) -> Source:
    notes = np.zeros(passage_count(len(tokens)), NOTE)
    notes["sketch"] = [sketch(tokens[at : at + PASSAGE_TOKENS], embed) for at in range(0, len(tokens), PASSAGE_TOKENS)]
    return Source(name, tokens, notes)


def response(tokens: Tokens, request_sketch: bytes) -> Source:
    """It is described by its request, since similar requests have similar answers."""
    notes = np.zeros(passage_count(len(tokens)), NOTE)
    notes["sketch"] = np.frombuffer(request_sketch, np.int8)
    return Source(None, tokens, notes)
