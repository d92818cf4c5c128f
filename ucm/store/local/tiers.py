"""The tier manager: one index and one lock over the GPU pool, the host arena and the drives."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ucm.base.arrays import Bytes, Int64s, Keys, Mask, Rows, leading
from ucm.base.errors import InvalidArgumentError
from ucm.base.family import Family
from ucm.base.metrics import Counters, PolicyStats, Stats, Usage
from ucm.base.misses import Cause, Wording
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.settings import Settings, check_target
from ucm.base.sizes import format_size
from ucm.base.workers import Workers
from ucm.eviction.policy import marks_of
from ucm.storage_backends.memory import Mapping, SharedMapping
from ucm.store.books.demand import Demand
from ucm.store.books.evictor import Evictor
from ucm.store.books.expiry import Expiry
from ucm.store.books.index import DISK, GPU, HOST, TIER_NAMES, BlockIndex
from ucm.store.books.memory_tier import ALIGN_BYTES, MemoryTier, Slots
from ucm.store.books.quotas import Quotas, charge_bytes
from ucm.store.disk.disk import Disk
from ucm.store.local.budgets import needs_staging
from ucm.store.local.notes import Notes
from ucm.store.local.outbox import Outbox
from ucm.store.local.recipes import Recipes
from ucm.transfer.executors.files import FilesExecutor

if TYPE_CHECKING:
    from ucm.store.local.pool import GpuPool


class Sharing(NamedTuple):
    """What a daemon asks of its store: an arena that clients can map, and each tenant's quota."""

    quotas_bytes: dict[str, int]


