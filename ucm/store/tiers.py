"""The tier manager: one index and one lock over the GPU pool, the host arena and the drives."""

import logging
import threading
from dataclasses import dataclass, field

import numpy as np

from ucm.arrays import Keys, Mask, Rows, leading
from ucm.errors import InvalidArgumentError
from ucm.eviction import POLICIES
from ucm.metrics import Counters, Stats
from ucm.settings import Settings
from ucm.sizes import format_size
from ucm.storage_backends.family import Family
from ucm.storage_backends.memory import Mapping, available_bytes
from ucm.storage_backends.nvme.drive import MIN_BUDGET_BYTES
from ucm.storage_backends.nvme.read import Run
from ucm.store.disk import Disk
from ucm.store.index import DISK, GPU, HOST, BlockIndex
from ucm.store.memory_tier import ALIGN_BYTES, MemoryTier, Slots
from ucm.transfer.device import GpuMemory

_log = logging.getLogger(__name__)


@dataclass
class Lease:
    """What a load holds of one family: where its blocks are, and room in faster tiers to copy them to."""

    rows: Rows  # the leading blocks that are stored
    deletions: int
    sources: list[Slots] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    promotions: dict[int, Slots] = field(default_factory=dict)  # by tier


class Tiers:
    """Tiers are inclusive: a save goes to all, a hit is copied upwards, and eviction just drops a copy.

    With no host tier, a small arena takes its place, and blocks leave that as soon as they are on disk.
    Public methods take `lock`, which is notified whenever room may have come free.
    """

    def __init__(self, settings: Settings, gpu_pool: GpuMemory | None) -> None:
        self.lock = threading.Condition()
        self.counters = Counters()
        self.index = BlockIndex()
        self.is_staging = settings.disk_size > 0 and not settings.host_size
        self.arena: Mapping | None = None
        self.memory: dict[int, MemoryTier] = {}  # fastest first
        self.disk: Disk | None = None
        self._gpu_pool = gpu_pool
        self._deletions = 0
        if gpu_pool:
            self._add_memory(GPU, gpu_pool.address, settings.gpu_size, settings.policy)
        if arena_bytes := settings.staging_size if self.is_staging else settings.host_size:
            self.arena = Mapping(arena_bytes)
            self._add_memory(HOST, self.arena.address, arena_bytes, settings.policy)
        if settings.disk_size:
            self.disk = Disk(settings, self.memory[HOST], self.index, self.lock, self.counters)
        if self.arena:
            self.arena.populate()

    def check_fits(self, family: Family) -> None:
        for tier in self.memory.values():
            if tier.size_bytes // ALIGN_BYTES * ALIGN_BYTES < family.block_bytes:
                setting = "staging_size" if tier.bit == HOST and self.is_staging else f"{tier.name}_size"
                raise InvalidArgumentError(
                    f"one block takes {format_size(family.block_bytes)}, but {setting} is only "
                    f"{format_size(tier.size_bytes)}"
                )
        if self.disk:
            self.disk.check_fits(family)

    def contains(self, keys: Keys, tiers: int) -> Mask:
        with self.lock:
            return self.index.is_in(self.index.find(keys), tiers)

    def lease(self, family: Family, keys: Keys, tiers: int, promote_to: int) -> Lease:
        """Holds each of the leading stored blocks in the fastest of `tiers` that has it."""
        with self.lock:
            rows = self.index.find(keys)
            rows = rows[: leading(self.index.is_in(rows, tiers))]
            lease = Lease(rows, self._deletions)
            self.index.pin(rows)
            self.touch(rows)
            left = np.arange(len(rows))
            lacking = {}
            for bit, tier in self.memory.items():
                if bit & tiers:
                    here = self.index.is_in(rows[left], bit)
                    if here.any():
                        lease.sources.append(tier.hold(family, left[here], rows[left[here]]))
                    left = lacking[bit] = left[~here]
            if self.disk and len(left):
                lease.runs = self.disk.tier.hold(left, rows[left])
            for bit, positions in lacking.items():
                if bit & promote_to and len(positions) and not (bit == HOST and self.is_staging):
                    positions = positions[np.sort(np.unique(rows[positions], return_index=True)[1])]
                    lease.promotions[bit] = self.memory[bit].reserve(family, positions, rows[positions])
            return lease

    def end_lease(self, lease: Lease, intact: int, promoted_to: int) -> None:
        """`promoted_to` names the tiers whose promotion slots were filled for the `intact` leading blocks."""
        with self.lock:
            for bit, slots in lease.promotions.items():
                # After a deletion, the key may stand for other bytes than those that were read.
                valid = bool(bit & promoted_to) and lease.deletions == self._deletions
                wanted = (slots.positions < intact) & (self.index.tiers[slots.rows] != 0) & valid
                self.counters.add("promoted_blocks", len(slots.tier.publish(slots, wanted)))
            for slots in lease.sources:
                slots.tier.release(slots)
                self.counters.add(f"loaded_blocks_{slots.tier.name}", int((slots.positions < intact).sum()))
            if self.disk and lease.runs:
                self.disk.tier.release(lease.runs)
                positions = np.concatenate([run.positions for run in lease.runs])
                self.counters.add("loaded_blocks_disk", int((positions < intact).sum()))
            self.unpin(lease.rows)

    def report_damage(self, run: Run, rows: Rows) -> None:
        assert self.disk is not None
        with self.lock:
            self.disk.tier.drop_damaged(run, rows)
        self.disk.writer.wake()

    def touch(self, rows: Rows) -> None:
        with self.lock:
            for bit, tier in self.memory.items():
                tier.policy.touch(rows[self.index.is_in(rows, bit)])
            if self.disk:
                self.disk.tier.policy.touch(rows[self.index.is_in(rows, DISK)])

    def unpin(self, rows: Rows) -> None:
        with self.lock:
            self.index.unpin(rows)
            self.lock.notify_all()

    def delete(self, keys: Keys | None = None, model: str | None = None) -> int:
        """Deletes these keys, or all of a model, or everything. Returns how many blocks that was."""
        deleted = 0

        def drop() -> None:
            nonlocal deleted
            rows = self.index.stored_rows(model) if keys is None else np.unique(self.index.find(keys))
            rows = rows[self.index.tiers[rows] != 0]
            self.index.pin(rows)
            for tier in self.memory.values():
                tier.drop(rows)
            if self.disk:
                self.disk.tier.drop(rows)
            self.unpin(rows)
            self._deletions += 1
            deleted = len(rows)

        if self.disk:
            self.disk.erase(drop, whole_model=keys is None)
        else:
            with self.lock:
                drop()
        return deleted

    def stats(self, io_paths: dict[str, str]) -> Stats:
        with self.lock:
            index, rows = self.index, self.index.stored_rows()
            tiers = {tier.name: tier.stats() for tier in self.memory.values()}
            if self.is_staging:
                tiers["staging"] = tiers.pop("host")
            index_bytes = index.memory_bytes + sum(tier.memory_bytes for tier in self.memory.values())
            if self.disk:
                tiers["disk"] = self.disk.stats()
                index_bytes += self.disk.tier.memory_bytes
                io_paths = self.disk.io_paths() | io_paths
            bytes_by_model: dict[str, int] = {}
            for family, blocks in zip(index.families, np.bincount(index.family_ids[rows]), strict=False):
                if blocks:
                    size_bytes = bytes_by_model.get(family.model, 0) + int(blocks) * family.block_bytes
                    bytes_by_model[family.model] = size_bytes
            return Stats(
                tiers=tiers,
                blocks=len(rows),
                bytes_by_model=bytes_by_model,
                pinned_blocks=int(np.count_nonzero(index.pins[1:])),
                unreachable_bytes=int(index.block_bytes(index.unreachable_rows()).sum()),
                index_bytes=index_bytes,
                io_paths=io_paths,
                counters=self.counters.snapshot(),
            )

    def free_memory(self) -> None:
        """Only once no thread can run a transfer any more."""
        self.arena = self._gpu_pool = None

    def _add_memory(self, bit: int, address: int, size_bytes: int, policy: str) -> None:
        self.memory[bit] = MemoryTier(bit, address, size_bytes, self.index, POLICIES[policy](), self.counters)


def check_budgets(settings: Settings) -> None:
    if not (settings.gpu_size or settings.host_size or settings.disk_size):
        raise InvalidArgumentError("no tier has a size: set host_size, disk_size with disk_path, or gpu_size")
    if settings.disk_size and not settings.disk_path:
        raise InvalidArgumentError("disk_size is set, but disk_path names no folder")
    if 0 < settings.disk_size < MIN_BUDGET_BYTES * len(settings.disk_path):
        raise InvalidArgumentError(f"disk_size must be at least {format_size(MIN_BUDGET_BYTES)} for each folder")
    if settings.disk_path and not settings.disk_size:
        _log.warning("disk_path is set but disk_size is not, so the disk tier is off")
    name = "staging_size" if settings.disk_size and not settings.host_size else "host_size"
    if name == "staging_size" and not settings.staging_size:
        raise InvalidArgumentError("staging_size cannot be 0 when there is a disk tier and no host tier")
    if (size_bytes := getattr(settings, name)) > (limit_bytes := available_bytes()):
        raise InvalidArgumentError(
            f"{name} is {format_size(size_bytes)}, but only {format_size(limit_bytes)} of memory is available "
            "to this process (free memory, or its cgroup's limit)"
        )
