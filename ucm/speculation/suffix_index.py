"""Tokens in a row, with hash chains that lead from a suffix to the places where it occurred."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ucm.speculation import _native

if TYPE_CHECKING:
    from ucm.speculation._native import Text

Tokens = NDArray[np.uint32]

GROWTH = 1.25  # growing links all tokens anew
TOKEN_BYTES = 22  # the token, three links, and half a head for each


class SuffixIndex:
    def __init__(self, orders: tuple[int, int, int], spare_tokens: int = 0) -> None:
        self.length = 0
        self._orders = orders
        self._spare_tokens = spare_tokens
        self._allocate(0)

    @property
    def tokens(self) -> Tokens:
        return self._entries[: self.length, 0]

    @property
    def arrays(self) -> "Text":
        return self._entries, self._heads, self.length, self._orders

    @property
    def held_bytes(self) -> int:
        return self._entries.nbytes + self._heads.nbytes

    def extend(self, tokens: Tokens) -> None:
        self.append_unlinked(tokens)
        _native.link(self.arrays, self.length - len(tokens))

    def append_unlinked(self, tokens: Tokens | Sequence[int]) -> None:
        end = self.length + len(tokens)
        if end > len(self._entries):
            known = self.tokens
            self._allocate(int(end * GROWTH) + self._spare_tokens)
            self._entries[: self.length, 0] = known
            _native.link(self.arrays, 0)
        self._entries[self.length : end, 0] = tokens
        self.length = end

    def _allocate(self, tokens: int) -> None:
        self._entries = np.empty((tokens, 1 + len(self._orders)), np.uint32)
        self._heads = np.zeros((len(self._orders), tokens // 2 + 1), np.uint32)