class Tiers:
    """Tiers are inclusive: a save goes to all, a hit is copied upwards, and eviction just drops a copy.

    With no host tier, a small arena takes its place, and blocks leave that as soon as they are on disk.
    Public methods take `lock`, which is notified whenever room may have come free.
    """

    def __init__(
        self,
        settings: Settings,
        gpu_pool: "GpuPool | None",
        sharing: Sharing | None,
        files: FilesExecutor,
        is_alone: bool,
    ) -> None:
        self.settings = settings
        self.is_alone = is_alone  # and not in front of a daemon
        self.lock = threading.Condition()
        self.counters = Counters()
        self.index = BlockIndex()
        self.is_staging = settings.disk_size > 0 and not settings.host_size
        self.arena: Mapping | None = None
        self.memory: dict[int, MemoryTier] = {}  # fastest first
        self.disk: Disk | None = None
        self._gpu_pool = gpu_pool
        self.deletions = 0
        self.outbox: Outbox | None = None
        over_quota = functools.partial(self._evict_everywhere, counter="evicted_blocks_quota")
        self.quotas = Quotas(sharing.quotas_bytes if sharing else {}, self.index, self.memory, over_quota)
        self.demand = Demand(self.lock, self._request)
        self._expiry = Expiry(self.index)
        check_target(settings)
        if gpu_pool:
            self._add_memory(GPU, gpu_pool.address, settings.gpu_size, settings)
        if arena_bytes := settings.staging_size if needs_staging(settings) else settings.host_size:
            self.arena = SharedMapping(arena_bytes) if sharing else Mapping(arena_bytes)
            self._add_memory(HOST, self.arena.address, arena_bytes, settings)
            self.memory[HOST].keeps_quotas = bool(self.quotas.limits_bytes) and not settings.disk_size
        if settings.disk_size:
            self.disk = Disk(settings, self.memory[HOST], self.index, self._expiry, self.lock, self.counters, files)
        self.notes = Notes(self.index, self.lock, self.disk.tier.drives if self.disk else [], arena_bytes)
        self.recipes = Recipes(self.folders[0] if self.disk else None)
        self._evictors = {bit: tier.evictor for bit, tier in self.memory.items()}
        if self.disk:
            self._evictors[DISK] = self.disk.tier.evictor
        self.memory_bits = sum(self.memory)
        self._learner = Workers("learn", 1 if self.memory else 0)
        if self.arena:
            self.arena.populate()
        with self.lock:
            self.expire()  # those whose time ran out while the store was closed

    @property
    def folders(self) -> list[Path]:
        return [drive.folder.path for drive in self.disk.tier.drives] if self.disk else []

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

    def locate(self, family: Family, keys: Keys, tiers: int, is_lookup: bool) -> Bytes:
        """For each block, the fastest of these tiers that has it, or 0."""
        with self.lock:
            self.expire()
            if is_lookup:
                self.demand.note(family, keys)
            rows = self.index.find(keys)
            bits: Bytes = (self.index.tiers[rows] & tiers) * self.index.are_of(rows, family)
        return bits & -bits

    def diagnose(self, keys: Keys, wording: Wording | None) -> Bytes:
        """For each block, why it is not in these tiers, or 0."""
        with self.lock:
            causes: Bytes = self.index.history.causes(keys, wording) * (self.index.tiers[self.index.find(keys)] == 0)
        return causes

    def reserve(self, tier: MemoryTier, family: Family, positions: Int64s, rows: Rows) -> Slots:
        """Needs the lock. Room for as many leading blocks as the tier and the tenant's quota allow."""
        if not self.quotas.limits_bytes:
            return tier.reserve(family, positions, rows)
        new_so_far = np.cumsum(self.index.tiers[rows] == 0)
        allowed = new_so_far <= self.quotas.make_room(family, int(new_so_far.max(initial=0)))
        slots = tier.reserve(family, positions[allowed], rows[allowed])
        charged_bytes = int(new_so_far[: len(slots)].max(initial=0)) * charge_bytes(family)
        self.quotas.reserved_bytes[family.tenant] += charged_bytes
        return replace(slots, charged_bytes=charged_bytes)

    def publish(self, slots: Slots, wanted: Mask) -> Slots:
        """Needs the lock. Ends a reservation, and returns the blocks that it added."""
        self.quotas.reserved_bytes[slots.family.tenant] -= slots.charged_bytes
        published = slots.tier.publish(slots, wanted)
        self.lock.notify_all()
        return published

    def touch(self, rows: Rows) -> None:
        """Needs the lock."""
        self.note_use(rows)
        for evictor in self._evictors.values():
            evictor.touch(rows)

    def learn_soon(self) -> None:
        """Tells the policies of the latest lookups while a load's reads are in flight, and not at its end."""
        self._learner.start(self.demand.settle)

    def keep_house(self) -> None:
        """What would otherwise wait until the next call."""
        with self.lock:
            self.expire()
            if self.disk and self._expiry.has_changes:
                self.disk.writer.wake()
        self.demand.settle()

    def wake_savers(self) -> None:
        """Those that wait for room then look whether they were cancelled."""
        with self.lock:
            self.lock.notify_all()

    def pin_stored(self, keys: Keys) -> Rows:
        """Pins the leading blocks that are stored."""
        with self.lock:
            rows = self.index.find(keys)
            rows = rows[: leading(self.index.tiers[rows] != 0)]
            self.index.pin(rows)
        return rows

    def family_counts(self) -> dict[Family, int]:
        """The number of stored blocks of each family that was ever stored."""
        with self.lock:
            return dict(self.index.counts())

    def watch(self, tell: Callable[[Family, Keys, bool], None], is_watching: Callable[[], bool]) -> None:
        """`tell` hears, under the lock, which blocks were stored or are gone."""

        def on_change(rows: Rows, stored: bool) -> None:
            if is_watching():
                for family, keys in self._by_family(rows):
                    tell(family, keys, stored)

        self.index.on_change = on_change

    def follow(self, tell: Callable[[Family, Keys], None]) -> None:
        """`tell` hears, under the lock, of blocks whose fastest tier changes, also from or to none."""

        def on_move(rows: Rows) -> None:
            for family, keys in self._by_family(rows):
                tell(family, keys)

        self.index.on_move = on_move

    def note_use(self, rows: Rows) -> None:
        """Needs the lock. For quotas and hints, and not the policies. The rows need not be stored yet."""
        self.quotas.touch(rows)
        self._expiry.touch(rows)
        for evictor in self._evictors.values():
            evictor.revive(rows)

    def hint(self, family: Family, keys: Keys, ttl_s: float, ended: bool) -> int:
        """Returns how many of the blocks are stored. A `ttl_s` of 0 leaves their time as it is."""
        with self.lock:
            rows = self.index.find(keys)
            rows = rows[(self.index.tiers[rows] != 0) & self.index.are_of(rows, family)]
            if ttl_s:
                self._expiry.set(rows, ttl_s)
                if self.disk:
                    self.disk.writer.wake()
            if ended:
                for tier, evictor in self._evictors.items():
                    holders = tier
                    if tier == DISK:
                        holders |= HOST  # a block in the arena may be on its way to the disk
                    evictor.end(rows[self.index.is_in(rows, holders)])
        return len(rows)

    def expire(self) -> None:
        """Needs the lock."""
        if self._expiry.is_due and len(rows := self._expiry.take_expired()):
            keys = self.index.keys[rows]
            self._evict_everywhere(rows, "expired_blocks")
            self.index.history.note_departure(keys, Cause.EXPIRED)

    def set_policies(self, settings: Settings) -> None:
        self.demand.settle()
        with self.lock:
            for bit, evictor in self._evictors.items():
                size_bytes = settings.disk_size if bit == DISK else self.memory[bit].size_bytes
                evictor.configure(self._settings_for(bit, settings), size_bytes)

    def unpin(self, rows: Rows) -> None:
        with self.lock:
            self.index.unpin(rows)
            self.lock.notify_all()

    def delete(self, is_wanted: Callable[[Family], bool], keys: Keys | None = None, owner: int | None = None) -> int:
        """Deletes all blocks of some families, or only those with these keys, or of this owner. Returns how many."""
        deleted = 0

        def drop() -> None:
            nonlocal deleted
            rows = self.index.stored_rows(is_wanted) if keys is None else np.unique(self.index.find(keys))
            rows = rows[self.index.tiers[rows] != 0]
            if owner is not None:
                rows = rows[np.isin(self.index.owners[rows], np.array([owner, UNKNOWN_OWNER], np.uint64))]
            deleted_keys = self.index.keys[rows]
            self._drop(rows)
            self.index.history.forget(deleted_keys)
            if keys is None:
                self.index.history.forget_sightings()
            self.deletions += 1
            deleted = len(rows)

        if self.disk:
            self.disk.erase(drop, is_wanted, keys)
        else:
            with self.lock:
                drop()
        return deleted

    def stats(self, io_paths: dict[str, str], transfers: int) -> Stats:
        self.demand.settle()
        with self.lock:
            self.expire()
            index, queued = self.index, {"transfers": transfers}
            named = {
                "staging" if self.is_staging and bit == HOST else tier.name: tier for bit, tier in self.memory.items()
            }
            tiers = {name: tier.stats() for name, tier in named.items()}
            fragmented_bytes = {name: tier.fragmented_bytes() for name, tier in named.items()}
            index_bytes = index.memory_bytes + sum(tier.memory_bytes for tier in self.memory.values())
            if self.disk:
                tiers["disk"], fragmented_bytes["disk"] = self.disk.stats(), self.disk.dead_bytes()
                index_bytes += self.disk.tier.memory_bytes
                io_paths = self.disk.io_paths() | io_paths
                queued["disk_blocks"] = self.disk.writer.queued_blocks
            policies: dict[str, PolicyStats] = {}
            for bit, evictor in self._evictors.items():
                policies |= evictor.stats(TIER_NAMES[bit]) if TIER_NAMES[bit] in tiers else {}
            blocks, bytes_by_model = self.holdings(lambda _: True)
            broken_chains = index.broken_chains()
            stats = Stats(
                tiers=tiers,
                blocks=blocks,
                bytes_by_model=bytes_by_model,
                pinned_blocks=int(np.count_nonzero(index.pins[1:])),
                unreachable_bytes=0,
                index_bytes=index_bytes,
                io_paths=io_paths,
                counters=self.counters.snapshot(),
                queued=queued,
                fragmented_bytes=fragmented_bytes,
                policies=policies,
            )
        return replace(stats, unreachable_bytes=broken_chains.unreachable_bytes()) if broken_chains else stats

    def holdings(self, is_wanted: Callable[[Family], bool]) -> tuple[int, dict[str, int]]:
        """The number of blocks of some families, and their bytes by model."""
        counts = [(family, blocks) for family, blocks in self.family_counts().items() if blocks and is_wanted(family)]
        bytes_by_model = Counter[str]()
        for family, blocks in counts:
            bytes_by_model[family.model] += blocks * family.block_bytes
        return sum(blocks for _, blocks in counts), dict(bytes_by_model)

    def usage(self, is_wanted: Callable[[Family], bool], owner: int) -> Usage:
        with self.lock:
            self.expire()
            index = self.index
            rows = index.stored_rows(is_wanted)
            ownerless_bytes = int(index.block_bytes(rows[index.owners[rows] == UNKNOWN_OWNER]).sum())
            rows = rows[index.owners[rows] == np.uint64(owner)]
            by_model = Counter[str]()
            for family, keys in self._by_family(rows):
                by_model[family.model] += len(keys) * family.block_bytes
            sizes = index.block_bytes(rows)
            by_tier = {TIER_NAMES[bit]: int(sizes[index.is_in(rows, bit)].sum()) for bit in self._evictors}
        return Usage(len(rows), dict(by_model), {name: size for name, size in by_tier.items() if size}, ownerless_bytes)

    def close(self) -> bool:
        """False if a thread hangs on a dead drive."""
        self._learner.stop(self.settings.load_timeout_s)
        return not self.disk or self.disk.close()

    def free_memory(self) -> None:
        """Only once no thread can run a transfer any more."""
        self.arena = self._gpu_pool = None

    def _by_family(self, rows: Rows) -> Iterator[tuple[Family, Keys]]:
        family_ids = self.index.family_ids[rows]
        for family_id in np.unique(family_ids):
            yield self.index.families[family_id], self.index.keys[rows[family_ids == family_id]]

    def _drop(self, rows: Rows) -> None:
        self.index.pin(rows)
        for tier in self.memory.values():
            tier.drop(rows)
        if self.disk:
            self.disk.tier.drop(rows)
        self.unpin(rows)

    def _evict_everywhere(self, rows: Rows, counter: str) -> None:
        self.counters.add(counter, len(rows))
        if self.disk:
            self.disk.writer.refusals.remove(self.index.keys[rows])
        self._drop(rows)
        if self.disk:
            self.disk.writer.wake()

    def _request(self, family: Family, keys: Keys) -> None:
        marks, rows = marks_of(keys), self.index.find(keys)
        for evictor in self._evictors.values():
            evictor.request(family, marks, rows)
        if self.disk:
            self.disk.writer.request(family, marks, rows)

    def _settings_for(self, bit: int, settings: Settings) -> Settings:
        """Staging has nothing to learn."""
        return Settings(policy="lru") if bit == HOST and self.is_staging else settings

    def _add_memory(self, bit: int, address: int, size_bytes: int, settings: Settings) -> None:
        evictor = Evictor(bit, self.index, self._settings_for(bit, settings), size_bytes)
        move_bytes = functools.partial(self._move_bytes, bit)
        self.memory[bit] = MemoryTier(bit, address, size_bytes, self.index, evictor, self.counters, move_bytes)

    def _move_bytes(self, bit: int, sources: Int64s, targets: Int64s, sizes: Int64s) -> None:
        memory = self._gpu_pool if bit == GPU else self.arena
        assert memory is not None
        memory.move(sources, targets, sizes)
