"""A rank's KV depends on the weights of the others too, so all ranks post theirs on a common board."""

import time
import uuid
from typing import Any

import torch.distributed as dist

from ucm.base.keys import digest_of

_POLL_S = 0.01


class Board:
    """Updates wait for no other rank: pipeline stages update one after another, and an update may fail on one alone."""

    def __init__(self, store: Any, rank: int, ranks: int, topic: str = "weights") -> None:
        self._store = store
        self._keys = [f"ucm/{topic}/{number}" for number in range(ranks)]
        self._own_key = self._keys[rank]
        self.run_id = store.compare_set("ucm/run", "", uuid.uuid4().hex).decode()  # the first rank's offer wins

    @classmethod
    def of_world(cls, topic: str = "weights") -> "Board":
        if dist.group.WORLD is None or dist.get_world_size() == 1:
            return cls(dist.HashStore(), 0, 1, topic)  # type: ignore[attr-defined]
        return cls(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size(), topic)

    def post(self, generation: int, digest: bytes) -> None:
        self._store.set(self._own_key, f"{generation} {digest.hex()}")

    def withdraw(self) -> None:
        self._store.set(self._own_key, "changing")

    def read(self, generation: int) -> bytes | None:
        """One digest for all, or None unless every rank has posted for this generation."""
        posts = self.posts(generation)
        return None if posts is None else digest_of(*(post.hex().encode() for post in posts))

    def wait(self, generation: int, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self.posts(generation) is None and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def posts(self, generation: int) -> list[bytes] | None:
        if not self._store.check(self._keys):
            return None
        posts = [post.partition(b" ") for post in self._store.multi_get(self._keys)]
        if any(posted_for != b"%d" % generation for posted_for, _, _ in posts):
            return None
        return [bytes.fromhex(posted.decode()) for _, _, posted in posts]
