"""The daemon's metrics. docs/metrics.md lists them."""

import functools
import logging
import socket
import threading
import weakref
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ucm.base.metrics import PolicyStats
from ucm.base.version import VERSION
from ucm.daemon.protocol.figures import Figure, figures_of
from ucm.store.store import Store

_log = logging.getLogger(__name__)

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_MAX_LOGGED_RELEASES = 16


class Metrics(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._mismatched = weakref.WeakSet[socket.socket]()
        self._logged_releases: set[str] = set()
        self.registry = registry = CollectorRegistry()
        seconds = Histogram("ucm_call_seconds", "Time in each call.", ["call"], buckets=_BUCKETS_S, registry=registry)
        self.seconds = functools.cache(seconds.labels)
        self.refusals = Counter("ucm_refusals", "Calls refused.", ["code"], registry=registry)
        self.connections = Gauge("ucm_connections", "On the fast paths.", registry=registry)
        Info("ucm_build", "The daemon's release.", registry=registry).info({"version": VERSION})
        ProcessCollector(registry=registry)
        registry.register(self)

    def note_mismatch(self, connected: socket.socket, release: str) -> None:
        """A client of another release has connected."""
        with self._lock:
            self._mismatched.add(connected)
            if release not in self._logged_releases and len(self._logged_releases) < _MAX_LOGGED_RELEASES:
                self._logged_releases.add(release)
                _log.warning("a client is of another release", extra={"fields": {"client": release, "daemon": VERSION}})

    def collect(self) -> Iterator[Metric]:
        stats = self._store.stats()
        yield from map(_metric_of, figures_of(stats))
        yield from _policy_metrics(stats.policies)
        with self._lock:
            has_mismatch = any(connected.fileno() != -1 for connected in self._mismatched)
        yield GaugeMetricFamily("ucm_release_mismatch", "1 if a client is of another release.", has_mismatch)
        if tokens_per_s := self._store.runtime.settings.prefill_tokens_per_s:
            tokens = sum(value for name, value in stats.counters.items() if name.startswith("loaded_tokens_"))
            meaning = "Loaded tokens, at prefill_tokens_per_s."
            yield CounterMetricFamily("ucm_prefill_saved_seconds", meaning, tokens / tokens_per_s)


def _metric_of(figure: Figure) -> Metric:
    kind = CounterMetricFamily if figure.is_counter else GaugeMetricFamily
    metric = kind(figure.name, figure.meaning, labels=[figure.label] if figure.label else [])
    for label, value in figure.values.items():
        metric.add_metric([label] if figure.label else [], value)
    return metric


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
