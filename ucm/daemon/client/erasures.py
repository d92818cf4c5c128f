"""Takes out of this process what any client has deleted from the daemon: its GPU pool's blocks, and drafts."""

import threading
from collections.abc import Callable

from ucm.daemon.client.contact import Contact
from ucm.daemon.protocol.messages import batch_of
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.store.source import Source


class ErasureFollower:
    def __init__(self) -> None:
        self.pool: Source | None = None
        self.on_owner: Callable[[int], None] | None = None
        self._lock = threading.Lock()
        self._instance = b""
        self._seen = 0

    def catch_up(self, contact: Contact) -> None:
        if not (self.pool or self.on_owner):
            return
        with self._lock:
            if contact.instance != self._instance:
                self._instance, self._seen = contact.instance, 0
            news = contact.ask_on_own(erasures=fast.Erasures(seen=self._seen)).erasures
            for erasure in news.erasures:
                self._apply(erasure)
            self._seen = news.seen

    def _apply(self, erasure: fast.Erasure) -> None:
        model = erasure.model if erasure.HasField("model") else None
        owner = erasure.owner if erasure.HasField("owner") else None
        if self.pool and erasure.HasField("blocks"):
            batch = batch_of(erasure.blocks, tenant="")
            self.pool.delete(batch.family, batch.keys)
        elif self.pool:
            self.pool.clear(model, None, owner)
        if self.on_owner and owner is not None and model is None:
            self.on_owner(owner)
