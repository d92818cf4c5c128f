"""Caches that load a stored prefix under the model's forward pass, and save behind it."""

import weakref
from typing import Any, NoReturn

import torch

from ucm.base.errors import InvalidArgumentError
from ucm.connectors.hf.buffers import SPARE_TOKENS, BufferCache, clear_padding
from ucm.connectors.hf.generation import Result
from ucm.connectors.hf.sequence import Context, StoredSequence
from ucm.connectors.hf.stopwatch import PrefillStopwatch


class PrefixCache(BufferCache):
    """Rows are padded on the left to end together. The model starts at the first column that some row lacks."""

    def __init__(self, context: Context, buffers: list[torch.Tensor], sequences: list[StoredSequence]) -> None:
        self._sequences = sequences
        self._stopwatch = PrefillStopwatch(context)
        self._width = max(len(sequence.prompt) for sequence in sequences)
        self._paddings = [self._width - len(sequence.prompt) for sequence in sequences]
        start = min(padding + sequence.stored_tokens for sequence, padding in self._rows())
        clear_padding(buffers, self._paddings)
        super().__init__(context.layout, buffers, start)
        for row, (sequence, padding) in enumerate(self._rows()):
            sequence.start_load(self.row_buffers(row, padding), max(0, start - padding))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.buffer_layers[layer_idx]
        end = layer.length + key_states.shape[2]
        # A pass that outgrows the buffers writes to new ones, so it is saved only at the end.
        ends_prompt = layer.length < self._width <= end <= layer.buffer.shape[2]
        self._stopwatch.pause(layer_idx)
        for sequence in self._sequences:
            sequence.await_layer(layer_idx)
        self._stopwatch.resume(layer_idx, layer.length, key_states)
        keys_and_values = layer.update(key_states, value_states)
        if ends_prompt:
            for row, (sequence, padding) in enumerate(self._rows()):
                if layer_idx == 0:
                    sequence.begin_prompt_save(self.row_buffers(row, padding))
                sequence.save_layer(layer_idx)
        return keys_and_values

    def _rows(self) -> list[tuple[StoredSequence, int]]:
        return list(zip(self._sequences, self._paddings, strict=True))


class PromptSequence(StoredSequence):
    """A sequence whose prompt the runner reads itself."""

    def read(self, buffers: list[torch.Tensor]) -> torch.Tensor:
        """Fills the buffers with the prompt's KV, and returns the logits behind it."""
        cache = PrefixCache(self._context, buffers, [self])
        return self._context.model.forward([self.prompt[cache.get_seq_length() :]], cache)

    def report(self, result: Result) -> None:
        result.reused_tokens = self.reused_tokens

    def learn(self) -> None:
        """Work for later requests, which waits until this one has its answer."""


