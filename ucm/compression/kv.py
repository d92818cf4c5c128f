"""One sequence's compressed KV. It runs attention, and compresses at the end of the passes that call for it."""

import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from ucm.attention.compressed import budgets
from ucm.attention.compressed.entries import Entries
from ucm.attention.compressed.layer import Layer
from ucm.attention.plain import LayerTraits
from ucm.attention.prompt_kv import Gather, one_rank
from ucm.attention.scorers.kvzip import KVzip
from ucm.attention.scorers.sage_kv import SageKV
from ucm.base.quantize import FORMATS
from ucm.compression.cap import Cap
from ucm.compression.settings import Compress

ENTROPY_QUERIES = 32

_MASK_CELLS = 1 << 23  # at once; a whole mask would grow with the square of a prompt
_UNQUANTIZED_TOKENS = 128  # gather in the tail before they are quantized

Watcher = Callable[[int, Entries, torch.Tensor, torch.Tensor], None]  # the layer, its entries, queries and output


class CompressedKV:
    """A pass calls `attend` for each layer in turn. Scores are worked out there, while the queries are at hand."""

    def __init__(self, compress: Compress, traits: Sequence[LayerTraits], device: torch.device) -> None:
        self.layers = [Layer(each, FORMATS.get(compress.quantize or ""), device) for each in traits]
        self.seen_tokens = 0
        self.context_tokens = 0  # the ratio and the format apply once this many have been seen
        self.replayed: range | None = None  # while it is set, passes repeat these tokens for kvzip, and leave no KV
        self.watcher: Watcher | None = None
        self.before_loss: Callable[[], None] | None = None  # called once, while the tails still hold exact KV
        self._compress = compress
        self._scorer = compress.scorer
        self._cap = Cap(compress, traits) if compress.is_capped else None
        self._budget: float | None = None  # for the end of this pass
        self._is_capping = False
        self._spreads: list[float] = []

    @property
    def held_bytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for layer in self.layers for tensor in layer.tensors().values())

    def pass_tokens(self) -> int:
        """The most that the next pass should have."""
        to_context_end = max(0, self.context_tokens - self.seen_tokens) or sys.maxsize
        return max(1, min(self._room_tokens(), to_context_end, self._compress.prefill_block or sys.maxsize))

    def attend(self, number: int, queries: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` is [query_heads, tokens, key_dim], and `rows` the new KV, [heads, tokens, key_dim + value_dim]."""
        layer, count = self.layers[number], rows.shape[1]
        if not number:
            self._plan_pass(count)
        before = layer.tensors() if self.replayed else None
        layer.append(rows, self.seen_tokens)
        entries, queries = layer.entries(self.seen_tokens + count, scale), torch.unflatten(queries, 0, (len(rows), -1))
        output = entries.beside_sink(_attention(layer, entries, queries), queries)
        if self.watcher and not self.replayed:
            self.watcher(number, entries, queries, output)
        if before and self.replayed and isinstance(self._scorer, KVzip):
            layer.restore(before)
            self._scorer.observe_replay(layer, entries, queries, self.replayed)
        else:
            self._observe(layer, entries, queries)
            if number == len(self.layers) - 1:
                self._end_pass(count)
        return output.flatten(0, 1)

    def end_replays(self, gather: Gather = one_rank) -> None:
        assert isinstance(self._scorer, KVzip)
        self._scorer.end_replays(self.layers, gather)
        self.replayed, self._budget = None, self.context_tokens * (1 - self._compress.removed_share)
        for layer in self.layers:
            self._score(layer, layer.entries(self.seen_tokens, 1), layer.tail)
        self._settle()

    def tensors(self) -> dict[str, torch.Tensor]:
        """A snapshot."""
        return {f"{n} {name}": each for n, layer in enumerate(self.layers) for name, each in layer.tensors().items()}

    def restore(self, named: dict[str, torch.Tensor], seen_tokens: int) -> None:
        by_layer: list[dict[str, torch.Tensor]] = [{} for _ in self.layers]
        for full_name, tensor in named.items():
            number, _, name = full_name.partition(" ")
            by_layer[int(number)][name] = tensor
        for layer, own in zip(self.layers, by_layer, strict=True):
            layer.restore(own)
        self.seen_tokens = seen_tokens

    def _held_tokens(self) -> float:
        return sum(layer.entry_count for layer in self.layers) / sum(len(layer.counts) for layer in self.layers)

    def _entry_bytes(self) -> int:
        if not self._compress.max_bytes:
            return 0
        unsized = (tensor for layer in self.layers for tensor in [*layer.state.values(), layer.notes.get("score")])
        return self.held_bytes - sum(tensor.nbytes for tensor in unsized if tensor is not None)

    def _room_tokens(self) -> int:
        return self._cap.room_tokens(self._held_tokens(), self._entry_bytes()) if self._cap else sys.maxsize

    def _plan_pass(self, count: int) -> None:
        compress, end, budget = self._compress, self.seen_tokens + count, math.inf
        if compress.removed_share and not self.replayed and end <= self.context_tokens:
            budget = self.context_tokens * (1 - compress.removed_share)
            is_over = bool(compress.prefill_block) and self._held_tokens() + count > budget
            is_all_protected = self.context_tokens <= self._scorer.sinks + self._scorer.recent
            if isinstance(self._scorer, KVzip) or is_all_protected or not (is_over or end == self.context_tokens):
                budget = math.inf
        self._is_capping = count >= self._room_tokens()
        if self._cap and self._is_capping:
            budget = min(budget, self._cap.budget)
        self._budget = budget if budget < math.inf else None

    def _observe(self, layer: Layer, entries: Entries, queries: torch.Tensor) -> None:
        self._scorer.observe(layer, entries, queries)
        is_last_choice = not self._cap and (entries.end >= self.context_tokens or not self._compress.prefill_block)
        if (earlier := layer.state.pop("queries", None)) is not None:
            queries = torch.cat([earlier, queries], 2)
        if self._budget is not None:
            self._score(layer, entries, queries)
        if not is_last_choice and (count := self._scorer.buffered_queries()):
            layer.state["queries"] = queries[:, :, -count:].clone(memory_format=torch.contiguous_format)
        if self._compress.layers == "entropy" and (self._budget or entries.end == self.context_tokens):
            entropy = torch.special.entr(entries.attention(queries[:, :, -ENTROPY_QUERIES:]).mean(2)).sum(-1)
            self._spreads.append(float(entropy.exp().mean()))

    def _score(self, layer: Layer, entries: Entries, queries: torch.Tensor) -> None:
        budget = budgets.whole(self._budget or 0)
        scores = self._scorer.score(layer, entries, queries, budget)
        layer.notes["score"] = self._scorer.ranked(scores, entries, budget, is_decoding=self._cap is not None)

    def _end_pass(self, count: int) -> None:
        self.seen_tokens += count
        compress, ends_context = self._compress, self.seen_tokens == self.context_tokens
        if isinstance(self._scorer, KVzip) and compress.removed_share and self.seen_tokens <= self.context_tokens:
            return  # it waits for the replays
        is_tail_due = ends_context or self.layers[0].tail.shape[1] >= _UNQUANTIZED_TOKENS
        if self._budget is not None or (compress.quantize and is_tail_due):
            self._settle()
        elif isinstance(self._scorer, SageKV) and not compress.quantize:
            self._slide(self._scorer)

    def _slide(self, scorer: SageKV) -> None:
        for layer in self.layers:
            scorer.slide(layer, self.seen_tokens)

    def _settle(self) -> None:
        if before_loss := self.before_loss:
            self.before_loss = None
            before_loss()
        if self._budget is None:
            if isinstance(self._scorer, SageKV):
                self._slide(self._scorer)
            for layer in self.layers:
                layer.settle()
            return
        self._keep(budget := self._budget)
        # Padding and the scales of thinned-out runs take bytes that a budget in tokens does not foresee.
        while self._cap and self._is_capping and budget > 1 and self._entry_bytes() > self._cap.settled_bytes:
            self._keep(budget := 0.9 * min(budget, self._held_tokens()))
        for layer in self.layers:
            del layer.notes["score"]
        self._spreads = []

    def _keep(self, budget: float) -> None:
        scores = [layer.notes["score"].masked_fill(layer.positions < 0, -math.inf) for layer in self.layers]
        kept = budgets.choose(scores, budget, self._compress.head_floor, self._compress.layer_budgets, self._spreads)
        for layer, own in zip(self.layers, kept, strict=True):
            layer.settle(own)


def _attention(layer: Layer, entries: Entries, queries: torch.Tensor) -> torch.Tensor:
    """[heads, group, tokens, value_dim]"""
    (heads, group, count, _), width, scale = queries.shape, entries.positions.shape[1], entries.scale
    is_masked = layer.is_ragged or entries.end > (layer.traits.window_tokens or sys.maxsize)
    keys, values = (each[:, None].to(queries.dtype) for each in (entries.keys, entries.values))
    if count == 1:  # the group's queries then read each key once
        mask = entries.visible(entries.end - 1, entries.end) if is_masked else None
        return scaled_dot_product_attention(queries.transpose(1, 2), keys, values, mask, scale=scale).transpose(1, 2)
    keys, values = (each.expand(-1, group, -1, -1) for each in (keys, values))
    if count == width and not is_masked:
        return scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
    outputs, stop = [], entries.end - count
    for some in torch.split(queries, max(16, _MASK_CELLS // (heads * width)), 2):
        start, stop = stop, stop + some.shape[2]
        seen = slice(width - (entries.end - stop))
        mask = entries._replace(positions=entries.positions[:, seen]).visible(start, stop)
        outputs.append(scaled_dot_product_attention(some, keys[:, :, seen], values[:, :, seen], mask, scale=scale))
    return torch.cat(outputs, 2)
