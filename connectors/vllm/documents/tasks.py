"""What a worker computes for documents. Each task yields its passes one by one, and gets their hidden states."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ucm.attention.prompt_kv import PagedKV, RowsKV
from ucm.attention.readings import Reading
from ucm.attention.scorers.kvzip import KVzip, Wording
from ucm.base.spec import KVSpec
from ucm.compression import Compress
from ucm.compression.comparison import COMPARED_TOKENS, Comparison
from ucm.compression.kv import CompressedKV
from ucm.connectors import wording
from ucm.connectors.vllm import pages
from ucm.connectors.vllm.documents import probes
from ucm.connectors.vllm.documents.features import Features, refusal
from ucm.connectors.vllm.documents.tapped import TappedModel
from ucm.connectors.vllm.keys import model_name
from ucm.connectors.vllm.messages import (
    CompressContext,
    Control,
    ControlResult,
    DocumentTraits,
    LoadJob,
    Rebuilt,
    StoreChunks,
)
from ucm.reuse.chunks import Chunks
from ucm.reuse.passes import Fill, Pass
from ucm.reuse.plan import Engine, Plan
from ucm.reuse.stitch import place_in_pages
from ucm.store.load import Load
from ucm.store.store import Store

_CHUNK_BLOCK_TOKENS = 16
_PLACED_AT_ONCE = 1024  # tokens
_LEAST_REPLAY_TOKENS = 16
_SPARE_COPIES = 2  # of a document's KV, that must fit beside vLLM's own memory

_Result = TypeVar("_Result")
Task = Generator[Reading | None, torch.Tensor, _Result]  # None asks for a later step, with no pass


class TaskError(Exception):
    """All ranks raise it together."""


class Tasks:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        store: Store,
        codec: str | None,
        features: Features,
        model: TappedModel,
        tensors: dict[str, torch.Tensor],
    ) -> None:
        """`tensors` are vLLM's pages, in the order of the model's layers."""
        self.pass_tokens = int(config.scheduler_config.max_num_batched_tokens)  # vLLM has left room for no more
        self._config, self._cache, self._store, self._codec = config, cache, store, codec
        self._reuse = features.reuse
        self.model, self._ranks = model, model.ranks
        self._tensors, self._pages = tensors, list(tensors.values())
        self._device = self._pages[0].device
        self._page_tokens = int(cache.kv_cache_groups[0].kv_cache_spec.block_size)
        self._positions = min(map(len, probes.rotary_tables(model)), default=1)
        self._traits = probes.read_traits(model, self._pages, self._positions)
        named = config.model_config
        self._tokenizer = wording.own_tokenizer(named.tokenizer, named.get_vocab_size(), named.tokenizer_revision)
        self._lead_in = wording.lead_in(self._tokenizer)
        self._spec = self._chunk_spec()
        self._wording = Wording()
        if features.compress:
            self._prepare_compression(features.compress)

    def describe(self) -> DocumentTraits:
        added = self._tokenizer.added_tokens_decoder.items() if self._tokenizer else ()
        special = frozenset(token_id for token_id, token in added if token.special)
        return DocumentTraits(self._spec, self._lead_in, special, self._positions)

    def rebuild(self, job: LoadJob, prefix_loads: list[Load]) -> Task[Rebuilt]:
        """Fills a request's pages up to the end of its last chunk. What does not arrive is computed."""
        assert job.rebuild is not None and self._reuse is not None
        tokens, page_table, start_token, found, scope = job.rebuild
        while not self._ranks.agree(all(load.done() for load in prefix_loads)):
            yield None
        (prefix_blocks,) = self._ranks.least(min((load.wait() for load in prefix_loads), default=0))
        end, chunks = found[-1].stop, self._chunks(scope)
        kv = PagedKV(self._pages, self._traits, self._kernel_pages(page_table), end, len(tokens))
        are_placed = self._ranks.least(*(place_in_pages(chunks, each, kv, _PLACED_AT_ONCE) for each in found))
        placed = [each for each, is_placed in zip(found, are_placed, strict=True) if is_placed]
        loaded_tokens, engine = prefix_blocks * self._page_tokens, Engine(self.pass_tokens, self._ranks.gather, end)
        token_ids = torch.tensor(tokens, device=self._device)
        for each in Plan(self._reuse, kv, placed, start_token + loaded_tokens, len(tokens) - end, engine).passes():
            yield _reading(each, token_ids)
        return Rebuilt(loaded_tokens, sum(each.stop - each.start for each in placed), len(found) - len(placed))

    def store_chunks(self, chore: StoreChunks) -> Task[int]:
        """Returns how many were new."""
        chunks, stored = self._chunks(chore.scope), 0
        for document in chore.documents:
            if self._ranks.agree(chunks.has(document)):
                continue
            token_ids = torch.tensor([*self._lead_in, *document], device=self._device)
            self._check_room(len(token_ids))
            kv = RowsKV.empty(self._traits, len(token_ids), self._device)
            for positions in torch.split(torch.arange(len(token_ids), device=self._device), self.pass_tokens):
                yield _reading(Fill(kv, positions), token_ids)
            self._expect(chunks.save(document, kv.rows), "the store did not take it")
            stored += 1
        return stored

    def compress(self, chore: CompressContext) -> Task[int]:
        """Stores what stays as ordinary pages. vLLM counts positions by pages, so the keys are turned back by as many
        positions as have gone, which keeps every distance to the tokens that follow."""
        kv = yield from self._compressed(chore)
        blocks = len(chore.keys)
        table, positions = self._kernel_pages(range(blocks)), torch.arange(chore.kept_tokens, device=self._device)
        scratch = {name: torch.empty_like(tensor[: len(table)]) for name, tensor in self._tensors.items()}
        paged = PagedKV(list(scratch.values()), self._traits, table, len(positions), len(positions))
        for number, layer in enumerate(kv.layers):
            entries = layer.entries(kv.seen_tokens, 1)
            rows = torch.cat([entries.keys, entries.values], -1)
            layer.traits.turn_keys(rows, chore.kept_tokens - len(chore.context))
            paged.put(number, positions, rows)
        described = pages.describe(self._config, replace(self._cache, num_blocks=blocks), scratch, self._codec)
        own = described if pages.is_writer(self._cache) else []
        saves = [self._store.attach(each.spec, each.pages).save(chore.keys, range(blocks)) for each in own]
        self._expect(min((save.wait() for save in saves), default=blocks) == blocks, "the store did not take it")
        return 1

    def control(self, chore: Control) -> Task[ControlResult]:
        """The stored pages do not say which tokens they kept, so the context is compressed once more."""
        context, behind = chore.compression.context, [*chore.question, *chore.answer[:-1]]
        self._check_room(len(context) + len(behind))
        count = min(COMPARED_TOKENS, len(behind), self.pass_tokens)
        judged = min(count, len(chore.answer))
        kv = yield from self._compressed(chore.compression)
        comparison = Comparison(kv)
        own = self.model.likeliest((yield from self._feed(kv, behind))[-judged:])
        control = CompressedKV(Compress(), self._traits, self._device)
        yield from self._feed(control, [*context, *behind[:-count]])
        comparison.watch_control(control)
        theirs = self.model.likeliest((yield from self._feed(control, behind[-count:]))[-judged:])
        agreement = sum(one == other for one, other in zip(own, theirs, strict=True)) / judged
        exact_answer = yield from self._answer_exactly(chore)
        return ControlResult(comparison.errors, comparison.evicted_attention, agreement, exact_answer)

    def _answer_exactly(self, chore: Control) -> Task[list[int]]:
        kv, unread = CompressedKV(Compress(), self._traits, self._device), [*chore.compression.context, *chore.question]
        answer: list[int] = []
        while len(answer) < chore.exact_answer_tokens and not chore.end_tokens.intersection(answer[-1:]):
            answer += (unread := self.model.likeliest((yield from self._feed(kv, unread))[-1:]))
        return answer

    def _compressed(self, chore: CompressContext) -> Task[CompressedKV]:
        context, setting = chore.context, chore.setting
        self._check_room(len(context))
        setting = replace(setting, ratio=1 - chore.kept_tokens / len(context), heads="uniform", layers="uniform")
        kv = CompressedKV(setting, self._traits, self._device)
        kv.context_tokens, replays = len(context), []
        if isinstance(scorer := setting.scorer, KVzip):
            room = min(self.pass_tokens, self._positions - len(context)) - self._wording.most_tokens
            self._expect(room >= _LEAST_REPLAY_TOKENS, "the model has no positions left to repeat it")
            replays = list(replace(scorer, chunk_tokens=min(room, scorer.chunk_tokens)).replays(context, self._wording))
        yield from self._feed(kv, context)
        for chunk, replay in replays:
            kv.replayed = chunk
            yield Reading.of(replay, kv.seen_tokens, kv.attend, self._device)
        if replays:
            kv.end_replays(self._ranks.gather)
        is_even = all(set(layer.counts) == {chore.kept_tokens} and not layer.tail.numel() for layer in kv.layers)
        self._expect(is_even, f"{setting.method} did not keep {chore.kept_tokens} entries in every head")
        return kv

    def _feed(self, kv: CompressedKV, tokens: Sequence[int]) -> Task[torch.Tensor]:
        """Returns the last pass's hidden states. That pass is a full one, since some scorers need its queries."""
        hidden = torch.empty(0)
        while tokens:
            count = min(len(tokens) % self.pass_tokens or self.pass_tokens, kv.pass_tokens())
            hidden = yield Reading.of(tokens[:count], kv.seen_tokens, kv.attend, self._device)
            tokens = tokens[count:]
        return hidden

    def _prepare_compression(self, setting: Compress) -> None:
        if reason := next(filter(None, map(setting.scorer.why_unfit, self._traits)), None):
            raise refusal(f"{setting.method} does not fit it, since {reason}")
        if isinstance(setting.scorer, KVzip):
            self._wording = wording.kvzip_wording(self._tokenizer)
            if self.pass_tokens < (least := self._wording.most_tokens + _LEAST_REPLAY_TOKENS):
                raise refusal(f"kvzip needs --max-num-batched-tokens {least} or more")

    def _chunk_spec(self) -> KVSpec:
        layer, parallel = self._traits[0], self._config.parallel_config
        return KVSpec(
            model_name(self._config.model_config),
            *(len(self._traits), layer.kv_heads, layer.key_dim, layer.dtype, _CHUNK_BLOCK_TOKENS),
            value_dim=layer.value_dim,
            codec=self._codec,
            tp_rank=self._ranks.own,
            tp_size=parallel.tensor_parallel_size,
        )

    def _kernel_pages(self, blocks: Sequence[int]) -> list[int]:
        """One of vLLM's blocks may be several of the kernel's."""
        each = self._page_tokens // self._pages[0].shape[2]
        return [block * each + part for block in blocks for part in range(each)]

    def _chunks(self, scope: bytes) -> Chunks:
        return Chunks(self._store, self._spec, scope, self._lead_in)

    def _check_room(self, tokens: int) -> None:
        """Beforehand, since a rank that ran out in a pass would leave the others waiting."""
        if self._device.type != "cpu":
            memory, needed = torch.accelerator, _SPARE_COPIES * tokens * sum(each.token_bytes for each in self._traits)
            free = memory.get_memory_info()[0] + memory.memory_reserved() - memory.memory_allocated()
            self._expect(free >= needed, f"it needs {needed >> 20} MiB beside vLLM's: lower --gpu-memory-utilization")

    def _expect(self, is_true: bool, problem: str) -> None:
        if not self._ranks.agree(is_true):
            raise TaskError(problem)


def _reading(one: Pass, token_ids: torch.Tensor) -> Reading:
    return Reading(token_ids[one.positions], one.attend, lambda: one.positions)
