"""One sparse sequence's blocks and summaries in the store."""

import contextlib
import math
import secrets
import time
from collections.abc import Sequence

import numpy as np
import torch

from ucm.base.errors import BlockLostError, DaemonError, InvalidArgumentError, UCMError
from ucm.base.owners import owned, owner_in
from ucm.base.sizes import KIB, format_size
from ucm.base.spec import KVSpec, LayerGroup
from ucm.sparse.fetch import Arrival, Fetcher
from ucm.store.books.index import DISK, HOST
from ucm.store.heads import HeadPages
from ucm.store.store import Store
from ucm.store.view import KV, Pin
from ucm.transfer.pages import row_pages

_SUMMARY_FORMAT = "summaries-1"  # a change to any scorer's bytes needs another
# Headers, checksums, the index and the region kept for reclaiming take the rest of a disk.
_DISK_SHARE, _DISK_FIXED_BYTES = 0.9, 400 * KIB
# Other saves may evict a block before it is pinned, and a daemon may be coming back.
_PAUSES_BEFORE_SAVING_S = (0, 0, 0, 0, 0.05, 0.2, 0.5)


def check_room(store: Store, spec: KVSpec, tokens: int) -> None:
    needed_bytes = tokens // spec.block_tokens * spec.block_bytes
    if needed_bytes > (room_bytes := _room_bytes(store)):
        raise InvalidArgumentError(
            f"sparse attention keeps the whole context in the store: {tokens:,} tokens, the new ones included, take "
            f"{format_size(needed_bytes)}, and its host or disk tier holds {format_size(int(room_bytes))}"
        )


def _room_bytes(store: Store) -> float:
    runtime = store.runtime
    sizes = {"host": runtime.settings.host_size, "disk": runtime.settings.disk_size}
    if runtime.daemon:
        sizes = {name: tier.capacity_bytes for name, tier in store.stats().tiers.items() if name != "gpu"}
        if not sizes:
            raise DaemonError("sparse attention keeps the context in the store, and the daemon cannot be reached")
    if "quota" in sizes:  # all that a tenant is told
        return sizes["quota"] or math.inf
    return max(sizes.get("host", 0), _DISK_SHARE * sizes.get("disk", 0) - _DISK_FIXED_BYTES)


class Offload:
    """Blocks join in order, and stay pinned until `close`.

    The prompt's full blocks are exact, and go under their usual keys. Later ones rest on sparse attention, so they
    get random keys that no lookup can meet.
    """

    def __init__(self, store: Store, spec: KVSpec, prompt_keys: list[bytes], device: torch.device) -> None:
        self.blocks = 0
        self.exact_blocks = len(prompt_keys)
        self._store = store
        self._spec = spec
        self._view = store.attach(spec)
        self._keys = list(prompt_keys)
        self._owner = owner_in(prompt_keys)
        self._pin = Pin(0, [])
        self.reader = Fetcher(self._view, str(device))

    def adopt_hit(self, most_blocks: int) -> int:
        """Takes over the stored prefix, and returns its length."""
        self._view.reachable = HOST | DISK
        hit = min(self._view.lookup(self._keys), most_blocks)
        self._pin = self._view.pin(self._keys[:hit])
        self._add(self._pin.count)
        return self.blocks

    def keep_rest_private(self) -> None:
        """The blocks that are still to come are not what the prompt's keys name."""
        self.exact_blocks = min(self.exact_blocks, self.blocks)
        del self._keys[self.blocks :]

    def append(self, rows: Sequence[torch.Tensor]) -> None:
        """Stores the next whole blocks, [kv_heads, tokens, width] for each layer."""
        size = self._spec.block_tokens
        end = self.blocks + rows[0].shape[1] // size
        self._keys += owned((secrets.token_bytes(32) for _ in range(len(self._keys), end)), self._owner)
        pages = [row_pages(each, size) for each in rows]
        keys, parent = self._keys[self.blocks : end], self._keys[self.blocks - 1] if self.blocks else None
        kv = self._attach(self._spec, pages)
        for pause_s in _PAUSES_BEFORE_SAVING_S:
            time.sleep(pause_s)
            kv.save(keys, range(len(keys)), parent=parent).wait()
            with self._pin:
                self._pin = self._view.pin(self._keys[:end])
            if self._pin.count == end:
                break
        else:
            raise BlockLostError(
                f"the store did not keep block {self._pin.count} of the context; it is full of other requests' "
                "blocks, is past its write budget, or has failed"
            )
        self._add(end)

    def load_whole(self, layer: int, first_block: int, buffer: torch.Tensor) -> Arrival:
        """Starts to fill [kv_heads, tokens, width] with all the blocks from `first_block` on."""
        pages = buffer.view(-1, self._spec.block_tokens, buffer.shape[2])
        blocks = np.arange(first_block, self.blocks)
        places = (blocks - first_block)[:, None] + np.arange(0, len(pages), len(pages) // len(buffer))
        return Arrival(self.reader.load(layer, blocks, HeadPages(pages, places)) if len(blocks) else None, len(blocks))

    def load_summaries(self, method: str, summaries: dict[int, torch.Tensor]) -> int:
        """Into [blocks, kv_heads, summary_bytes] for each layer. Returns how many leading blocks had them."""
        kv = self._summary_view(method, summaries)
        keys = kv.spec.adopt_keys(self._keys[: self.blocks])
        count = kv.match(keys, is_counted=False).blocks
        return kv.load(keys[:count], range(count)).wait() if count else 0

    def save_summaries(self, method: str, summaries: dict[int, torch.Tensor]) -> None:
        """Of the exact blocks. They are cheap to make again, so nothing is pinned and nothing may fail."""
        kv = self._summary_view(method, summaries)
        keys = kv.spec.adopt_keys(self._keys[: min(self.blocks, self.exact_blocks)])
        with contextlib.suppress(UCMError):
            kv.save(keys, range(len(keys))).wait()

    def forget_after_loss(self) -> None:
        """Damage comes in runs. Blocks behind a lost one would be found out one by one, each at the cost of a pass."""
        self._pin.release()
        with contextlib.suppress(UCMError):
            self._view.delete(self._keys[self._view.match(self._keys, is_counted=False).blocks :])

    def close(self) -> None:
        self.reader.release()
        self._pin.release()
        with contextlib.suppress(UCMError):  # the answer is worth more, and eviction will take them
            if private := self._keys[self.exact_blocks :]:
                self._view.delete(private)
        del self._keys[self.exact_blocks :]

    def _add(self, end: int) -> None:
        self.reader.add(self._keys[self.blocks : end])
        self.blocks = end

    def _summary_view(self, method: str, summaries: dict[int, torch.Tensor]) -> KV:
        shapes = [tuple(each.shape[1:]) for each in summaries.values()]
        groups = [
            LayerGroup([n for n, own in enumerate(shapes) if own == shape], page_shape=shape)
            for shape in dict.fromkeys(shapes)
        ]
        variant = f"{_SUMMARY_FORMAT} {method} {list(summaries)} of {self._spec.namespace.hex()}"
        spec = KVSpec(self._spec.model, len(shapes), 1, 1, "uint8", 1, groups=groups, variant=variant)
        return self._attach(spec, list(summaries.values()))

    def _attach(self, spec: KVSpec, pages: list[torch.Tensor]) -> KV:
        kv = self._store.attach(spec, pages)
        kv.reachable = HOST | DISK  # a copy in the store's GPU pool would be no offload
        return kv
