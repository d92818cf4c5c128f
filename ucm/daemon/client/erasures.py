"""Takes out of this process's GPU pool what any client has deleted from the daemon."""

import threading

from ucm.daemon.client.contact import Contact
from ucm.daemon.protocol.messages import batch_of
from ucm.daemon.protocol.v1 import fast_path_pb2 as fast
from ucm.store.source import Source


class ErasureFollower:
    def __init__(self, pool: Source) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._instance = b""
        self._seen = 0

    def catch_up(self, contact: Contact) -> None:
        with self._lock:
            if contact.instance != self._instance:
                self._instance, self._seen = contact.instance, 0
            news = contact.ask_on_own(erasures=fast.Erasures(seen=self._seen)).erasures
            for erasure in news.erasures:
                if erasure.HasField("blocks"):
                    family, keys, _ = batch_of(erasure.blocks, tenant="")
                    self._pool.delete(family, keys)
                else:
                    self._pool.clear(erasure.model if erasure.HasField("model") else None, None)
            self._seen = news.seen
