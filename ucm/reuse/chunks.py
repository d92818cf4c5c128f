"""Chunks in the store. Each is a chain of blocks that was computed alone, so its keys cover its own tokens only."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ucm.base.errors import StoreClosedError
from ucm.base.keys import chain_starts, pack_tokens
from ucm.base.spec import KVSpec
from ucm.store.books.index import DISK
from ucm.store.load import Load
from ucm.store.store import Store
from ucm.transfer.pages import row_pages

_VARIANT = "chunks-1"  # a change to how chunks are computed needs another
_OFFSETS_AT_ONCE = 16384
_FIRST_BLOCKS_TRIED = 64  # of a chunk whose end is unknown


class Found(NamedTuple):
    """Stored blocks that hold the prompt's tokens from `start` to `stop`."""

    start: int
    stop: int
    origin: int  # where their chunk begins in the prompt, and so how far its keys must be turned
    keys: list[bytes]


class Chunks:
    def __init__(self, store: Store, spec: KVSpec, salt: str | bytes | None) -> None:
        self._store = store
        self._spec = dataclasses.replace(spec, variant=_VARIANT + spec.variant)
        self._view = store.attach(self._spec)
        self._salt = salt
        self._size = spec.block_tokens

    def find(self, parts: list[list[int]]) -> tuple[list[Found], list[list[int]]]:
        """What is stored of a prompt, in order, and the parts that are chunks. The last part is only searched."""
        found: list[Found] = []
        named: list[list[int]] = []
        for part, origin in zip(parts[:-1], itertools.accumulate(map(len, parts), initial=0), strict=False):
            keys = self._spec.keys(part, self._salt)
            blocks = self._view.lookup(keys) if keys else 0
            inner = list(self._search(part, origin)) if blocks < len(keys) else []
            if len(inner) > (blocks > 0) and 2 * sum(each.stop - each.start for each in inner) > len(part):
                found += inner  # it is several chunks, or one behind other text
            elif keys:
                found += [self._found(origin, keys[:blocks])] * (blocks > 0)
                named.append(part)
        # The last token is computed for its logits.
        return [*found, *self._search(parts[-1][:-1], sum(map(len, parts[:-1])))], named

    def has(self, tokens: list[int]) -> bool:
        keys = self._spec.keys(tokens, self._salt)
        return self._view.match(keys, is_counted=False).blocks == len(keys)

    def outlasts_process(self, tokens: list[int]) -> bool:
        view = self._store.attach(self._spec)
        view.reachable = DISK  # a daemon or a remote tier is asked all the same
        return bool(view.locate(self._spec.keys(tokens, self._salt)).all())

    def behind(self, found: list[Found], position: int) -> list[Found]:
        """Without the blocks that begin before `position`."""
        skips = [(each, max(0, -((each.start - position) // self._size))) for each in found]
        return [
            each._replace(start=each.start + skip * self._size, keys=each.keys[skip:])
            for each, skip in skips
            if skip < len(each.keys)
        ]

    def load(self, found: Found, rows: list[torch.Tensor]) -> Load:
        """Straight to its place in the prompt's [kv_heads, tokens, width] of each layer."""
        pages = [row_pages(each[:, found.start : found.stop], self._size) for each in rows]
        return self._store.attach(self._spec, pages).load(found.keys, range(len(found.keys)))

    def save(self, tokens: list[int], rows: list[torch.Tensor]) -> bool:
        """Whether the store took all of it."""
        keys, pages = self._spec.keys(tokens, self._salt), [row_pages(each, self._size) for each in rows]
        with contextlib.suppress(StoreClosedError):  # an answer is worth more than the save
            return self._store.attach(self._spec, pages).save(keys, range(len(keys))).wait() == len(keys)
        return False

    def _search(self, tokens: list[int], origin: int) -> Iterator[Found]:
        """Asks for a first block at every offset, so the store is the only index."""
        heads, end = chain_starts(self._spec.root_key(self._salt), pack_tokens(tokens), self._size), 0
        for first in range(0, len(heads), _OFFSETS_AT_ONCE):
            for offset in (first + np.flatnonzero(self._view.locate(heads[first:][:_OFFSETS_AT_ONCE]))).tolist():
                if offset >= end and (keys := self._stored_chain(tokens, offset)):
                    end = offset + len(keys) * self._size
                    yield self._found(origin + offset, keys)

    def _stored_chain(self, tokens: list[int], offset: int) -> list[bytes]:
        tried = _FIRST_BLOCKS_TRIED
        while True:
            keys = self._spec.keys(tokens[offset : offset + tried * self._size], self._salt)
            if (blocks := self._view.match(keys, is_counted=False).blocks) < tried:
                return keys[:blocks]
            tried *= 4

    def _found(self, origin: int, keys: list[bytes]) -> Found:
        return Found(origin, origin + len(keys) * self._size, origin, keys)
