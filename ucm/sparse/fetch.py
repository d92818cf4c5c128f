"""Brings the blocks that a pool lacks from the store."""

from typing import Any

import numpy as np
import torch

from ucm import _native
from ucm.attention.blocks.pool import Admission
from ucm.base.arrays import Grid, Int64s
from ucm.base.errors import BlockLostError
from ucm.store.heads import HeadPages, HeadReader
from ucm.store.load import Load
from ucm.store.view import KVView
from ucm.transfer.table import CopyTable, one_run

_ONE_LAYER = np.zeros(1, np.int64)


class Arrival:
    """A load that must not fall short."""

    def __init__(self, load: Load | None, blocks: int) -> None:
        self._load = load
        self._blocks = blocks

    def wait(self) -> None:
        if self._load and self._load.wait() < self._blocks:
            raise BlockLostError("a block of the context could not be read back from the store")

    def cancel(self) -> None:
        if self._load:
            self._load.cancel()


class Fetcher(HeadReader):
    """While the whole context is held in memory that the device can address, the device fetches for itself.

    Otherwise the store does it, and has to be told which blocks: that waits for the device.
    """

    def __init__(self, view: KVView, device: str) -> None:
        super().__init__(view, device)
        self._is_cpu = device == "cpu"
        self._accelerator: Any = None if self._is_cpu else self._executor.accelerator  # type: ignore[attr-defined]
        self._addresses: list[torch.Tensor] = []  # on the device, [blocks] for each group of layers
        self._address_bits = 0

    @property
    def is_direct(self) -> bool:
        return bool(self._addresses)

    def hold(self) -> None:
        super().hold()
        if not 0 < self.held_blocks == len(self._keys[0]):
            return
        held = [lease.in_memory[0].addresses for lease in self._leases]
        if all(self._can_address(own, family.block_bytes) for own, family in zip(held, self._families, strict=True)):
            device = "cpu" if self._is_cpu else self._accelerator.device
            self._addresses = [torch.from_numpy(own).to(device, non_blocking=True) for own in held]
            self._address_bits = int(np.bitwise_or.reduce(np.concatenate(held)))

    def release(self) -> None:
        """It waits for the queued copies, since a block that nobody holds may move."""
        try:
            if self._addresses and not self._is_cpu:
                self._executor.fence().synchronize()
        finally:
            self._addresses = []
            super().release()

    def fetch_directly(self, layer: int, pages: torch.Tensor, admission: Admission) -> None:
        """Into a pool's pages, on the current stream."""
        (group, own_layer), (blocks, slots, is_missing) = self._homes[layer], admission
        page_bytes, head_bytes = pages[0].nbytes, pages[0, 0].nbytes
        heads = torch.arange(0, page_bytes, head_bytes, device=pages.device)[:, None]
        sources = self._addresses[group].take(blocks) + (heads + own_layer * self._families[group].page_bytes)
        targets = (heads + pages.data_ptr()).add(slots, alpha=page_bytes)
        if self._is_cpu:
            _copy_on_cpu(targets, sources, is_missing, head_bytes)
        else:  # the host does not know how many are missing, so the others are copied onto themselves
            self._copy_by_kernel(targets, sources.where(is_missing, targets), head_bytes)

    def fetch_by_store(self, layer: int, pages: torch.Tensor, admission: Admission) -> bool:
        """Whether any block was missing."""
        blocks, places = _missing(admission)
        if not len(blocks):
            return False
        if blocks[-1] < self.held_blocks:
            self.copy_held(layer, blocks, HeadPages(pages.flatten(0, 1), places))
        else:
            self._start_load(layer, pages, blocks, places).wait()
        return True

    def start_fetch(self, layer: int, pages: torch.Tensor, admission: Admission) -> Arrival:
        blocks, places = _missing(admission)
        return self._start_load(layer, pages, blocks, places) if len(blocks) else Arrival(None, 0)

    def _start_load(self, layer: int, pages: torch.Tensor, blocks: Int64s, places: Int64s) -> Arrival:
        return Arrival(self.load(layer, blocks, HeadPages(pages.flatten(0, 1), places)), len(blocks))

    def _can_address(self, addresses: Int64s, block_bytes: int) -> bool:
        if hasattr(self._accelerator, "has_registered"):  # the CUDA executor's; importing its class needs Triton
            return bool(self._accelerator.has_registered(int(addresses.min()), int(addresses.max()) + block_bytes))
        return self._is_cpu

    def _copy_by_kernel(self, targets: torch.Tensor, sources: torch.Tensor, run_bytes: int) -> None:
        from ucm.transfer.executors import kernels

        table = torch.cat([targets.flatten(), sources.flatten(), targets.new_zeros(1)])
        shape = kernels.copy_constants(self._address_bits, run_bytes)
        sizes = targets.numel(), 1, run_bytes // shape["WORD_BYTES"]
        with self._accelerator.in_use():
            kernels.copy_kernel[(kernels.COPY_PROGRAMS,)](table, *sizes, True, **shape, num_warps=kernels.COPY_WARPS)


def _copy_on_cpu(targets: torch.Tensor, sources: torch.Tensor, is_missing: torch.Tensor, run_bytes: int) -> None:
    grids = Grid(_ONE_LAYER, targets[is_missing].numpy()), Grid(_ONE_LAYER, sources[is_missing].numpy())
    _native.copy(CopyTable(*grids, one_run(run_bytes), to_pages=True))


def _missing(admission: Admission) -> tuple[Int64s, Int64s]:
    """The blocks that any head lacks, in order, and their heads' places as `HeadPages` takes them."""
    blocks, slots, is_missing = torch.stack(admission).cpu().numpy()
    heads, columns = is_missing.nonzero()
    distinct, rows = np.unique(blocks[heads, columns], return_inverse=True)
    places = np.full((len(distinct), len(blocks)), -1, np.int64)
    places[rows, heads] = slots[heads, columns] * len(blocks) + heads
    return distinct, places
