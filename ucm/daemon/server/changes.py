"""The latest blocks whose fastest tier has changed, for clients that tell routers where blocks are."""

import itertools
import threading
from collections import deque
from typing import NamedTuple

from ucm.base.arrays import Keys
from ucm.base.family import Family
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.store.local.tiers import Tiers

_MAX_ENTRIES = 1 << 14
_MAX_BYTES = 4 << 20


class _Entry(NamedTuple):
    tenant: str
    marks: bytes


class Changes:
    """It names blocks and not their tiers. A client looks those up, so the order of its calls does not matter."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._is_followed = False
        self._lock = threading.Lock()
        self._latest: deque[_Entry] = deque()
        self._total = 1  # a client starts from 0, and so hears that it has missed some
        self._size_bytes = 0

    def since(self, seen: int, tenant: str) -> fast.Changes:
        if not self._is_followed:  # until then, the store pays nothing
            self._tiers.follow(self._add)
            self._is_followed = True
        with self._lock:
            total, unseen = self._total, self._total - seen
            if not 0 <= unseen <= len(self._latest):
                return fast.Changes(seen=total, tenant=tenant, missed_some=True)
            entries = list(itertools.islice(reversed(self._latest), unseen))
        marks = b"".join(entry.marks for entry in entries if entry.tenant == tenant)
        return fast.Changes(seen=total, tenant=tenant, marks=marks)

    def _add(self, family: Family, keys: Keys) -> None:
        entry = _Entry(family.tenant, family.stored_keys(keys)[:, 0].tobytes())
        with self._lock:
            self._latest.append(entry)
            self._total += 1
            self._size_bytes += len(entry.marks)
            while len(self._latest) > _MAX_ENTRIES or self._size_bytes > _MAX_BYTES:
                self._size_bytes -= len(self._latest.popleft().marks)
