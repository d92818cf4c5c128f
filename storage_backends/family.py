"""All that the store knows about a block's contents."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ucm.arrays import Grid, Int64s, Keys


@dataclass(frozen=True)
class Family:
    """The blocks of one layer group of one spec: `layers` opaque pages of `page_bytes` each."""

    namespace: bytes
    layers: int
    page_bytes: int
    label: bytes  # a JSON object, for listing and clearing

    @property
    def block_bytes(self) -> int:
        return self.layers * self.page_bytes

    @cached_property
    def model(self) -> str:
        return str(json.loads(self.label)["model"])

    def pages_at(self, blocks: Int64s, base: int = 0) -> Grid:
        """The pages of blocks in memory, where a block's layers lie one after another."""
        return Grid(np.arange(base, base + self.block_bytes, self.page_bytes), blocks)

    def stored_keys(self, keys: Keys) -> Keys:
        """Keys as the index holds them. Groups then differ, and a key used with the wrong spec misses."""
        return keys ^ np.frombuffer(self.namespace, np.uint64)
