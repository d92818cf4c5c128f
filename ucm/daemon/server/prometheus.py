"""The daemon's metrics. docs/daemon.md lists them."""

import functools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ucm.base.metrics import PolicyStats
from ucm.store.store import Store

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

# Metrics with one sample for each of the store's counters that starts so.
_BY_TIER = {
    "loaded_tokens_": ("ucm_hit_tokens", "Tokens loaded."),
    "loaded_bytes_": ("ucm_loaded_bytes", "KV loaded."),
    "evicted_blocks_": ("ucm_evicted_blocks", "Blocks evicted."),
}
_PLAIN = {
    "lookup_blocks": ("ucm_lookup_blocks", "Blocks asked for."),
    "saved_blocks": ("ucm_saved_blocks", "Blocks newly stored."),
    "dropped_saves": ("ucm_dropped_saves", "Saves that found no room."),
    "damaged_blocks": ("ucm_checksum_failures", "Blocks that were damaged or could not be read."),
    "disk_bytes_written": ("ucm_disk_written_bytes", "Written to disk, reclaim included."),
    "disk_blocks_over_budget": ("ucm_disk_blocks_over_budget", "Blocks that disk_write_budget kept off the disk."),
    "expired_blocks": ("ucm_expired_blocks", "Blocks whose time to live ended."),
    "disk_write_errors": ("ucm_disk_write_errors", "Failed writes."),
    "remote_bytes_written": ("ucm_remote_written_bytes", "Written to remote tiers."),
    "remote_blocks_dropped": ("ucm_remote_dropped_blocks", "Blocks that a remote tier did not get."),
}


class Metrics(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store
        self.registry = registry = CollectorRegistry()
        seconds = Histogram("ucm_call_seconds", "Time in each call.", ["call"], buckets=_BUCKETS_S, registry=registry)
        self.seconds = functools.cache(seconds.labels)
        self.refusals = Counter("ucm_refusals", "Calls refused.", ["code"], registry=registry)
        self.connections = Gauge("ucm_connections", "On the fast paths.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._store.stats()
        counters = stats.counters
        for start, (name, meaning) in _BY_TIER.items():
            tiers = {key.removeprefix(start): value for key, value in counters.items() if key.startswith(start)}
            yield _labelled(CounterMetricFamily(name, meaning, labels=["tier"]), tiers)
        for key, (name, meaning) in _PLAIN.items():
            yield CounterMetricFamily(name, meaning, counters[key])
        misses = {
            "not_stored": counters["lookup_blocks"] - counters["lookup_hit_blocks"],
            "damaged": counters["damaged_blocks"],
            "short_load": counters["failed_loads"],
            "remote_error": counters["remote_errors"],
        }
        yield _labelled(
            CounterMetricFamily("ucm_misses", "Blocks for the first two causes, else calls.", labels=["cause"]), misses
        )
        for field in ("blocks", "used_bytes", "capacity_bytes"):
            sizes = {name: getattr(tier, field) for name, tier in stats.tiers.items()}
            yield _labelled(GaugeMetricFamily(f"ucm_tier_{field}", "Of each tier.", labels=["tier"]), sizes)
        yield _labelled(
            GaugeMetricFamily("ucm_fragmented_bytes", "Of no use to a block.", labels=["tier"]), stats.fragmented_bytes
        )
        yield _labelled(GaugeMetricFamily("ucm_queue_depth", "In flight or waiting.", labels=["queue"]), stats.queued)
        yield GaugeMetricFamily("ucm_pinned_blocks", "By clients, or by transfers.", stats.pinned_blocks)
        yield GaugeMetricFamily("ucm_unreachable_bytes", "Of blocks whose prefix is gone.", stats.unreachable_bytes)
        yield from _policy_metrics(stats.policies)


def _policy_metrics(policies: dict[str, PolicyStats]) -> list[Metric]:
    labels = ["tier", "policy"]
    counters = {
        name: CounterMetricFamily(f"ucm_policy_{name}", "Of a tier's blocks under one policy.", labels=labels)
        for name in ("requested_blocks", "hit_blocks", "switches")
    }
    ranking = GaugeMetricFamily("ucm_policy_ranking", "The policy that is followed now.", labels=[*labels, "ranking"])
    shadows = GaugeMetricFamily(
        "ucm_shadow_hit_ratio", "What another policy or size would hit.", labels=["tier", "shadow"]
    )
    for name, stats in policies.items():
        tier = name.partition("/")[0]
        for field, counter in counters.items():
            counter.add_metric([tier, stats.policy], getattr(stats, field))
        ranking.add_metric([tier, stats.policy, stats.ranking], 1)
        for shadow, ratio in stats.shadow_hit_ratios.items():
            shadows.add_metric([tier, shadow], ratio)
    return [*counters.values(), ranking, shadows]


def _labelled(metric: CounterMetricFamily | GaugeMetricFamily, values: dict[str, int]) -> Metric:
    for label, value in values.items():
        metric.add_metric([label], value)
    return metric
