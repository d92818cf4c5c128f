"""What a client needs to tell a router of the daemon's blocks: which have moved, and its own notes on them."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ucm.base.family import Family
from ucm.base.keys import key_array
from ucm.daemon.client.link import Link
from ucm.daemon.protocol.messages import batch_of, blocks_message, int64s
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast


class DaemonAwayError(Exception):
    """It did not answer. The next call that it does answer says that changes were missed."""


class Catalog:
    """One thread uses it. Keys are the client's own."""

    def __init__(self, link: Link, try_call: Callable[..., fast.Answer | None]) -> None:
        self._link = link
        self._try_call = try_call
        self._contact: object = None
        self._seen = 0
        self._tenant = ""

    def changes(self) -> list[int] | None:
        """The marks of the blocks whose fastest tier has changed since the last call, or None if any may have."""
        if (contact := self._link.contact) is not self._contact:
            self._contact, self._seen = contact, 0
        news = self._ask(changes=fast.Changes(seen=self._seen)).changes
        self._seen, self._tenant = news.seen, news.tenant
        return None if news.missed_some else list(np.frombuffer(news.marks, "<u8").tolist())

    def marks(self, family: Family, keys: list[bytes]) -> list[int]:
        """Only after `changes`, which learns the name that the daemon hashes a tenant's keys with."""
        batch = batch_of(blocks_message(family, family.stored_keys(key_array(keys))), self._tenant)
        return list(batch.family.stored_keys(batch.keys)[:, 0].tolist())

    def annotate(self, family: Family, keys: list[bytes], notes: list[bytes]) -> None:
        blocks = blocks_message(family, family.stored_keys(key_array(keys)))
        lengths = np.array([len(note) for note in notes], np.int64)
        self._ask(annotate=fast.Notes(blocks=blocks, lengths=lengths.tobytes(), texts=b"".join(notes)))

    def notes(self, family: Family) -> list[bytes]:
        """Of all its stored blocks that have one."""
        found = self._ask(notes=blocks_message(family, key_array([]))).notes
        texts, ends = found.texts, np.cumsum(int64s(found.lengths)).tolist()
        return [texts[start:end] for start, end in itertools.pairwise([0, *ends])]

    def _ask(self, **call: Any) -> fast.Answer:
        if not self._link.contact or (answer := self._try_call(math.inf, **call)) is None:
            self._seen = 0
            raise DaemonAwayError
        return answer
