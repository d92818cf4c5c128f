"""A worker's loads that run under the forward pass. Each layer's stream waits for that layer alone."""

from collections.abc import Collection

from vllm.config import CUDAGraphMode
from vllm.forward_context import ForwardContext, get_forward_context, is_forward_context_available

from ucm.base.errors import BlockLostError
from ucm.store.load import Load


class LayerWaits:
    """vLLM calls a hook before each attention layer, but not in a full CUDA graph, nor for every kind of layer. So a
    pass waits for its whole loads first, until one in the same graph mode has been seen to call them all."""

    def __init__(self, names: Collection[str], may_trust_hooks: bool) -> None:
        """`names` are of the layers that run in the model's own pass. A drafter's come after it."""
        self._names = set(names)
        self._may_trust_hooks = may_trust_hooks
        self._trusted_modes: set[CUDAGraphMode] = set()
        self._mode: CUDAGraphMode | None = None  # of this pass
        self._called: set[str] = set()
        self._loads: list[tuple[Load, dict[str, int], int]] = []  # each with its layers' numbers, and its blocks

    def add(self, load: Load, layers: dict[str, int], blocks: int) -> None:
        self._loads.append((load, layers, blocks))

    def begin_pass(self, context: ForwardContext) -> None:
        if context.attn_metadata is None or context.cudagraph_runtime_mode not in self._trusted_modes:
            self._await_all()

    def await_layer(self, name: str) -> None:
        if not self._called and is_forward_context_available():
            self._mode = get_forward_context().cudagraph_runtime_mode
        self._called.add(name)
        for load, layers, _ in self._loads:
            if name in layers:
                load.order_after(layers[name])

    def end_pass(self) -> bool:
        """False if a layer may have read its pages too soon."""
        has_called_all = self._called >= self._names
        is_sound = has_called_all or not self._loads
        if not is_sound:
            self._may_trust_hooks, self._trusted_modes = False, set()
        elif has_called_all and self._may_trust_hooks and self._mode not in (None, CUDAGraphMode.FULL):
            self._trusted_modes.add(self._mode)
        self._mode, self._called = None, set()
        self._await_all()
        return is_sound

    def _await_all(self) -> None:
        loads, self._loads = self._loads, []
        for load, layers, blocks in loads:
            if load.order_after(len(layers) - 1) < blocks:
                raise BlockLostError("the device failed to copy blocks that a step needs; the log has the cause")
