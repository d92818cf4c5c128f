"""All that the store knows about a block's contents."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ucm.base.arrays import Grid, Int64s, Keys
from ucm.base.sizes import KIB, SECTOR_BYTES
from ucm.base.spec import MAX_LAYERS, MAX_PAGE_BYTES

_LEAST_SECTOR_PAGE_BYTES = 32 * KIB  # direct I/O scatters smaller pages more slowly than a core copies them


@dataclass(frozen=True)
class Family:
    """The blocks of one layer group of one spec: `layers` opaque pages of `page_bytes` each."""

    namespace: bytes
    layers: int
    page_bytes: int
    label: bytes  # a JSON object, for listing and clearing

    def __hash__(self) -> int:
        return hash(self.namespace)

    @cached_property
    def block_bytes(self) -> int:
        return self.layers * self.page_bytes

    @cached_property
    def has_sector_pages(self) -> bool:
        """Then a drive moves its pages straight from and to their places in memory. The disk format depends on it."""
        return self.page_bytes >= _LEAST_SECTOR_PAGE_BYTES and self.page_bytes % SECTOR_BYTES == 0

    @cached_property
    def described(self) -> dict[str, Any]:
        return dict(json.loads(self.label))

    @property
    def model(self) -> str:
        return str(self.described["model"])

    @property
    def tenant(self) -> str:
        return str(self.described.get("tenant", ""))

    @cached_property
    def block_tokens(self) -> int:
        """0 for all but a model's first family, so that no token counts twice."""
        return int(self.described.get("block_tokens", 0))

    @property
    def is_chained(self) -> bool:
        """A window's blocks are of use without those before them."""
        return not self.described.get("unchained")

    @property
    def is_sound(self) -> bool:
        """For one that was read from a file."""
        try:
            has_label = bool(self.model) and self.block_tokens >= 0
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return False
        return has_label and 0 < self.layers <= MAX_LAYERS and 0 < self.page_bytes <= MAX_PAGE_BYTES

    def belongs_to(self, model: str | None, tenant: str | None) -> bool:
        """None stands for any."""
        return model in (None, self.model) and tenant in (None, self.tenant)

    def pages_at(self, blocks: Int64s) -> Grid:
        """The pages of blocks in memory, where a block's layers lie one after another."""
        return Grid(self._page_offsets, blocks)

    def stored_keys(self, keys: Keys) -> Keys:
        """Keys as the index holds them. Groups then differ, and a key used with the wrong spec misses."""
        return keys ^ self._namespace_words

    @cached_property
    def _page_offsets(self) -> Int64s:
        return np.arange(0, self.block_bytes, self.page_bytes)

    @cached_property
    def _namespace_words(self) -> Keys:
        return np.frombuffer(self.namespace, np.uint64).reshape(1, -1)


def family_label(model: str, block_tokens: int, unchained: bool, tenant: str = "") -> bytes:
    fields = {"model": model, "block_tokens": block_tokens, "unchained": unchained, "tenant": tenant}
    return json.dumps({name: value for name, value in fields.items() if value}, separators=(",", ":")).encode()
