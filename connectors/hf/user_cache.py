"""The cache that a user gives to `model.generate`."""

import itertools
import weakref
from typing import Any, NoReturn

import torch
from transformers.cache_utils import LinearAttentionLayer

from ucm.base.errors import InvalidArgumentError
from ucm.connectors.hf.buffers import SPARE_TOKENS
from ucm.connectors.hf.cache import PrefixCache
from ucm.connectors.hf.caller import TOKEN_TYPES, check_skipped_tokens, check_text_only
from ucm.connectors.hf.generation import Prompt
from ucm.connectors.hf.recurrent import RecurrentSequence
from ucm.connectors.hf.sequence import Context, StoredSequence

_TENSOR_ARGUMENTS = (
    *("input_ids", "attention_mask", "position_ids", "cache_position", "logits_to_keep", "labels"),
    *TOKEN_TYPES,
)


class UCMCache(PrefixCache):
    """The cache for one `model.generate` call of your own. From `runner.cache(input_ids)`; use it in `with`.

    It watches what the model is fed. Inputs that differ from those it was made for raise an error, so that no KV
    is ever stored under the keys of other tokens. Closing saves the generated tokens too.
    """

    def __init__(self, context: Context, parts: list[Prompt]) -> None:
        limit, prompts = context.model.reusable_tokens, [list(itertools.chain(*row)) for row in parts]
        width = max(map(len, prompts))
        buffers = context.allocator.allocate(context.layout, len(prompts), width + SPARE_TOKENS)
        is_padded = any(len(row) < width for row in prompts)
        is_shared = context.model.can_pad(context.layout, width) if is_padded else width <= limit
        sequences = [
            RecurrentSequence(context, own_parts, is_shared)
            if context.layout.states
            else StoredSequence(context, prompt, is_shared)
            for own_parts, prompt in zip(parts, prompts, strict=True)
        ]
        super().__init__(context, buffers, sequences)
        self._row_paddings = self._paddings
        self._has_beams = False
        self._model, self._watch = context.model, context.watch
        self._watch.has_paused = True
        self._limit = limit
        self._device = context.layout.device
        self._announced_end = -1
        self._generated: list[torch.Tensor] = []  # [rows, tokens] for each pass
        self._prompt_ids = torch.tensor([[0] * pad + sequence.prompt for sequence, pad in self._rows()])
        cache = weakref.ref(self)

        def before_forward(_: Any, positional: tuple[Any, ...], named: Any = None) -> Any:
            # Other threads get no `named` while this hook is being added or removed.
            if named and (live := cache()) is not None and any(value is live for value in named.values()):
                return live.announce(positional, named)
            return None

        hook = context.model.module.register_forward_pre_hook(before_forward, with_kwargs=True)
        self._remove_hook = weakref.finalize(self, hook.remove)

    @property
    def reused_tokens(self) -> int:
        """Tokens that were loaded and not computed, over all rows."""
        return sum(sequence.reused_tokens for sequence in self._sequences)

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        if not self._generated:  # `generate` asks this just before it works out the first positions
            self._model.forget_earlier_calls()
        return super().get_seq_length(layer_idx)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if super().get_seq_length(layer_idx) + key_states.shape[2] != self._announced_end:
            raise InvalidArgumentError("this cache is closed, or was made by the runner of another model")
        return super().update(key_states, value_states, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if self.get_seq_length() + tokens_to_remove < self._width and tokens_to_remove:
            raise InvalidArgumentError("a UCMCache cannot be cropped into its prompt")
        super().crop(tokens_to_remove)
        if tokens_to_remove:
            self._generated = [torch.cat(self._generated, dim=1)[:, :tokens_to_remove]]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """A prompt's rows are alike up to its end, so those columns stay as they are, under any save of them."""
        rows, sources = torch.arange(len(self._row_paddings)), beam_idx.to(self._device)
        if not self._generated or not torch.equal(beam_idx.cpu() // self._copies, rows // self._copies):
            raise InvalidArgumentError("a UCMCache reorders only the beams of each prompt, behind its first pass")
        for layer in self.buffer_layers:
            generated = layer.buffer[:, :, self._width : layer.length]
            generated.copy_(generated[sources])
        self._select_states(sources)
        self._generated, self._has_beams = [torch.cat(self._generated, dim=1)[sources]], True

    def close(self) -> None:
        if not self._remove_hook.alive:
            return
        self._remove_hook()
        self._announced_end = -1
        length = min(layer.length for layer in self.buffer_layers)  # a pass may have failed half way
        generated = torch.cat([self._prompt_ids[:, :0].to(self._device), *self._generated], dim=1).tolist()
        for sequence in self._sequences:
            sequence.stop()
        for row in range(len(generated)) if length <= self._limit else ():
            sequence, padding = self._sequences[row // self._copies], self._row_paddings[row]
            answer = [] if self._has_beams else generated[row]  # the best beam may have left the cache
            tokens = (sequence.prompt + answer)[: max(0, length - padding)]
            sequence.save_all(self.row_buffers(row, padding), tokens)
        for sequence in self._sequences:
            sequence.settle()

    def __enter__(self) -> "UCMCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError("a UCMCache cannot be reset or have its rows changed; make a new one")

    reset = batch_repeat_interleave = batch_select_indices = _refuse

    def _forgo_hit(self) -> None:
        for sequence in self._sequences:
            sequence.forgo_load()
        for layer in self.buffer_layers:
            layer.set_length(0)
        for recurrent in self._recurrent_layers():
            LinearAttentionLayer.reset(recurrent)

    def _repeat_rows(self, copies: int) -> None:
        """For beams, or several samples. Each prompt is loaded once."""
        for sequence, number in itertools.product(self._sequences, range(len(self.buffer_layers))):
            sequence.await_layer(number)
        sources = torch.arange(len(self._sequences)).repeat_interleave(copies)
        with torch.inference_mode(False):
            for layer in self.buffer_layers:
                layer.buffer = layer.buffer[sources]
                layer.set_length(layer.length)
            self._select_states(sources.to(self._device))
        self._copies, self._prompt_ids = copies, self._prompt_ids[sources]
        self._row_paddings = [self._paddings[source] for source in sources.tolist()]

    def _select_states(self, rows: Any) -> None:
        for layer in self._recurrent_layers():
            LinearAttentionLayer.reorder_cache(layer, rows)

    def _recurrent_layers(self) -> list[LinearAttentionLayer]:
        return [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]

    def announce(self, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Checks the arguments of a pass, and returns those that it is to run with."""
        self._model.passes += 1
        is_first, start = not self._generated, self.get_seq_length()
        input_ids = positional[0] if positional else named.get("input_ids")
        self._check_inputs(input_ids, named)
        if named.get("position_ids") is None:
            self._model.forget_earlier_calls()
        if len(positional) > 1 or any(_is_unusual(name, value) for name, value in named.items()):
            self._watch.give_up("argument")
        for name in TOKEN_TYPES:
            is_given = named.get(name) is not None
            if is_given and self._watch.holds() and not self._model.probes.ignores_zeros_in(name, self._layout):
                self._watch.give_up("argument")
        is_named = self._watch.confirm_now() if start < self._width else self._watch.holds()
        if is_first and not is_named and self.get_seq_length():
            whole = self._with_loaded_tokens(input_ids, named)
            self._forgo_hit()
            return ((whole.pop("input_ids"), *positional[1:]) if positional else ()), whole
        return positional, named

    def _with_loaded_tokens(self, input_ids: Any, named: dict[str, Any]) -> dict[str, Any]:
        """The caller has left out the tokens of a hit that is not this pass's."""
        start, end = self.get_seq_length(), self._announced_end
        whole = named | {"input_ids": torch.cat([self._prompt_ids[:, :start].to(input_ids), input_ids], 1)}
        if (given := named.get("position_ids")) is not None:
            positions = (torch.arange(end) - torch.tensor(self._row_paddings)[:, None]).clamp(min=0)
            whole["position_ids"] = positions.to(given).expand(*given.shape[:-2], -1, -1)
        if (given := named.get("cache_position")) is not None:
            whole["cache_position"] = torch.arange(end).to(given)
        for name in TOKEN_TYPES:
            if (given := named.get(name)) is not None:
                whole[name] = given.new_zeros(len(given), end)
        if self._model.takes("logits_to_keep") and not isinstance(named.get("logits_to_keep"), torch.Tensor):
            whole["logits_to_keep"] = named.get("logits_to_keep") or end - start
        return whole

    def _check_inputs(self, input_ids: torch.Tensor | None, named: dict[str, Any]) -> None:
        if input_ids is None or named.get("inputs_embeds") is not None or _has_media(named):
            raise InvalidArgumentError("a UCMCache needs token ids alone: its keys cover no embeddings or media")
        check_text_only(named)
        copies, others = divmod(len(input_ids), len(self._row_paddings))
        if others or not copies or (copies > 1 and (self._generated or self._copies > 1)):
            raise InvalidArgumentError(f"the cache has {len(self._row_paddings)} rows, and got {len(input_ids)}")
        if self._announced_end < 0 and input_ids.shape[1] >= self._width:
            self._forgo_hit()  # assisted decoding feeds the whole prompt, whatever the cache holds
        if copies > 1:
            self._repeat_rows(copies)
        start = self.get_seq_length()
        end = start + input_ids.shape[1]
        if any(layer.length != start for layer in self.buffer_layers):
            raise InvalidArgumentError("an earlier pass with this cache failed half way; make a new one")
        positions = torch.arange(end) - torch.tensor(self._row_paddings)[:, None]  # [rows, end]; padding is negative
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
        if start and not self._generated:
            check_skipped_tokens(self._prompt_ids[:, :start], self._row_paddings)
        self._generated.append(input_ids[:, in_prompt:].clone())
        self._announced_end = end


def _is_unusual(name: str, value: Any) -> bool:
    """Such as `is_causal=False`, which reaches the attention."""
    is_known = name in (*_TENSOR_ARGUMENTS, "use_cache", "return_dict") or name.startswith("output_")
    return not (is_known or value is None or isinstance(value, UCMCache) or value == {})


def _has_media(named: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and name not in _TENSOR_ARGUMENTS for name, value in named.items())
