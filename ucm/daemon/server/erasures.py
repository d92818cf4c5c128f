"""The latest deletes and clears, for clients that keep copies in GPU pools of their own."""

import threading
from collections import deque
from typing import NamedTuple

from ucm.daemon.protocol.v1 import fast_path_pb2 as fast

_MAX_ERASURES = 1024
_MAX_BYTES = 16 << 20


class _Entry(NamedTuple):
    tenant: str | None  # None for all
    erasure: fast.Erasure


class Erasures:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: deque[_Entry] = deque()
        self._total = 0
        self._size_bytes = 0

    def add(self, tenant: str | None, erasure: fast.Erasure) -> None:
        with self._lock:
            self._latest.append(_Entry(tenant, erasure))
            self._total += 1
            self._size_bytes += erasure.ByteSize()
            while len(self._latest) > _MAX_ERASURES or self._size_bytes > _MAX_BYTES:
                self._size_bytes -= self._latest.popleft().erasure.ByteSize()

    def since(self, seen: int, tenant: str) -> fast.Erasures:
        with self._lock:
            unseen = max(0, self._total - seen)
            if unseen > len(self._latest):  # some are forgotten, so anything may have gone
                return fast.Erasures(seen=self._total, erasures=[fast.Erasure()])
            entries = list(self._latest)[len(self._latest) - unseen :]
            own = [entry.erasure for entry in entries if entry.tenant in (None, tenant)]
            return fast.Erasures(seen=self._total, erasures=own)
