"""What a store counts and reports."""

import threading
from dataclasses import dataclass

COUNTERS = (
    "lookup_blocks",
    "lookup_hit_blocks",
    "loaded_blocks_gpu",
    "loaded_blocks_host",
    "loaded_blocks_disk",
    "promoted_blocks",
    "failed_loads",
    "load_timeouts",
    "damaged_blocks",
    "saved_blocks",
    "dropped_saves",
    "evicted_blocks_gpu",
    "evicted_blocks_host",
    "evicted_blocks_disk",
    "disk_bytes_written",
    "disk_blocks_moved",
    "disk_blocks_refused",
    "disk_write_errors",
)


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values = dict.fromkeys(COUNTERS, 0)

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._values[name] += amount

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._values)


@dataclass(frozen=True)
class TierStats:
    blocks: int
    used_bytes: int
    capacity_bytes: int


@dataclass(frozen=True)
class Stats:
    """A store at one moment. With several layer groups, each group's part counts as a block."""

    tiers: dict[str, TierStats]
    blocks: int
    bytes_by_model: dict[str, int]
    pinned_blocks: int  # by the user, or by a transfer in flight
    unreachable_bytes: int  # of blocks that no lookup finds, because an earlier one is gone
    index_bytes: int
    io_paths: dict[str, str]  # for each folder and GPU: the path in use, and why not a faster one
    counters: dict[str, int]
