"""A rank's KV depends on the weights of the others too, so all ranks post theirs on a common board."""

import uuid
from typing import Any

import torch.distributed as dist

from ucm.base.keys import digest_of


class Board:
    """No call waits for another rank: pipeline stages update one after another, and an update may fail on one alone."""

    def __init__(self, store: Any, rank: int, ranks: int) -> None:
        self._store = store
        self._keys = [f"ucm/weights/{number}" for number in range(ranks)]
        self._own_key = self._keys[rank]
        self.run_id = store.compare_set("ucm/run", "", uuid.uuid4().hex).decode()  # the first rank's offer wins

    @classmethod
    def of_world(cls) -> "Board":
        if dist.group.WORLD is None or dist.get_world_size() == 1:
            return cls(dist.HashStore(), 0, 1)  # type: ignore[attr-defined]
        return cls(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size())

    def post(self, generation: int, digest: bytes) -> None:
        self._store.set(self._own_key, f"{generation} {digest.hex()}")

    def withdraw(self) -> None:
        self._store.set(self._own_key, "changing")

    def read(self, generation: int) -> bytes | None:
        """One digest for all, or None unless every rank has posted for this generation."""
        if not self._store.check(self._keys):
            return None
        posts = [post.partition(b" ") for post in self._store.multi_get(self._keys)]
        if any(posted_for != b"%d" % generation for posted_for, _, _ in posts):
            return None
        return digest_of(*(digest for _, _, digest in posts))
