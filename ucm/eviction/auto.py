"""Runs LRU and the learned policy side by side in shadow caches, and lets the better one rank the real tier."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from ucm.eviction.hit_density import HitDensity
from ucm.eviction.key_cache import KeyCache, hit_blocks
from ucm.eviction.policy import Policy, Request, Tuning, sampled

_SHADOW_BLOCKS = 4096  # a larger tier is shadowed by a sample of its keys
_SPANS = 32  # of the window
_LEAST_SPAN_REQUESTS = 32
_SPANS_PER_TURNOVER = 8  # so that the window is several times as long as a block's stay
_ERRORS_TO_LEAVE, _ERRORS_TO_TAKE = 2, 3  # standard errors; a conversation's requests are not independent
# Shares of all requested bytes: the lead that it takes to switch either way, and the most that a switch may risk.
_LEAST_LEAD, _MOST_RISK = 0.001, 0.006
_RECENT_SPANS = 4
_SPANS_TO_LEARN = 20  # until then, blocks stay longer than the history is old

_SIZES = {"lru": 1.0, "hit-density": 1.0, "half": 0.5, "twice": 2.0}


@dataclass
class _Span:
    missed_bytes: np.ndarray  # by shadow
    requests: int = 0
    requested_bytes: int = 0
    squared_leads: float = 0.0


class Auto(HitDensity):
    """It starts as LRU. It takes the learned policy on a clear lead, or on trial once that has had time to learn, and
    drops it as soon as it falls behind."""

    def __init__(self, tuning: Tuning, sizes_too: bool = True) -> None:
        """The shadows of other sizes decide nothing."""
        super().__init__(tuning)
        self.is_ranking = False
        self.switches = 0
        self.share = 1.0  # of the tier, if other policies have the rest
        self._shadows = {
            name: KeyCache(Policy(tuning) if name == "lru" else HitDensity(tuning, self.learner), 0)
            for name in list(_SIZES)[: None if sizes_too else 2]
        }
        self._window = deque([self._new_span()], maxlen=_SPANS)

    @property
    def leader(self) -> str:
        return "hit-density" if self.is_ranking else "lru"

    def hit_ratios(self) -> dict[str, float]:
        """Of each shadow, in the window. They go by misses, since a sample may well lack the hottest blocks."""
        if not (requested_bytes := sum(span.requested_bytes for span in self._window)):
            return {}
        missed = np.sum([span.missed_bytes for span in self._window], axis=0) / requested_bytes
        return dict(zip(self._shadows, np.maximum(0, 1 - missed).tolist(), strict=True))

    def request(self, request: Request) -> None:
        self.classify(request.rows, classes := self.learner.observe(request, self.tuning.capacity_bytes))
        weight_bytes = max(request.block_bytes, self.tuning.capacity_bytes // _SHADOW_BLOCKS)
        places, span = sampled(request.marks, request.block_bytes / weight_bytes), self._window[-1]
        marks, missed_bytes = request.marks[places], np.zeros(len(self._shadows))
        is_chain = 0 < len(marks) == len(set(marks.tolist()))  # a caller may repeat a key
        for number, (name, shadow) in enumerate(self._shadows.items() if is_chain else []):
            rows = shadow.find(marks)
            missed_bytes[number] = (len(marks) - hit_blocks(rows)) * weight_bytes
            if isinstance(shadow.policy, HitDensity):
                shadow.policy.is_ranking = self.is_ranking or name == "hit-density"
                shadow.policy.classify(rows, classes[places])
            shadow.capacity_bytes = _SIZES[name] * self.share * self.tuning.capacity_bytes
            shadow.save(marks, rows, weight_bytes)
        span.missed_bytes += missed_bytes
        span.requests += 1
        span.requested_bytes += len(request.marks) * request.block_bytes
        span.squared_leads += (missed_bytes[0] - missed_bytes[1]) ** 2
        has_turned = span.missed_bytes[0] * _SPANS_PER_TURNOVER >= self.share * self.tuning.capacity_bytes
        if span.requests >= _LEAST_SPAN_REQUESTS and has_turned:
            self._decide()
            self._window.append(self._new_span())

    def _decide(self) -> None:
        spans = list(self._window)
        lead, error = _lead(spans)
        recent_lead, recent_error = _lead(spans[-_RECENT_SPANS:])
        if self.is_ranking or (not self.switches and len(spans) >= _SPANS_TO_LEARN):
            is_learned_better = lead > -_LEAST_LEAD and recent_lead >= -_ERRORS_TO_LEAVE * recent_error
        else:
            is_learned_better = lead > max(_LEAST_LEAD, _ERRORS_TO_TAKE * error - _MOST_RISK) and recent_lead > 0
        self.switches += is_learned_better != self.is_ranking
        self.is_ranking = is_learned_better

    def _new_span(self) -> _Span:
        return _Span(np.zeros(len(self._shadows)))


def _lead(spans: list[_Span]) -> tuple[float, float]:
    """Of the learned policy over LRU, as a share of all requested bytes, and its standard error."""
    requested_bytes = sum(span.requested_bytes for span in spans)
    lead_bytes = sum(float(span.missed_bytes[0] - span.missed_bytes[1]) for span in spans)
    return lead_bytes / requested_bytes, math.sqrt(sum(span.squared_leads for span in spans)) / requested_bytes
