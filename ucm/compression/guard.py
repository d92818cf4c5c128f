"""Compares a sample of compressed requests with an uncompressed control, alerts, and rolls back."""

import logging
import math
import numbers
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.compression.settings import Compress

_log = logging.getLogger(__name__)

_LEAST_BASELINE = 1e-3  # below it, an error is rounding


class Sample(NamedTuple):
    errors: list[float]  # by layer
    evicted_attention: list[float]
    score: float
    control_score: float


@dataclass(frozen=True)
class GuardReport:
    """Lists are by layer. They and the scores are means over the latest window, and empty before a first sample."""

    setting: str  # in force now
    samples: int
    alerts: int
    rollbacks: int
    errors: list[float]  # of attention's output, relative to the control's
    baseline_errors: list[float]
    evicted_attention: list[float]  # the share of the control's attention that went to evicted entries
    score: float | None
    control_score: float | None


class Guard:
    """For one runner. It is also a Prometheus collector.

    `score(prompt, answer)` rates an answer's token ids from 0 up; the prompt is a list of parts. Without it, the
    score is the share of tokens on which the control agrees, which is far stricter than most tasks.
    """

    def __init__(
        self,
        sample: float = 0.01,
        *,
        score: Callable[[list[list[int]], list[int]], float] | None = None,
        window: int = 20,
        alert_factor: float = 1.5,
        max_score_drop: float = 0.02,
        on_alert: Callable[[GuardReport], object] | None = None,
        seed: int | None = None,
    ) -> None:
        limits = {
            "sample": (sample, 0, 1),
            "alert_factor": (alert_factor, 1, math.inf),
            "max_score_drop": (max_score_drop, 0, 1),
        }
        for name, (value, low, high) in limits.items():
            if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
                raise InvalidArgumentError(f"{name} must be a number from {low} to {high}, not {value!r}")
        if not all(each is None or callable(each) for each in (score, on_alert)):
            raise InvalidArgumentError("score and on_alert must be functions")
        self._sample_share, self._alert_factor, self._max_score_drop = sample, alert_factor, max_score_drop
        self.scoring, self._on_alert = score, on_alert
        self._dice, self._lock = random.Random(seed), threading.Lock()
        self._window: deque[Sample] = deque(maxlen=checks.whole_number("window", window, 1, 100_000))
        self.current_setting: Compress | None = None
        self._baseline: list[float] = []
        self._is_alerting = False
        self._samples = self._alerts = self._rollbacks = 0

    def report(self) -> GuardReport:
        with self._lock:
            columns = [np.mean(column, axis=0).tolist() for column in zip(*self._window, strict=True)]
            errors, evicted, score, control = columns or ([], [], None, None)
            counts = self._samples, self._alerts, self._rollbacks
            return GuardReport(
                str(self.current_setting), *counts, errors, list(self._baseline), evicted, score, control
            )

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        report = self.report()
        for name in ("samples", "alerts", "rollbacks"):
            yield CounterMetricFamily(f"ucm_guard_{name}", "Of the compression guard.", getattr(report, name))
        for name in ("errors", "baseline_errors", "evicted_attention"):
            gauge = GaugeMetricFamily(f"ucm_guard_{name}", "Against the uncompressed control.", labels=["layer"])
            for layer, value in enumerate(getattr(report, name)):
                gauge.add_metric([str(layer)], value)
            yield gauge
        for name in ("score", "control_score") if report.score is not None else ():
            yield GaugeMetricFamily(f"ucm_guard_{name}", "The mean task score.", getattr(report, name))

    def watch(self, setting: Compress) -> None:
        """A new setting keeps the baseline, since a change is what the guard is there to catch."""
        with self._lock:
            self.current_setting = setting
            self._window.clear()

    def takes_sample(self) -> bool:
        return self._dice.random() < self._sample_share

    def add_sample(self, setting: Compress, sample: Sample) -> None:
        with self._lock:
            if setting is not self.current_setting:  # it began before a rollback
                return
            self._samples += 1
            self._window.append(sample)
            if len(self._window) != self._window.maxlen:
                return
            errors, _, score, control = (np.mean(column, axis=0) for column in zip(*self._window, strict=True))
            self._baseline = self._baseline or errors.tolist()
            worse = np.flatnonzero(errors > self._alert_factor * np.maximum(self._baseline, _LEAST_BASELINE)).tolist()
            alerts, self._is_alerting = bool(worse) and not self._is_alerting, bool(worse)
            self._alerts += alerts
        if alerts:
            _log.warning("compression's error in layers %s is over %g times its baseline", worse, self._alert_factor)
            if self._on_alert:
                self._on_alert(self.report())
        if score < control * (1 - self._max_score_drop):
            self._roll_back(setting, score, control)

    def _roll_back(self, setting: Compress, score: float, control: float) -> None:
        with self._lock:
            if setting is self.current_setting:
                self.current_setting, self._rollbacks = setting.milder(), self._rollbacks + 1
                self._window.clear()
                _log.warning(
                    "%s scored %.3g against %.3g uncompressed; now using %s",
                    setting,
                    score,
                    control,
                    self.current_setting,
                )
