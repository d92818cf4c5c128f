"""SGLang's host pools as pages for the store. A pool says where a page's bytes lie, so no layout is named here."""

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.pool_host.base import HostKVCache

from ucm.base.arrays import Bytes
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.base.sizes import MIB
from ucm.base.spec import MAX_DIMENSION, KVSpec, LayerGroup
from ucm.store.store import Store
from ucm.store.view import KV

_PIECE_BYTES = 2 * MIB  # longer runs are cut, since the store reads, checks and sends a piece at a time
_NO_SUCH_CALL = (NotImplementedError, ValueError, RuntimeError)


class Pool:
    """Transfers go straight between the pool and the store, or through a buffer if the pool hides its addresses."""

    def __init__(self, store: Store, pool: Any, base: KVSpec, is_trailing: bool) -> None:
        """`is_trailing` is for state of which a hit needs only the last pages."""
        if not isinstance(pool, HostKVCache):  # such as the wrapper that deals pages out among ranks
            raise UnsupportedModelError(f"UCM does not know the host pool {type(pool).__name__}; turn KV sharding off")
        self._store = store
        self._pool = pool
        runs = _runs_in(pool)
        self._sizes = [piece.shape[1] for piece in _cut(runs or [_flat_page(pool)[None]])]
        groups = [
            LayerGroup(
                [number for number, its in enumerate(self._sizes) if its == size],
                page_shape=[size],
                window_tokens=MAX_DIMENSION if is_trailing else None,
            )
            for size in dict.fromkeys(self._sizes)
        ]
        traits = [base.variant, type(pool).__name__, pool.layout, pool.dtype, pool.storage_format_tag, bool(runs)]
        variant = " ".join(map(str, [*traits, *device_layouts(pool)]))
        self.spec = replace(base, layers=len(self._sizes), block_tokens=pool.page_size, groups=groups, variant=variant)
        self.views = [store.attach(self.spec, _cut(runs))] if runs else self.attach_flat(self._buffer(0))
        self._is_direct = bool(runs)

    @property
    def page_bytes(self) -> int:
        """This rank's, as they are stored."""
        return sum(view.spec.block_bytes for view in self.views)

    def key_spec(self, shard: KVSpec) -> KVSpec:
        """The spec that makes the keys of some rank's pages."""
        return shard

    def locate(self, keys: list[bytes]) -> Bytes:
        tiers = [view.locate(keys, is_counted=True) for view in self.views]
        slowest: Bytes = np.max(tiers, axis=0) * np.all(tiers, axis=0)
        return slowest

    def load(self, keys: list[bytes], token_indices: torch.Tensor) -> int:
        starts = self._page_starts(keys, token_indices)
        if self._is_direct:
            return _load(self.views, keys, starts // self._pool.page_size)
        pages = [self._pool.get_dummy_flat_data_page() for _ in keys]
        count = self.load_flat(keys, pages)
        for start, page in zip(starts[:count].tolist(), pages, strict=False):
            self._pool.set_from_flat_data_page(start, page)
        return count

    def save(self, keys: list[bytes], token_indices: torch.Tensor, parent: bytes | None) -> int:
        starts = self._page_starts(keys, token_indices)
        if self._is_direct:
            return _save(self.views, keys, starts // self._pool.page_size, parent)
        return self.save_flat(keys, [self._pool.get_data_page(start) for start in starts.tolist()], parent)

    def load_flat(self, keys: list[bytes], pages: list[torch.Tensor]) -> int:
        buffer = self._buffer(len(keys))
        count = _load(self.attach_flat(buffer), keys, range(len(keys)))
        for row, page in zip(buffer[:count], pages, strict=False):
            page.copy_(row.view(page.dtype).view(page.shape))
        return count

    def save_flat(self, keys: list[bytes], pages: list[torch.Tensor], parent: bytes | None) -> int:
        buffer = self._buffer(len(keys))
        for row, page in zip(buffer, pages, strict=True):
            row.copy_(page.contiguous().view(-1).view(torch.uint8))
        return _save(self.attach_flat(buffer), keys, range(len(keys)), parent)

    def attach_flat(self, buffer: torch.Tensor) -> list[KV]:
        return [self._store.attach(self.spec, torch.split(buffer, self._sizes, 1))]

    def _buffer(self, pages: int) -> torch.Tensor:
        return torch.empty(pages, sum(self._sizes), dtype=torch.uint8)

    def _page_starts(self, keys: list[bytes], token_indices: torch.Tensor) -> torch.Tensor:
        size = self._pool.page_size
        if len(token_indices) != len(keys) * size or (token_indices[::size] % size).any():
            raise InvalidArgumentError(f"{len(keys)} keys need as many whole pages of {size} indices")
        return token_indices[::size]


def holds_bytes(pool: Any) -> bool:
    """Some models' main pool only hands out indices, and all their state is in side pools."""
    return bool(pool.size_per_token)


def device_layouts(pool: Any) -> list[str]:
    """A page keeps the order that its bytes have on the device, whatever the host pool's layout is called."""
    return [info.buffers.layout.value for info in getattr(pool, "_buffer_infos", ())]


def _load(views: list[KV], keys: list[bytes], page_ids: Any) -> int:
    loads = [view.load(keys, page_ids) for view in views]
    return min(load.wait() for load in loads)


def _save(views: list[KV], keys: list[bytes], page_ids: Any, parent: bytes | None) -> int:
    saves = [view.save(keys, page_ids, parent=parent) for view in views]
    return min(save.wait() for save in saves)


def _runs_in(pool: Any) -> list[torch.Tensor]:
    """A [pages, bytes] view for each contiguous run of a page, in the order of SGLang's flat pages."""
    size, pages = pool.page_size, pool.size // pool.page_size
    probes = np.array([0, min(1, pages - 1), pages - 1])
    try:
        pointers, lengths = pool.get_page_buffer_meta(torch.tensor(probes[:, None] * size + np.arange(size)).view(-1))
    except _NO_SUCH_CALL:
        return []
    addresses, sizes = np.array(pointers).reshape(3, -1), np.array(lengths).reshape(3, -1)
    strides = addresses[1] - addresses[0] if pages > 1 else sizes[0]
    if (addresses != addresses[0] + probes[:, None] * strides).any() or (strides < sizes).any():
        return []
    runs = list(zip(addresses[0].tolist(), strides.tolist(), sizes[0].tolist(), strict=True))
    whole = getattr(pool, "kv_buffer", None)
    if isinstance(whole, torch.Tensor) and all(0 <= run[0] - whole.data_ptr() < whole.nbytes for run in runs):
        runs.sort()
    return [_view(*run, pages) for run in runs if run[2]]


def _view(address: int, stride_bytes: int, run_bytes: int, pages: int) -> torch.Tensor:
    memory = (ctypes.c_uint8 * ((pages - 1) * stride_bytes + run_bytes)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).as_strided((pages, run_bytes), (stride_bytes, 1))


def _cut(runs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Into equal pieces where that is possible, since each size is stored as a block of its own."""
    pieces: list[torch.Tensor] = []
    for run in runs:
        least = -(-run.shape[1] // _PIECE_BYTES)
        pieces += run.chunk(next((n for n in range(least, 4 * least) if run.shape[1] % n == 0), least), 1)
    return pieces


def _flat_page(pool: Any) -> torch.Tensor:
    try:
        page: torch.Tensor = pool.get_dummy_flat_data_page()
    except _NO_SUCH_CALL as error:
        raise UnsupportedModelError(
            f"SGLang cannot store the pages of {type(pool).__name__} in the layout {pool.layout!r} ({error}). "
            "Choose another --hicache-mem-layout or --kv-cache-dtype"
        ) from error
    return page.view(-1).view(torch.uint8)
