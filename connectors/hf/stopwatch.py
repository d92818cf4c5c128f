"""Times a model's prefill from inside its cache, without the waits for a load."""

import time

import torch

from ucm.connectors.hf.sequence import Context
from ucm.store.cost import LEAST_PREFILL_TOKENS


class PrefillStopwatch:
    """It runs from the first layer's update to the last one's, and counts the others in."""

    def __init__(self, context: Context) -> None:
        self._cost = context.cost
        self._device = context.layout.device
        self._last_layer = len(context.layout.layers) - 1
        numbers = context.layout.model_layers
        self._timed_share = (numbers[-1] - numbers[0]) / len(context.layout.blank_layers)
        self._pass: tuple[int, int] | None = None  # the mean position, and the tokens of all rows
        self._elapsed_s = self._resumed_at = 0.0

    def pause(self, layer: int) -> None:
        if not self._pass or not layer:
            return
        if layer == self._last_layer:
            await_device(self._device)
        self._elapsed_s += time.perf_counter() - self._resumed_at
        if layer == self._last_layer:
            self._cost.observe_prefill(*self._pass, self._elapsed_s / self._timed_share)
            self._pass = None

    def resume(self, layer: int, start: int, keys: torch.Tensor) -> None:
        """`keys` is the layer's new ones, [rows, kv_heads, tokens, width]."""
        if not layer:
            rows, _, tokens, _ = keys.shape
            self._pass = (start + tokens // 2, rows * tokens) if tokens >= LEAST_PREFILL_TOKENS else None
            self._elapsed_s = 0.0
        self._resumed_at = time.perf_counter()


def await_device(device: torch.device) -> None:
    if device.type == "cuda":  # its kernels are only queued so far
        torch.cuda.current_stream(device).synchronize()
