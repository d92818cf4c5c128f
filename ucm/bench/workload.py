"""An engine's pages full of random bytes, saved and loaded in calls of 128 MiB with scattered page ids."""

import statistics

import numpy as np
import torch

import ucm
from ucm.base.sizes import KIB, MIB, format_size
from ucm.bench.figures import expect, seconds_of

BLOCK_SIZES_BYTES = (2 * MIB, 128 * KIB)
CALL_BYTES = 128 * MIB

_LAYERS = 32
_SMALL_CALLS = 200
_HEADS = {2 * MIB: (8, 128), 128 * KIB: (1, 64)}  # kv_heads and head_dim, in bf16 with 16 tokens a block


class Workload:
    def __init__(self, memory: torch.Tensor, block_bytes: int) -> None:
        self.label = f"{format_size(block_bytes)} blocks"
        self.spec = ucm.KVSpec("bench", _LAYERS, *_HEADS[block_bytes], "bfloat16")
        self._memory = memory
        blocks = len(memory) // block_bytes
        self._pages = list(memory.view(torch.bfloat16).view(_LAYERS, blocks, *self.spec.page_shape()))
        self._random = np.random.default_rng(0)
        self._ids = self._random.permutation(blocks)
        step = CALL_BYTES // block_bytes
        self._calls = [slice(start, start + step) for start in range(0, blocks, step)]
        self._keys = self.spec.keys(range(blocks * self.spec.block_tokens))

    def attach(self, store: ucm.Store) -> None:
        self._kv = store.attach(self.spec, self._pages)

    def save(self) -> None:
        for call in self._calls:
            keys, parent = self._keys[call], self._keys[call.start - 1] if call.start else None
            expect(self._kv.save(keys, self._ids[call], parent=parent).wait() == len(keys), "a save fell short")

    def save_anew(self) -> None:
        """Under keys that the store has not seen."""
        self._rename()
        self.save()

    def save_anew_s(self, store: ucm.Store) -> float:
        """Until all is durable."""
        self._rename()
        return seconds_of(self.save) + seconds_of(store.flush)

    def pinned(self) -> ucm.Pin:
        return self._kv.pin(self._keys)

    def load(self) -> None:
        for call in self._calls:
            self._load(call)

    def check_load(self) -> None:
        before = self._fingerprint()
        self._memory.zero_()
        self.load()
        expect(self._fingerprint() == before, "a load gave other bytes than were saved")

    def one_block_load_s(self) -> float:
        starts = np.random.default_rng(0).integers(len(self._keys), size=_SMALL_CALLS)
        return statistics.median(seconds_of(self._load, slice(start, start + 1)) for start in starts)

    def hit_s(self, size_bytes: int) -> float:
        """A lookup and a load of some blocks in a row."""
        blocks = size_bytes // self.spec.block_bytes
        start = self._random.integers(len(self._keys) - blocks + 1)
        keys, ids = self._keys[start : start + blocks], self._ids[start : start + blocks]
        return seconds_of(lambda: expect(self._kv.lookup(keys) == self._kv.load(keys, ids).wait() == blocks, "a miss"))

    def _rename(self) -> None:
        self._keys = self.spec.keys(range(len(self._keys) * self.spec.block_tokens), self._keys[0])

    def _load(self, call: slice) -> None:
        keys = self._keys[call]
        expect(self._kv.load(keys, self._ids[call]).wait() == len(keys), "a load fell short")

    def _fingerprint(self) -> list[int]:
        return self._memory.view(torch.int64).view(_LAYERS * len(self._keys), -1).sum(dim=1).tolist()


def random_memory(size_bytes: int, device: str) -> torch.Tensor:
    """From torch's own allocator, as an engine's pages are."""
    return torch.empty(size_bytes // 8, dtype=torch.int64, device=device).random_().view(torch.uint8)
