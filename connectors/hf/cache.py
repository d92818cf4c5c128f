"""Caches that load a stored prefix under the model's forward pass, and save behind it."""

from typing import Any

import torch

from ucm.connectors.hf.buffers import BufferCache, clear_padding, stacked
from ucm.connectors.hf.generation import Result
from ucm.connectors.hf.sequence import Context, StoredSequence
from ucm.connectors.hf.stopwatch import PrefillStopwatch


class PrefixCache(BufferCache):
    """Rows are padded on the left to end together. The model starts at the first column that some row lacks."""

    def __init__(self, context: Context, buffers: list[torch.Tensor], sequences: list[StoredSequence]) -> None:
        self._sequences = sequences
        self._copies = 1  # rows that each sequence has, side by side. Its prompt is saved from the first.
        self._stopwatch = PrefillStopwatch(context)
        self._width = max(len(sequence.prompt) for sequence in sequences)
        self._paddings = [self._width - len(sequence.prompt) for sequence in sequences]
        start = min(padding + sequence.stored_tokens for sequence, padding in self._rows())
        clear_padding(buffers, self._paddings)
        super().__init__(context.layout, buffers, start)
        for row, (sequence, padding) in enumerate(self._rows()):
            sequence.start_load(self.row_buffers(row, padding), max(0, start - padding))
        if start:
            self.start_states(stacked([sequence.states for sequence in sequences]))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.buffer_layers[number := self.buffer_number(layer_idx)]
        end = layer.length + key_states.shape[2]
        # A pass that outgrows the buffers writes to new ones, so it is saved only at the end.
        ends_prompt = layer.length < self._width <= end <= layer.buffer.shape[2]
        self._stopwatch.pause(number)
        for sequence in self._sequences:
            sequence.await_layer(number)
        self._stopwatch.resume(number, layer.length, key_states)
        keys_and_values = layer.update(key_states, value_states)
        if ends_prompt:
            for row, (sequence, padding) in enumerate(self._rows()):
                if number == 0:
                    sequence.begin_prompt_save(self.row_buffers(row * self._copies, padding))
                sequence.save_layer(number)
        return keys_and_values

    def _rows(self) -> list[tuple[StoredSequence, int]]:
        return list(zip(self._sequences, self._paddings, strict=True))


class PromptSequence(StoredSequence):
    """A sequence whose prompt the runner reads itself."""

    def read(self, buffers: list[torch.Tensor]) -> torch.Tensor:
        """Fills the buffers with the prompt's KV, and returns the logits behind it."""
        cache = PrefixCache(self._context, buffers, [self])
        logits = self._context.model.forward([self.prompt[cache.get_seq_length() :]], cache)
        self.states = cache.states()
        return logits

    def report(self, result: Result) -> None:
        result.reused_tokens = self.reused_tokens

    def learn(self) -> None:
        """Work for later requests, which waits until this one has its answer."""
