"""How long one replica takes to compute: from the model's arithmetic and bytes, or from measured times."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ucm.base.errors import InvalidArgumentError
from ucm.planner.accelerators import Accelerator
from ucm.planner.hardware import Hardware, PrefillTime
from ucm.planner.models import ModelShape
from ucm.planner.traces.trace import Counts, Floats

_DEFAULT_OVERHEAD_S = 0.02
_MEMORY_EFFICIENCY = 0.75
_TABLE_POINTS = 600  # of prefill time by length; between them, the error is under 0.02%
_TOKENS_THAT_READ_ALL_EXPERTS = 256


class _Terms(NamedTuple):
    """The time of each new token."""

    token_s: float
    square_s: float  # more for each new token in its prompt
    cached_s: float  # and for each cached one


class Speeds:
    """A step takes `step_s`, the longer of reading the weights and its prefill, and a time for each running answer."""

    def __init__(
        self,
        model: ModelShape,
        accelerator: Accelerator,
        tp: int,
        hardware: Hardware,
        live_bytes: Callable[[Counts], Floats],
        longest_tokens: int,
    ) -> None:
        nominal_bytes_per_s = tp * accelerator.memory_bytes_per_s
        self.memory_bytes_per_s = hardware.memory_bytes_per_s or int(nominal_bytes_per_s * _MEMORY_EFFICIENCY)
        self.lengths = np.unique(np.geomspace(1, longest_tokens + 2, _TABLE_POINTS).round().astype(np.int64) - 1)
        self.overhead_s = _DEFAULT_OVERHEAD_S if hardware.overhead_s is None else hardware.overhead_s
        self.step_s = 0.0
        self.start_s = 0.0  # that a prompt of any length adds to its first step
        self.weights_s = _weight_bytes_by_tokens(model) / self.memory_bytes_per_s  # the last holds for any more tokens
        self._measured: _Terms | None = None
        if hardware.prefill_times:
            self._measured = self._fit(hardware.prefill_times, hardware, live_bytes)
        elif hardware.prefill_tokens_per_s:
            self._seconds = self.lengths / hardware.prefill_tokens_per_s
        elif model.prefill_parameters is None:
            raise InvalidArgumentError(f"{model.name}'s config does not tell its speed; give --prefill-tokens-per-s")
        else:
            flops = model.prefill_flops(0, self.lengths)
            self._seconds = flops / (tp * accelerator.flops * hardware.compute_efficiency)

    def prefill_s(self, tokens: Counts, cached_tokens: Counts | int = 0) -> Floats:
        """To compute a prompt of this many tokens, of which the first are cached."""
        if terms := self._measured:
            new = np.asarray(tokens - cached_tokens, np.float64)
            return new * (terms.token_s + terms.square_s * new + terms.cached_s * cached_tokens)
        return np.interp(tokens, self.lengths, self._seconds) - np.interp(cached_tokens, self.lengths, self._seconds)

    def _fit(self, times: Sequence[PrefillTime], hardware: Hardware, live_bytes: Callable[[Counts], Floats]) -> _Terms:
        """One new token takes a bare step, and the reading of any cached KV. More take a time that is quadratic."""
        cached, new, seconds = (np.array(column) for column in zip(*times, strict=True))
        is_cold, is_one = cached == 0, new == 1
        if has_bare_step := (is_cold & is_one).any():
            bare_s = float(seconds[is_cold & is_one].mean())
            self.overhead_s = min(hardware.overhead_s or 0, bare_s)
            self.step_s, self.weights_s = bare_s - self.overhead_s, np.zeros(1)
            extra_s = float((seconds - bare_s)[~is_cold & is_one].sum())
            if extra_s > 0 and not hardware.memory_bytes_per_s:
                self.memory_bytes_per_s = math.ceil(live_bytes(cached[~is_cold & is_one]).sum() / extra_s)
        # Every request is charged for reading its KV once, so the fit must not hold that too.
        reading_s = live_bytes(cached + new) / self.memory_bytes_per_s
        computing_s = np.maximum(seconds - reading_s, seconds / 2)
        fixed_s, token_s, square_s = _quadratic(new[is_cold & ~is_one], computing_s[is_cold & ~is_one])
        if not has_bare_step:
            self.overhead_s = fixed_s if hardware.overhead_s is None else min(hardware.overhead_s, fixed_s)
        self.start_s = max(0, fixed_s - self.overhead_s - self.step_s)
        if not (after := ~is_cold & ~is_one).any():
            return _Terms(token_s, square_s, 2 * square_s)  # attention is causal
        fixed_s = self.overhead_s + self.step_s + self.start_s
        rest_s = (computing_s - fixed_s - new * (token_s + square_s * new))[after].sum()
        return _Terms(token_s, square_s, max(0.0, float(rest_s / (new * cached.astype(float))[after].sum())))


def _quadratic(lengths: Counts, seconds: Floats) -> list[float]:
    """Of the polynomial with the least relative error, leaving out terms until none is negative."""
    for powers in ([0, 1, 2], [0, 1], [1, 2], [1]):
        if len(powers) <= len(np.unique(lengths)):
            terms = np.polynomial.polynomial.polyfit(lengths, seconds, powers, w=1 / seconds)
            if terms.min() >= 0 and terms[1] > 0:
                break
    return [*terms.tolist(), 0.0][:3]


def _weight_bytes_by_tokens(model: ModelShape) -> Floats:
    """That a step reads. Each token picks its experts at random."""
    share = model.active_parameters / model.parameters if model.active_parameters and model.parameters else 1.0
    tokens = np.arange(_TOKENS_THAT_READ_ALL_EXPERTS + 1)
    return (model.weight_bytes or 0) * (1 - (1 - min(share, 1.0)) ** tokens)
