"""UCM's figures in vLLM's log and on its /metrics page."""

import functools
import weakref
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from ucm.base.metrics import MISS_CAUSES
from ucm.connectors.mirror import Mirror, daemons_figures
from ucm.connectors.options import Options
from ucm.store.books.index import DISK, HOST, REMOTE, TIER_NAMES

_COUNTERS = {
    "prefill_saved_seconds": "How long computing the loaded tokens would have taken, at this engine's measured speed.",
    "declined_tokens": "Stored tokens that were computed, because that was faster.",
    "failed_loads": "Loads that fell short, and were made up for by computing.",
    "saved_tokens": "Tokens whose save ended whole.",
    "dropped_saves": "Saves that were cancelled, or found no room.",
    "reused_tokens": "Tokens whose KV came from a stored document at another position.",
    "dropped_documents": "Documents that could not be computed or stored.",
    "lost_documents": "Documents that were found but did not arrive, and so were computed.",
    "compressed_requests": "Requests that were answered from a compressed context.",
    "evicted_tokens": "Tokens of those requests that took no room in the KV cache.",
    "guard_samples": "Compressed answers that were compared with an uncompressed control.",
    "guard_alerts": "Times that a layer's error rose past its baseline.",
    "guard_rollbacks": "Times that the guard took a milder setting.",
}
# Each with its meaning, its label and the label's values. The scheduler counts one as NAME_VALUE.
_LABELLED_COUNTERS = {
    "loaded_tokens": ("Tokens that were loaded intact.", "tier", [TIER_NAMES[tier] for tier in (HOST, DISK, REMOTE)]),
    "loads": (
        "Loads that began: under their own forward pass, or while their request waited.",
        "mode",
        ["layerwise", "async"],
    ),
    "bypassed_requests": (
        "Requests that were kept out of the store, wholly or from some token on.",
        "reason",
        ["uncacheable", "embeddings", "media", "weights"],
    ),
    "missed_tokens": ("Prompt tokens that were looked for in the store, and not loaded.", "cause", list(MISS_CAUSES)),
    "stored_documents": ("Documents that were computed and stored.", "kind", ["chunk", "compressed"]),
}
_GAUGES = {
    "compression_ratio": "The share of a context that is removed now.",
    "guard_score": "The mean score of compressed answers.",
    "guard_control_score": "The mean score of their controls.",
    "guard_error": "The relative error of attention's output, in the worst layer.",
    "guard_evicted_attention": "The share of the control's attention that went to evicted entries, in the worst layer.",
}


class Stats(KVConnectorStats):
    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        sums = {name: self.data.get(name, 0) + value for name, value in other.data.items() if name not in _GAUGES}
        self.data = self.data | other.data | sums
        return self

    def reduce(self) -> dict[str, float]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, options: Options, config: VllmConfig, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        own_names = [f"ucm_{name}_total" for name in (*_COUNTERS, *_LABELLED_COUNTERS)]
        read = functools.partial(daemons_figures, options)
        mirror = Mirror(read, self._gauge_cls, "vllm", config.model_config.served_model_name, left_out=own_names)
        weakref.finalize(self, mirror.stop)
        self._counters: dict[tuple[int, str], Any] = {}
        for name, meaning in _COUNTERS.items():
            counter = self._counter_cls(name=f"vllm:ucm_{name}", documentation=meaning, labelnames=self._labelnames)
            self._add(name, counter)
        for name, meaning in _GAUGES.items():
            named = {"name": f"vllm:ucm_{name}", "documentation": meaning, "labelnames": self._labelnames}
            self._add(name, self._gauge_cls(**named, multiprocess_mode="mostrecent"))
        for name, (meaning, label, values) in _LABELLED_COUNTERS.items():
            labels = [*self._labelnames, label]
            counter = self._counter_cls(name=f"vllm:ucm_{name}", documentation=meaning, labelnames=labels)
            for value in values:
                self._add(f"{name}_{value}", counter, value)

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            metric = self._counters[engine_idx, name]
            (metric.set if name in _GAUGES else metric.inc)(amount)

    def _add(self, name: str, counter: Any, *own_labels: str) -> None:
        for engine, labels in self.per_engine_labelvalues.items():
            self._counters[engine, name] = counter.labels(*labels, *own_labels)
