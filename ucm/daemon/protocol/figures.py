"""A store's statistics as metrics, for the daemon's own page and for engines'. docs/metrics.md lists them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ucm.base.metrics import Stats


class Figure(NamedTuple):
    name: str  # that of a counter ends with _total
    meaning: str
    label: str  # empty for none; the one value is then under ""
    values: Mapping[str, float]

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


# With one value for each of the store's counters that starts so.
_LABELLED = {
    "loaded_tokens_": ("ucm_hit_tokens_total", "Tokens loaded.", "tier"),
    "loaded_blocks_": ("ucm_hit_blocks_total", "Blocks loaded.", "tier"),
    "loaded_bytes_": ("ucm_loaded_bytes_total", "KV loaded.", "tier"),
    "evicted_blocks_": ("ucm_evicted_blocks_total", "Blocks evicted.", "tier"),
    "missed_tokens_": ("ucm_missed_tokens_total", "Tokens that were looked for, and not loaded.", "cause"),
}
_PLAIN = {
    "lookup_blocks": ("ucm_lookup_blocks_total", "Blocks asked for."),
    "saved_blocks": ("ucm_saved_blocks_total", "Blocks newly stored."),
    "dropped_saves": ("ucm_dropped_saves_total", "Saves that found no room."),
    "damaged_blocks": ("ucm_checksum_failures_total", "Blocks that were damaged or could not be read."),
    "disk_bytes_written": ("ucm_disk_written_bytes_total", "Written to disk, reclaim included."),
    "disk_blocks_over_budget": (
        "ucm_disk_blocks_over_budget_total",
        "Blocks that disk_write_budget kept off the disk.",
    ),
    "expired_blocks": ("ucm_expired_blocks_total", "Blocks whose time to live ended."),
    "disk_write_errors": ("ucm_disk_write_errors_total", "Failed writes."),
    "remote_bytes_written": ("ucm_remote_written_bytes_total", "Written to remote tiers."),
    "remote_blocks_dropped": ("ucm_remote_dropped_blocks_total", "Blocks that a remote tier did not get."),
}


def figures_of(stats: Stats) -> Iterator[Figure]:
    for field in ("blocks", "used_bytes", "capacity_bytes"):
        sizes = {name: getattr(tier, field) for name, tier in stats.tiers.items()}
        yield Figure(f"ucm_tier_{field}", "Of each tier.", "tier", sizes)
    if not (counters := stats.counters):  # a tenant sees only its quota
        return
    for start, (name, meaning, label) in _LABELLED.items():
        yield Figure(name, meaning, label, _starting_with(start, counters))
    for key, (name, meaning) in _PLAIN.items():
        yield Figure(name, meaning, "", {"": counters[key]})
    misses = {
        "not_stored": counters["lookup_blocks"] - counters["lookup_hit_blocks"],
        "damaged": counters["damaged_blocks"],
        "short_load": counters["failed_loads"],
        "remote_error": counters["remote_errors"],
    }
    yield Figure("ucm_misses_total", "Blocks for the first two causes, else calls.", "cause", misses)
    loaded = _starting_with("loaded_blocks_", counters)
    needed = max(1, sum(loaded.values()) + misses["not_stored"])
    ratios = {tier: blocks / needed for tier, blocks in loaded.items() if tier != "gpu"}  # no daemon has one
    yield Figure("ucm_hit_ratio", "Of all blocks that were loaded or not found, since the start.", "tier", ratios)
    yield Figure("ucm_fragmented_bytes", "Of no use to a block.", "tier", stats.fragmented_bytes)
    yield Figure("ucm_queue_depth", "In flight or waiting.", "queue", stats.queued)
    yield Figure("ucm_pinned_blocks", "By clients, or by transfers.", "", {"": stats.pinned_blocks})
    yield Figure("ucm_unreachable_bytes", "Of blocks whose prefix is gone.", "", {"": stats.unreachable_bytes})


def _starting_with(start: str, counters: dict[str, int]) -> dict[str, int]:
    return {key.removeprefix(start): value for key, value in counters.items() if key.startswith(start)}
