"""Turns logits into tokens."""

import copy
import math
import numbers

import numpy as np
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError

_GREEDY_BELOW = 1e-6  # dividing by less would overflow


class Sampler:
    """Greedy, unless a temperature above 0, `top_k` or `top_p` asks for sampling."""

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise InvalidArgumentError(f"temperature must be a number from 0 up, not {temperature!r}")
        if top_p is not None and (not _is_number(top_p) or not 0 < top_p <= 1):
            raise InvalidArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self.is_greedy = temperature < _GREEDY_BELOW
        self._warpers = LogitsProcessorList([TemperatureLogitsWarper(max(float(temperature), _GREEDY_BELOW))])
        if top_k is not None:
            self._warpers.append(TopKLogitsWarper(checks.whole_number("top_k", top_k, 1, 2**31)))
        if top_p is not None:
            self._warpers.append(TopPLogitsWarper(float(top_p)))
        self._seed = None if seed is None else checks.whole_number("seed", seed, 0, 2**63 - 1)
        self._generator: torch.Generator | None = None

    def __call__(self, logits: torch.Tensor) -> list[int]:
        """One token for each row of [rows, vocabulary]."""
        if self.is_greedy:
            return logits.argmax(dim=-1).tolist()
        if self._generator is None and self._seed is not None:
            self._generator = torch.Generator(logits.device).manual_seed(self._seed)
        scores = self._warpers(None, logits.float())  # type: ignore[arg-type]  # these three ignore the history
        return torch.multinomial(scores.softmax(dim=-1), 1, generator=self._generator)[:, 0].tolist()

    def for_rows(self, rows: int) -> list["Sampler"]:
        """With a seed, what one row draws then does not depend on how many tokens the others have made."""
        if rows == 1 or self._seed is None:
            return [self] * rows
        samplers = [copy.copy(self) for _ in range(rows)]
        for sampler, seed in zip(samplers, np.random.default_rng(self._seed).integers(2**63, size=rows), strict=True):
            sampler._seed, sampler._generator = int(seed), None  # noqa: SLF001
        return samplers


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)
