"""Changes the settings of a store while it serves."""

import ctypes
import time
from dataclasses import replace
from typing import Any

import numpy as np

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import check_target
from ucm.base.sizes import KIB, MIB, format_size
from ucm.storage_backends.memory import SharedMapping, available_bytes
from ucm.store.books.index import HOST
from ucm.store.books.memory_tier import MemoryTier
from ucm.store.local.budgets import check_disk_room, check_disk_size
from ucm.store.local.tiers import Tiers

_LEAST_BYTES = 64 * KIB  # less is a unit left out
_MOVE_BYTES = 64 * MIB
_RETRY_S = 0.05


def reconfigure(tiers: Tiers, changes: dict[str, Any]) -> None:
    """The one step that may be refused comes first, so that a refusal changes no setting."""
    old, new = tiers.settings, replace(tiers.settings, **changes)
    for name in ("host_size", "disk_size"):
        if bool(getattr(old, name)) != bool(getattr(new, name)):
            raise InvalidArgumentError(f"a tier cannot be turned on or off by {name} without a restart")
    check_disk_size(new)
    if new.disk_size > old.disk_size:
        check_disk_room(new)
    check_target(new)
    with tiers.lock:
        largest_bytes = max((family.block_bytes for family, count in tiers.index.counts() if count), default=0)
    for name, least_blocks in (("host_size", 1), ("disk_size", 4)):
        least_bytes = max(_LEAST_BYTES, least_blocks * largest_bytes)
        if 0 < (size_bytes := changes.get(name, 0)) < least_bytes:
            raise InvalidArgumentError(f"{name} must be at least {format_size(least_bytes)}, not {size_bytes} bytes")
    if new.host_size != old.host_size:
        _resize_host(tiers, new.host_size, new.save_timeout_s)
    tiers.settings = new
    tiers.set_policies(new)
    if tiers.disk:
        tiers.disk.writer.set_budget(new.disk_write_budget)
        if "disk_size" in changes:
            tiers.disk.resize(new.disk_size)


def _resize_host(tiers: Tiers, size_bytes: int, timeout_s: float) -> None:
    """If it raises, the size is as before, though blocks may have been evicted."""
    arena, tier = tiers.arena, tiers.memory[HOST]
    if not isinstance(arena, SharedMapping):
        raise InvalidArgumentError("only a daemon's host_size can change; open this store again with the new one")
    if size_bytes > (most_bytes := min(arena.max_bytes, arena.size_bytes + available_bytes())):
        raise InvalidArgumentError(f"host_size can grow to {format_size(most_bytes)} with the memory that is available")
    try:
        if size_bytes < arena.size_bytes:
            _clear_beyond(tiers, tier, size_bytes, timeout_s)
        arena.resize(size_bytes)
    finally:
        with tiers.lock:
            tier.extents.limit_bytes = arena.size_bytes
            tiers.lock.notify_all()


def _clear_beyond(tiers: Tiers, tier: MemoryTier, size_bytes: int, timeout_s: float) -> None:
    """The policy says what goes. What it keeps beyond the new end is moved."""
    deadline = time.monotonic() + timeout_s
    refusal = InvalidArgumentError(
        f"pins or stalled transfers hold more of the host tier than {format_size(size_bytes)}"
    )
    with tiers.lock:
        if not tiers.disk and tier.pinned_bytes() > size_bytes:
            raise refusal
        tier.extents.limit_bytes = size_bytes
    while True:
        with tiers.lock:
            if tier.extents.end_bytes <= size_bytes:
                return
            has_evicted = tier.evict(min(_MOVE_BYTES, tier.extents.used_bytes - size_bytes))
        if has_evicted or _move_some(tiers, tier):
            deadline = time.monotonic() + timeout_s
        elif time.monotonic() < deadline:
            time.sleep(_RETRY_S)
        else:
            raise refusal


def _move_some(tiers: Tiers, tier: MemoryTier) -> bool:
    index = tiers.index
    with tiers.lock:
        if not len(rows := tier.movable_rows()):
            return False
        family = index.families[index.family_ids[rows[0]]]
        rows = rows[index.are_of(rows, family)][: max(1, min(_MOVE_BYTES, tier.size_bytes // 8) // family.block_bytes)]
        old = tier.hold(family, np.arange(len(rows)), rows)
        new = tier.reserve(family, old.positions, rows)
    for source, target in zip(old.packed().addresses.tolist(), new.packed().addresses.tolist(), strict=False):
        ctypes.memmove(target, source, family.block_bytes)
    with tiers.lock:
        has_moved = tier.move(old[: len(new)], new)
        tier.release(old)
    return has_moved
