"""One sequence on compressed KV: from the store if it is there, and otherwise computed, compressed and stored."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ucm.attention.compressed.entries import PADDING
from ucm.attention.scorers.kvzip import KVzip
from ucm.base.errors import InvalidArgumentError
from ucm.compression.kv import ENTROPY_QUERIES, CompressedKV
from ucm.connectors.hf.buffers import Allocator
from ucm.connectors.hf.caller import check_skipped_tokens
from ucm.connectors.hf.compressor import Compressor
from ucm.connectors.hf.contexts import StoredContexts, Tensors
from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.reuse import StitchedSequence
from ucm.connectors.hf.sequence import Context, StoredSequence
from ucm.connectors.hf.tap import TappedCache


class CompressedCache(TappedCache):
    """From `runner.cache(input_ids)` of a runner that compresses. Nothing that is fed to it later is stored."""

    def __init__(self, context: Context, compressor: Compressor) -> None:
        self.reused_tokens = 0
        self._context = context
        self._compressor = compressor
        self._most_tokens = context.model.reusable_tokens
        self.kv = kv = CompressedKV(compressor.setting, compressor.traits, context.layout.device)
        self._exact: StoredSequence | None = None
        self._stitched: StitchedSequence | None = None
        self._read_tokens = 0  # by `feed`, and in replays
        self._unchecked_ids: torch.Tensor | None = None  # of the context, until the caller's first pass
        self._was_named = False
        self._unsaved: tuple[StoredContexts, Tensors] | None = None
        super().__init__(len(compressor.traits), kv.attend, lambda: kv.seen_tokens)

    @property
    def kv_bytes(self) -> int:
        return self.kv.held_bytes

    def positions(self, layer: int) -> list[list[int]]:
        """Of the entries that each of the layer's KV heads holds."""
        return [head[head != PADDING].tolist() for head in self.kv.layers[layer].positions]

    def close(self) -> None:
        """Stores the context, if that is still to do."""
        if unsaved := self._unsaved:
            self._unsaved = None
            unsaved[0].save(unsaved[1])
        if exact := self._exact:  # its transfers are the last to refer to the uncompressed KV
            self._exact = self.kv.before_loss = None
            exact.await_saves()

    def hand_over(self, context_tokens: list[int]) -> None:
        """The next pass is the caller's own. It has to go on from these tokens, with the model that read them."""
        self._unchecked_ids = torch.tensor([context_tokens], dtype=torch.long)
        self._was_named = self._context.watch.holds()

    def update(self, key_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self._unchecked_ids is not None and len(key_states) == 1:
            check_skipped_tokens(self._unchecked_ids, [0])
            if self._was_named and not (watch := self._context.watch).confirm_now():
                raise InvalidArgumentError(f"the context was read by another model than this: {watch.explanation}")
            self._unchecked_ids = None
        if self.kv.seen_tokens + key_states.shape[2] > self._most_tokens:
            self._context.model.check_fixed_rotation("compression", self.kv.seen_tokens + key_states.shape[2])
        return super().update(key_states, *args, **kwargs)

    def __enter__(self) -> "CompressedCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError("a compressed cache cannot be reset, cropped or reordered; make a new one")

    reset = crop = reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse

    def read_context(self, parts: Prompt, needs_logits: bool, question: Sequence[int] = ()) -> torch.Tensor | None:
        """Returns the logits behind it, if they are needed. Compression does not change them."""
        kv, setting, tokens = self.kv, self._compressor.setting, list(itertools.chain(*parts))
        replays = self._replays(tokens)
        if extra_tokens := max((len(replay) for _, replay in replays), default=0):
            self._context.model.check_fixed_rotation("compression", len(tokens) + extra_tokens)
            self._context.model.check_tokens(tokens, extra_tokens + 1)
        whole_prompt = [*parts, list(question)]
        # Under a cap alone, what is held after some parts does not depend on those that follow.
        is_chat = setting.is_capped and not setting.removed_share
        parts = [part for part in parts if part] if is_chat else [tokens]
        stored = StoredContexts(self._context, self._compressor, parts, needs_logits)
        count, tensors = stored.load(may_be_shorter=is_chat)
        logits, kv.context_tokens = tensors.pop("logits", None), 0 if is_chat else len(tokens)
        if count:
            self.reused_tokens = sum(map(len, parts[:count]))
            kv.restore(tensors, self.reused_tokens)
        if count == len(parts):
            return logits
        is_stitched = False
        if not (setting.is_capped or setting.prefill_block):
            needed = max(1, setting.scorer.queries_needed, ENTROPY_QUERIES * (setting.layers == "entropy"))
            if not (is_stitched := self._start_on_chunks(whole_prompt, len(tokens) - needed)):
                self.start_on_exact_prefix(tokens, len(tokens) - needed)
        for part in parts[count:] if is_chat else [tokens[kv.seen_tokens :]]:
            logits = self.feed(part)
        for chunk, replay in replays:
            kv.replayed = chunk
            self._context.model.forward([replay], self)
            self._read_tokens += len(replay)
        if replays:
            kv.end_replays()
        # A stitched one depends on this question, and would serve requests that reuse no chunks.
        if not is_stitched and stored.is_named():
            self._unsaved = stored, kv.tensors() | ({"logits": logits} if needs_logits and logits is not None else {})
        return logits

    def feed(self, tokens: list[int], logit_rows: int = 1) -> torch.Tensor:
        """The logits behind the last `logit_rows` tokens. Passes are cut so that no cap is passed."""
        model, start, logits = self._context.model, 0, []
        self._read_tokens += len(tokens)
        while start < len(tokens):
            stop = min(len(tokens), start + self.kv.pass_tokens())
            wanted = min(stop - start, stop - (len(tokens) - logit_rows))
            rows = model.logits([tokens[start:stop]], self, max(1, wanted))[0]
            logits += [rows] * (wanted > 0)
            start = stop
        return torch.cat(logits)

    def end_prompt(self) -> None:
        if self._stitched:
            self._stitched.count_tokens(self._read_tokens)

    def learn(self) -> None:
        if self._stitched:
            self._stitched.learn()

    def report(self, result: Result) -> None:
        if self._stitched:
            self._stitched.report(result)
        result.reused_tokens, result.kv_bytes = max(result.reused_tokens, self.reused_tokens), self.kv_bytes

    def _start_on_chunks(self, prompt: Prompt, tokens: int) -> bool:
        """With the repaired KV of the prompt's first `tokens`, if it has stored chunks."""
        if not self._context.reuse:
            return False
        context = replace(self._context, allocator=Allocator())
        self._stitched = stitched = StitchedSequence(context, prompt)
        if not stitched.has_chunks or tokens <= 0:
            return False
        try:
            stitched.read(buffers := context.allocator.allocate(context.layout, 1, len(stitched.prompt)))
        finally:
            stitched.stop()
        self._start_on(buffers, tokens)
        return True

    def _start_on(self, buffers: list[torch.Tensor], tokens: int) -> None:
        for layer, buffer in zip(self.kv.layers, buffers, strict=True):
            layer.append(buffer[0, :, :tokens], 0)
        self.kv.seen_tokens = tokens

    def start_on_exact_prefix(self, tokens: list[int], most_tokens: int) -> None:
        """A hit brings no queries, so the tokens whose queries the scorer needs are computed all the same."""
        context, kv = replace(self._context, allocator=Allocator()), self.kv  # the runner's would keep the memory
        self._exact = exact = StoredSequence(context, tokens, shares_prefix=True)
        if (count := min(exact.stored_tokens, most_tokens)) > 0:
            buffers = context.allocator.allocate(context.layout, 1, count)
            exact.start_load(buffers, count)
            exact.await_layer(len(buffers) - 1)
            self._start_on(buffers, count)
            self.reused_tokens = exact.reused_tokens
        layers = kv.layers
        kv.before_loss = lambda: exact.save_all([layer.tail[None] for layer in layers], tokens)

    def _replays(self, tokens: list[int]) -> list[tuple[range, list[int]]]:
        setting = self._compressor.setting
        if isinstance(setting.scorer, KVzip) and setting.removed_share:
            return list(setting.scorer.replays(tokens, self._compressor.wording))
        return []
