"""Hears of updates of the weights, of which SGLang tells a model's modules but no storage backend."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase


class Step(Enum):
    ASKED = auto()  # weights may be written next; if the update fails, nothing more is heard
    BEGUN = auto()  # they may be written at any time until ENDED, even by another process
    ENDED = auto()


class Listener(torch.nn.Module):
    """A module with no weights and no part in a forward pass. As a model's last, it is the last to hear of an end."""

    def __init__(self, on_step: Callable[[Step], None]) -> None:
        super().__init__()
        self._on_step = on_step
        self.quant_method = _AroundLoading(on_step)

    @property
    def _derived_weight_cache_error(self) -> None:
        """Before each update, SGLang asks every module whether it keeps something that forbids one."""
        self._on_step(Step.ASKED)


class _AroundLoading(QuantizeMethodBase):
    def __init__(self, on_step: Callable[[Step], None]) -> None:
        self._on_step = on_step

    def restore_weights_before_loading(self, layer: torch.nn.Module) -> None:
        self._on_step(Step.BEGUN)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._on_step(Step.ENDED)

    def apply(self, *_: Any, **__: Any) -> torch.Tensor:
        raise NotImplementedError("a listener computes nothing")
