"""The model's own KV memory: preallocated, so that loads land where attention reads."""

import bisect
import copy
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from ucm.base.arrays import round_up
from ucm.base.errors import InvalidArgumentError
from ucm.connectors.hf.layout import KVLayout
from ucm.storage_backends.memory import Mapping

SPARE_TOKENS = 256  # room for an answer; a longer one grows the buffers

_LARGEST_MALLOC_BYTES = 31 << 20  # glibc ignores blocks of 32 MiB and more


class Allocator:
    """Makes one tensor a layer, [rows, kv_heads, tokens, key_dim + value_dim], with undefined contents.

    On a CPU it keeps the last memory for the next request, as torch does on a GPU: faulting in fresh pages
    takes longer than loading them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._memory: Mapping | None = None
        self._in_use: weakref.ref[Any] | None = None
        # glibc keeps freed memory in proportion to the largest block freed so far. A process that starts with a hit
        # has had no prefill to raise that, and would fault attention's temporaries in anew in every layer.
        np.empty(_LARGEST_MALLOC_BYTES, np.uint8)

    def allocate(self, layout: KVLayout, rows: int, tokens: int) -> list[torch.Tensor]:
        tokens = round_up(tokens, layout.spec.block_tokens)
        sizes = [round_up(rows * tokens * layer.token_bytes, 64) for layer in layout.layers]
        with torch.inference_mode(False):  # users' own calls write to them outside that mode
            if layout.device.type == "cpu":
                memory = self._host_memory(sum(sizes))
            else:
                memory = torch.empty(sum(sizes), dtype=torch.uint8, device=layout.device)
            return [
                piece[: rows * tokens * layer.token_bytes].view(layer.dtype).view(rows, layer.kv_heads, tokens, -1)
                for piece, layer in zip(memory.split_with_sizes(sizes), layout.layers, strict=True)
            ]

    def _host_memory(self, size_bytes: int) -> torch.Tensor:
        with self._lock:
            busy = self._in_use is not None and self._in_use() is not None
            if busy or self._memory is None or not size_bytes <= self._memory.size_bytes <= 4 * size_bytes:
                self._memory = Mapping(2 * size_bytes)  # pages that are never touched cost nothing
            array = np.frombuffer(self._memory.array.data, np.uint8, size_bytes)
            self._in_use = weakref.ref(array)  # every view of the tensor keeps this array alive
            return torch.from_numpy(array)


def clear_padding(buffers: list[torch.Tensor], paddings: list[int]) -> None:
    """Masked tokens get a weight of zero, but zero times a leftover NaN is still NaN."""
    for row, padding in enumerate(paddings):
        for buffer in buffers if padding else []:
            buffer[row, :, :padding] = 0


class BufferLayer(CacheLayerMixin):
    """Keeps every token, also of sliding-window layers: the model's mask does the sliding."""

    is_sliding = False
    is_croppable = True

    def __init__(self, buffer: torch.Tensor, key_dim: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffer = buffer
        self.device = buffer.device
        self.is_initialized = True
        self._key_dim = key_dim
        self.set_length(length)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The buffer exists from the start."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start, end = self.length, self.length + key_states.shape[2]
        if end > self.buffer.shape[2]:
            self.grow(end)
        self.buffer[:, :, start:end, : self._key_dim] = key_states.detach()
        self.buffer[:, :, start:end, self._key_dim :] = value_states.detach()
        return self.set_length(end)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InvalidArgumentError("crop takes the number of tokens to remove, as a negative number")
        self.set_length(max(0, self.length + tokens_to_remove))

    def set_length(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.length = length
        self.keys = self.buffer[:, :, :length, : self._key_dim]
        self.values = self.buffer[:, :, :length, self._key_dim :]
        return self.keys, self.values

    def grow(self, tokens: int) -> None:
        rows, heads, _, width = self.buffer.shape
        with torch.inference_mode(False):
            larger = self.buffer.new_empty(rows, heads, tokens + max(SPARE_TOKENS, tokens // 4), width)
        larger[:, :, : self.length] = self.buffer[:, :, : self.length]
        self.buffer = larger


class _RecurrentBufferLayer(LinearAttentionLayer, BufferLayer):  # type: ignore[misc,no-untyped-call]
    """Of a layer that runs attention and a recurrence side by side."""

    is_compileable = False

    def __init__(self, buffer: torch.Tensor, key_dim: int, length: int, number_of_states: int) -> None:
        BufferLayer.__init__(self, buffer, key_dim, length)
        LinearAttentionLayer.__init__(self, number_of_states)

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        BufferLayer.crop(self, tokens_to_remove)


class BufferCache(Cache):
    """A plain cache over buffers whose first `length` tokens are filled. `states` are those behind these tokens."""

    def __init__(
        self, layout: KVLayout, buffers: list[torch.Tensor], length: int, states: Sequence[torch.Tensor] = ()
    ) -> None:
        self._layout = layout
        own: dict[int, BufferLayer] = {}
        with torch.inference_mode(False):  # users' own calls write to the states outside that mode
            for number, buffer, shape in zip(layout.model_layers, buffers, layout.layers, strict=True):
                if isinstance(blank := layout.blank_layers[number], LinearAttentionLayer):
                    own[number] = _RecurrentBufferLayer(buffer, shape.key_dim, length, blank.number_of_states)
                else:
                    own[number] = BufferLayer(buffer, shape.key_dim, length)
            layers = [own[n] if n in own else copy.deepcopy(blank) for n, blank in enumerate(layout.blank_layers)]
        self.buffer_layers = list(own.values())
        super().__init__(layers=layers)
        self.start_states(states)

    def buffer_number(self, model_layer: int) -> int:
        """A layer with no KV gets the next one's, which the running pass has not made longer yet."""
        return min(bisect.bisect_left(self._layout.model_layers, model_layer), len(self.buffer_layers) - 1)

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self.buffer_layers[self.buffer_number(layer_idx or 0)].length

    def get_mask_sizes(self, query_length: int, layer_idx: int | None = 0) -> tuple[int, int]:
        return self.buffer_layers[self.buffer_number(layer_idx or 0)].get_mask_sizes(query_length)

    def states(self) -> list[torch.Tensor]:
        """A copy of each of the layout's, [rows, ...]. Zeros stand for those before the first token."""
        copies, rows = [], len(self.buffer_layers[0].buffer)
        for each in self._layout.states:
            layer: Any = self.layers[each.model_layer]
            state = (layer.conv_states if each.is_convolution else layer.recurrent_states)[each.index]
            if state is None:
                state = torch.zeros(rows, *each.shape, dtype=each.dtype, device=self._layout.device)
            copies.append(state.detach().clone(memory_format=torch.contiguous_format))
        return copies

    def start_states(self, states: Sequence[torch.Tensor]) -> None:
        """Once, before the first pass. They are copied."""
        with torch.inference_mode(False):
            for each, state in zip(self._layout.states, states, strict=bool(states)):
                if each.is_convolution:
                    self.update_conv_state(state, each.model_layer, each.index)
                else:
                    self.update_recurrent_state(state, each.model_layer, each.index)

    def set_length(self, length: int) -> None:
        if self.buffer_layers[0].length != length:
            for layer in self.buffer_layers:
                layer.set_length(length)

    def reserve(self, filled_tokens: int, tokens: int) -> None:
        """For a caller that writes to the buffers itself."""
        for layer in self.buffer_layers:
            if tokens > layer.buffer.shape[2]:
                layer.length = filled_tokens
                layer.grow(tokens)

    def row_buffers(self, row: int, padding: int) -> list[torch.Tensor]:
        """One row, from its first real token on."""
        return [layer.buffer[row : row + 1, :, padding:] for layer in self.buffer_layers]


def stacked(states_of_rows: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    return [torch.cat(rows) for rows in zip(*states_of_rows, strict=True)]