class UCMCache(PrefixCache):
    """The cache for one `model.generate` call of your own. From `runner.cache(input_ids)`; use it in `with`.

    It watches what the model is fed. Inputs that differ from those it was made for raise an error, so that no KV
    is ever stored under the keys of other tokens. Closing saves the generated tokens too.
    """

    def __init__(self, context: Context, prompts: list[list[int]]) -> None:
        limit = context.model.reusable_tokens
        width = max(map(len, prompts))
        buffers = context.allocator.allocate(context.layout, len(prompts), width + SPARE_TOKENS)
        super().__init__(context, buffers, [StoredSequence(context, row, width <= limit) for row in prompts])
        self._limit = limit
        self._device = context.layout.device
        self._announced_end = -1
        self._generated: list[torch.Tensor] = []  # [rows, tokens] for each pass
        self._prompt_ids = torch.tensor([[0] * pad + sequence.prompt for sequence, pad in self._rows()])
        cache = weakref.ref(self)

        def before_forward(_: Any, positional: tuple[Any, ...], named: Any = None) -> None:
            # Other threads get no `named` while this hook is being added or removed.
            if named and (live := cache()) is not None and any(value is live for value in named.values()):
                live.announce(positional[0] if positional else named.get("input_ids"), named)

        hook = context.model.module.register_forward_pre_hook(before_forward, with_kwargs=True)
        self._remove_hook = weakref.finalize(self, hook.remove)

    @property
    def reused_tokens(self) -> int:
        """Tokens that were loaded and not computed, over all rows."""
        return sum(sequence.reused_tokens for sequence in self._sequences)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.buffer_layers[layer_idx].length + key_states.shape[2] != self._announced_end:
            raise InvalidArgumentError("this cache is closed, or was made by the runner of another model")
        return super().update(key_states, value_states, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if self.get_seq_length() + tokens_to_remove < self._width and tokens_to_remove:
            raise InvalidArgumentError("a UCMCache cannot be cropped into its prompt")
        super().crop(tokens_to_remove)
        if tokens_to_remove:
            self._generated = [torch.cat(self._generated, dim=1)[:, :tokens_to_remove]]

    def close(self) -> None:
        if not self._remove_hook.alive:
            return
        self._remove_hook()
        self._announced_end = -1
        length = min(layer.length for layer in self.buffer_layers)  # a pass may have failed half way
        generated = torch.cat([self._prompt_ids[:, :0].to(self._device), *self._generated], dim=1).tolist()
        for row, (sequence, padding) in enumerate(self._rows()):
            sequence.stop()
            if length <= self._limit:
                tokens = (sequence.prompt + generated[row])[: max(0, length - padding)]
                sequence.save_all(self.row_buffers(row, padding), tokens)
        for sequence in self._sequences:
            sequence.await_saves()

    def __enter__(self) -> "UCMCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError("a UCMCache cannot be reset or have its rows changed; make a new one")

    reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse

    def _forgo_hit(self) -> None:
        for sequence in self._sequences:
            sequence.forgo_load()
        for layer in self.buffer_layers:
            layer.crop(-layer.length)

    def announce(self, input_ids: torch.Tensor | None, named: dict[str, Any]) -> None:
        if input_ids is None or named.get("inputs_embeds") is not None or _has_media(named):
            raise InvalidArgumentError("a UCMCache needs token ids alone: its keys cover no embeddings or media")
        if len(input_ids) != len(self._sequences):
            raise InvalidArgumentError(
                f"the cache has {len(self._sequences)} rows and the model got {len(input_ids)}. Beam search is "
                "not supported; for several samples, repeat the prompt in the batch"
            )
        if self._announced_end < 0 and input_ids.shape[1] >= self._width:
            self._forgo_hit()  # assisted decoding feeds the whole prompt, whatever the cache holds
        start = self.get_seq_length()
        end = start + input_ids.shape[1]
        if any(layer.length != start for layer in self.buffer_layers):
            raise InvalidArgumentError("an earlier pass with this cache failed half way; make a new one")
        positions = torch.arange(end) - torch.tensor(self._paddings)[:, None]  # [rows, end]; padding is negative
        real, in_prompt = positions >= 0, max(0, min(end, self._width) - start)
        mask, given = named.get("attention_mask"), named.get("position_ids")
        if not torch.equal(real, torch.ones_like(real) if mask is None else mask.cpu().bool()):
            raise InvalidArgumentError("attention_mask differs from the one that the cache was made with")
        given = torch.arange(start, end) if given is None else given.cpu()
        if ((given != positions[:, start:]) & real[:, start:]).any():
            raise InvalidArgumentError(
                "position_ids must go on from the cached tokens; use_cache=False is not supported"
            )
        fed = slice(start, start + in_prompt)
        if ((input_ids[:, :in_prompt].cpu() != self._prompt_ids[:, fed]) & real[:, fed]).any():
            raise InvalidArgumentError("input_ids differ from those that the cache was made with")
        if end > self._limit and start < self._width and self._width <= self._limit:
            raise InvalidArgumentError(f"input_ids go on past the prompt, and past {self._limit} tokens")
        self._generated.append(input_ids[:, in_prompt:].clone())
        self._announced_end = end


def _has_media(named: dict[str, Any]) -> bool:
    expected = ("input_ids", "attention_mask", "position_ids", "cache_position", "logits_to_keep", "labels")
    return any(isinstance(value, torch.Tensor) and name not in expected for name, value in named.items())
