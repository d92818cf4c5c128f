"""Chunks in the store. Each is a chain of blocks that was computed behind a fixed lead-in, wherever it stood."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ucm.base.errors import StoreClosedError
from ucm.base.keys import chain, chain_starts, pack_tokens
from ucm.base.owners import owned, owner_in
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
    origin: int  # where their chunk begins in the prompt
    keys: list[bytes]
    lead_in_tokens: int = 0

    @property
    def turn(self) -> int:
        """By how many positions its keys must be turned."""
        return self.origin - self.lead_in_tokens

    @property
    def is_exact(self) -> bool:
        return not (self.origin or self.lead_in_tokens)

    def behind(self, position: int) -> "Found":
        size = (self.stop - self.start) // len(self.keys)
        skipped = max(0, -((self.start - position) // size))
        return self._replace(start=self.start + skipped * size, keys=self.keys[skipped:])


def behind(found: list[Found], position: int) -> list[Found]:
    """Without the blocks that begin before `position`."""
    return [rest for each in found if (rest := each.behind(position)).keys]


class Chunks:
    def __init__(self, store: Store, spec: KVSpec, salt: str | bytes | None, lead_in: Sequence[int] = ()) -> None:
        self._store = store
        self._lead_in_tokens = len(lead_in)
        self._spec = dataclasses.replace(spec, variant=_VARIANT + spec.variant)
        self._view = store.attach(self._spec)
        first_rank = dataclasses.replace(self._spec, tp_rank=0)  # all use the same keys, each under its own spec
        self._root = first_rank.root_key(salt, pack_tokens(lead_in) if lead_in else None)
        self._size = spec.block_tokens

    def find(self, parts: list[list[int]]) -> tuple[list[Found], list[list[int]]]:
        """What is stored of a prompt, in order, and the parts that are chunks. The last part is only searched."""
        found: list[Found] = []
        named: list[list[int]] = []
        for part, origin in zip(parts[:-1], itertools.accumulate(map(len, parts), initial=0), strict=False):
            keys = self.keys(part)
            blocks = self._view.match(keys).blocks if keys else 0
            inner = list(self.search(part, origin)) if blocks < len(keys) else []
            if len(inner) > (blocks > 0) and 2 * sum(each.stop - each.start for each in inner) > len(part):
                found += inner  # it is several chunks, or one behind other text
            elif keys:
                found += [self._found(origin, keys[:blocks])] * (blocks > 0)
                named.append(part)
        # The last token is computed for its logits.
        found += self.search(parts[-1][:-1], sum(map(len, parts[:-1])))
        return self._with_sinks(found), named

    def keys(self, tokens: Sequence[int]) -> list[bytes]:
        return owned(chain(self._root, pack_tokens(tokens), self._size, ()), owner_in([self._root]))

    def has(self, tokens: list[int]) -> bool:
        keys = self.keys(tokens)
        return self._view.match(keys, is_counted=False).blocks == len(keys)

    def outlasts_process(self, tokens: list[int]) -> bool:
        view = self._store.attach(self._spec)
        view.reachable = DISK  # a daemon or a remote tier is asked all the same
        return bool(view.locate(self.keys(tokens)).all())

    def stored_part(self, found: Found) -> Found:
        """Of what another rank has found."""
        keys = found.keys[: self._view.match(found.keys, is_counted=False).blocks]
        return found._replace(stop=found.start + len(keys) * self._size, keys=keys)

    def prefetch(self, found: list[Found]) -> None:
        """Returns when they are in host memory, as far as that can be."""
        for load in [self._view.prefetch(each.keys) for each in found]:
            load.wait()

    def load(self, found: Found, rows: list[torch.Tensor]) -> Load:
        """Straight to its place in the prompt's [kv_heads, tokens, width] of each layer."""
        pages = [row_pages(each[:, found.start : found.stop], self._size) for each in rows]
        return self._store.attach(self._spec, pages).load(found.keys, range(len(found.keys)))

    def save(self, tokens: list[int], rows: list[torch.Tensor]) -> bool:
        """Whether the store took all of it. The rows are those of the lead-in too."""
        keys, pages = self.keys(tokens), [row_pages(each[:, self._lead_in_tokens :], self._size) for each in rows]
        with contextlib.suppress(StoreClosedError):  # an answer is worth more than the save
            return self._store.attach(self._spec, pages).save(keys, range(len(keys))).wait() == len(keys)
        return False

    def search(self, tokens: list[int], origin: int = 0) -> Iterator[Found]:
        """Asks for a first block at every offset, so the store is the only index."""
        heads, end = chain_starts(self._root, pack_tokens(tokens), self._size), 0
        for first in range(0, len(heads), _OFFSETS_AT_ONCE):
            for offset in (first + np.flatnonzero(self._view.locate(heads[first:][:_OFFSETS_AT_ONCE]))).tolist():
                if offset >= end and (keys := self._stored_chain(tokens, offset)):
                    end = offset + len(keys) * self._size
                    yield self._found(origin + offset, keys)

    def _stored_chain(self, tokens: list[int], offset: int) -> list[bytes]:
        tried = _FIRST_BLOCKS_TRIED
        while True:
            keys = self.keys(tokens[offset : offset + tried * self._size])
            if (blocks := self._view.match(keys, is_counted=False).blocks) < tried:
                return keys[:blocks]
            tried *= 4

    def _found(self, origin: int, keys: list[bytes]) -> Found:
        return Found(origin, origin + len(keys) * self._size, origin, keys, self._lead_in_tokens)

    def _with_sinks(self, found: list[Found]) -> list[Found]:
        """Behind a lead-in, a chunk has no attention sinks, so a prompt's first block is computed. If no other chunk
        follows, all of it is, which keeps the prompt exact."""
        if not self._lead_in_tokens or not found or found[0].origin:
            return found
        return behind(found, 1) if len(found) > 1 else []
