"""Runs a transformers model on top of a store."""

import collections
import contextlib
import copy
import itertools
import operator
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
import torch

from ucm.attention.plain import LayerTraits
from ucm.base import checks
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.base.keys import label_bytes, pack_tokens
from ucm.base.spec import KVSpec
from ucm.compression import Compress, Guard
from ucm.connectors.hf import generation
from ucm.connectors.hf.beams import search_beams
from ucm.connectors.hf.buffers import Allocator
from ucm.connectors.hf.compressed import CompressedCache
from ucm.connectors.hf.compressor import Compressor
from ucm.connectors.hf.decoders.compressing import CompressingDecoder, SampledDecoder
from ucm.connectors.hf.decoders.drafting import DraftingDecoder
from ucm.connectors.hf.decoders.exact import ExactDecoder
from ucm.connectors.hf.decoders.sparse import SparseDecoder
from ucm.connectors.hf.generation import Decoder, Prompt, Result
from ucm.connectors.hf.layout import KVLayout
from ucm.connectors.hf.model import Model, Sighting
from ucm.connectors.hf.narrowing import check_can_reuse
from ucm.connectors.hf.options import check_options
from ucm.connectors.hf.rating import rate_compressed, rate_exactly, rate_sparsely
from ucm.connectors.hf.request import Request
from ucm.connectors.hf.reuse import store_chunks
from ucm.connectors.hf.sampling import Sampler
from ucm.connectors.hf.sequence import Context
from ucm.connectors.hf.traits import check_plain, read_traits
from ucm.connectors.hf.user_cache import UCMCache
from ucm.connectors.hf.watch import Watch
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.sparse.offload import check_room
from ucm.sparse.plan import stays_dense
from ucm.speculation import PMRTree
from ucm.store.cost import CostModel
from ucm.store.store import Store

Tokens = Generator[tuple[int, int], None, None]  # each with its row


class Runner:
    """Generates with a causal LM, loading every stored prefix and saving every new one.

    Making one hashes the model's weights, so keep it. A prompt is a list of token ids, or a list of such parts
    whose last is the question. Decoding follows the model's generation config, and a call's options over that.
    """

    def __init__(
        self,
        model: Any,
        store: Store,
        *,
        block_tokens: int = 16,
        compress: Compress | None = None,
        guard: Guard | None = None,
        sparse: Sparse | None = None,
        reuse: ChunkReuse | None = None,
        draft: PMRTree | None = None,
    ) -> None:
        if not hasattr(store, "attach"):
            raise InvalidArgumentError(f"store must come from ucm.open(), not be a {type(store).__name__}")
        self.wrapped = Model(model, block_tokens)
        self._store = store
        self._allocator = Allocator()
        layout = self.wrapped.latest_layout
        self._cost = CostModel(layout.spec.block_tokens, store.runtime.settings.load_when)
        dtypes = [layer.dtype for layer in layout.layers] + [state.dtype for state in layout.states]
        empty = [
            torch.empty(0, *layout.spec.page_shape(n), dtype=dtype, device=layout.device)
            for n, dtype in enumerate(dtypes)
        ]
        store.attach(layout.spec, empty)  # refuses now a store that could not hold this model's blocks
        self._traits: list[tuple[KVLayout, list[LayerTraits]]] = []  # at most one; copies of the runner share it
        self._set_options(layout, compress, guard, sparse, reuse, draft)

    def with_options(
        self,
        *,
        compress: Compress | None = None,
        guard: Guard | None = None,
        sparse: Sparse | None = None,
        reuse: ChunkReuse | None = None,
        draft: PMRTree | None = None,
    ) -> "Runner":
        """Another runner of the same model and store, without hashing the weights again."""
        other = copy.copy(self)
        other._set_options(self.wrapped.layout(), compress, guard, sparse, reuse, draft)  # noqa: SLF001
        return other

    @property
    def spec(self) -> KVSpec:
        return self.wrapped.layout().spec

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        on_token: Callable[[int], object] | None = None,
        **options: Any,
    ) -> Result:
        """`options` are those of transformers' `generate`, a `seed`, and the `salt` that keeps tenants apart."""
        if on_token is None:
            return self.generate_batch([prompt], max_new_tokens, **options)[0]
        results, tokens = self.start_generation([prompt], max_new_tokens, **options)
        with contextlib.closing(tokens):
            for _, token in tokens:
                try:
                    on_token(token)
                except BaseException as error:
                    tokens.throw(error)  # or the loop would take it for an early stop
        return results[0]

    def generate_batch(self, prompts: Sequence[Any], max_new_tokens: int | None = None, **options: Any) -> list[Result]:
        if not isinstance(prompts, Sequence) and not hasattr(prompts, "shape"):
            raise InvalidArgumentError(f"prompts must be a list, not {type(prompts).__name__}")
        started_at, request = time.perf_counter(), Request(self.wrapped, max_new_tokens, options)
        if not (parts := self._prompts(prompts, request)):
            return []
        if request.beams > 1:
            return [self._search_beams(prompt, request, started_at) for prompt in parts]
        count = request.sequences
        rows = [prompt for prompt in parts for _ in range(count)]
        results, tokens = self._start(rows, request, started_at, pauses=request.runs_callers_code)
        collections.deque(tokens, maxlen=0)
        for first in range(0, len(rows), count) if count > 1 else ():
            results[first].sequences = [result.tokens for result in results[first : first + count]]
        return results[::count]

    def stream(self, prompt: Any, max_new_tokens: int | None = None, **options: Any) -> Generator[int, None, None]:
        """Yields each token as it is made. Stopping early still saves what was computed."""
        _, tokens = self.start_generation([prompt], max_new_tokens, **options)

        def only_tokens() -> Generator[int, None, None]:
            with contextlib.closing(tokens):
                yield from (token for _, token in tokens)

        return only_tokens()

    def log_probs(self, prompt: Any, *, salt: str | bytes | None = None) -> Result:
        """Rates the last part behind the others: `log_probs` has one for each of its tokens but the first."""
        *parts, scored = self._parts(prompt)
        self.wrapped.check_tokens(tokens := [*itertools.chain(*parts), *scored], 0)
        context = self._context(salt, len(tokens))
        if compressor := self._compressor(context.layout, len(tokens)):
            return rate_compressed(context, compressor, parts, scored)
        head = [*parts, scored[:1]]
        if decoder := self._sparse_decoder(context, head, Sampler(), max(0, len(scored) - 1)):
            return rate_sparsely(decoder, scored)
        return rate_exactly(context, parts, scored)

    def store_chunks(self, chunks: Any, *, salt: str | bytes | None = None) -> int:
        """Readies lists of token ids for chunk reuse. Returns the count of tokens that had to be computed."""
        if not self.reuse:
            raise InvalidArgumentError("only a runner that was given `reuse` stores chunks")
        parts = [part for part in self._rows(chunks) if part]
        for part in parts:
            self.wrapped.check_tokens(part, 0)
        return store_chunks(self._context(salt, max(map(len, parts), default=0)), parts)

    def cache(
        self, input_ids: Any, attention_mask: Any = None, *, salt: str | bytes | None = None, question_tokens: int = 1
    ) -> UCMCache | CompressedCache:
        """A cache for your own `model.generate` with these same inputs. A batch is padded on the left.

        A runner that compresses takes one row, and reads and compresses all but its last `question_tokens` now.
        """
        if self.sparse or self.reuse or self._draft:
            feature = "sparse attention" if self.sparse else "chunk reuse" if self.reuse else "drafting"
            raise InvalidArgumentError(f"{feature} needs the runner's own loop: use generate() or stream()")
        rows = self._rows(input_ids)
        masks = [[1] * len(row) for row in rows] if attention_mask is None else _mask_rows(attention_mask)
        if {len(row) for row in rows + masks} != {len(rows[0])} or len(masks) != len(rows):
            raise InvalidArgumentError("input_ids and attention_mask must be one rectangle, of the same shape")
        if any(mask != sorted(mask) for mask in masks) or not any(mask[0] for mask in masks if mask):
            raise InvalidArgumentError("pad on the left, and only to the longest row (padding_side='left')")
        prompts = [row[mask.count(0) :] for row, mask in zip(rows, masks, strict=True)]
        for prompt in prompts:
            self.wrapped.check_tokens(prompt, 1)
        context = self._context(salt, len(rows[0]))
        if len(set(map(len, prompts))) > 1 and not (context.layout.ignores_padding or context.watch.reason):
            raise UnsupportedModelError("padding changes this model's KV; give it rows of equal length")
        if not (compressor := self._compressor(context.layout, len(prompts[0]))):
            return UCMCache(context, [[prompt] for prompt in prompts])
        if len(prompts) > 1:
            raise InvalidArgumentError("a compressed cache takes one row")
        question_tokens = checks.whole_number("question_tokens", question_tokens, 1, len(prompts[0]))
        with CompressedCache(context, compressor) as cache:
            if context_tokens := prompts[0][:-question_tokens]:
                cache.read_context([context_tokens], needs_logits=False)
        cache.hand_over(context_tokens)
        return cache

    def start_generation(
        self, prompts: Sequence[Any], max_new_tokens: int | None, **options: Any
    ) -> tuple[list[Result], Tokens]:
        """The results, which fill as the generator yields (row, token)."""
        started_at, request = time.perf_counter(), Request(self.wrapped, max_new_tokens, options)
        if request.beams > 1 or request.sequences > 1:
            raise InvalidArgumentError(
                "beams and several sequences are not streamed: give num_beams=1 and num_return_sequences=1, or call "
                "generate() with no on_token"
            )
        return self._start(self._prompts(prompts, request), request, started_at, pauses=True)

    def _prompts(self, prompts: Sequence[Any], request: Request) -> list[Prompt]:
        parts = [self._parts(prompt) for prompt in prompts]
        for prompt in parts:
            self.wrapped.check_tokens(list(itertools.chain(*prompt)), request.max_new_tokens)
        return parts

    def _start(
        self, prompts: list[Prompt], request: Request, started_at: float, pauses: bool
    ) -> tuple[list[Result], Tokens]:
        """`pauses` says that the caller's code runs between tokens."""
        new_tokens = request.max_new_tokens
        lengths = [sum(map(len, prompt)) + new_tokens for prompt in prompts]
        self._check_fits(max(lengths))
        samplers, results = request.samplers(prompts), [Result() for _ in prompts]

        def run(rows: slice, look: tuple[KVLayout, Sighting] | None, started_at: float) -> Tokens:
            context = self._context(request.salt, max(lengths[rows]), look)
            context.watch.has_paused = pauses
            decoder = self._decoder(context, prompts[rows], samplers[rows], new_tokens)
            return generation.generate(decoder, context.watch, results[rows], samplers[rows], started_at)

        def run_all() -> Tokens:
            # The model is looked at only now, since it may have changed since a stream was made.
            layout, seen = look = self.wrapped.look()
            is_plain = not (self._compress or self.sparse or seen.obstacle)
            if len(prompts) == 1 or (is_plain and self.wrapped.can_pad(layout, max(lengths))):
                yield from run(slice(None), look, started_at)
                return
            for row in range(len(prompts)):
                with contextlib.closing(run(slice(row, row + 1), None, time.perf_counter())) as tokens:
                    yield from ((row, token) for _, token in tokens)

        return results, run_all()

    def _search_beams(self, prompt: Prompt, request: Request, started_at: float) -> Result:
        if self.sparse or self.reuse or self._compressor(self.wrapped.latest_layout, 0):
            raise InvalidArgumentError(
                "beams need exact KV: give num_beams=1, or use runner.with_options(), which has no lossy feature"
            )
        request.prepare(prompt)  # refuses bad settings before any work
        if not request.max_new_tokens:
            return Result()
        return search_beams(self._context(request.salt, sum(map(len, prompt))), request, prompt, started_at)

    def _check_fits(self, tokens: int) -> None:
        """A stream is refused when it is made, not at its first token."""
        layout = self.wrapped.latest_layout
        self._compressor(layout, tokens)
        if self.reuse:
            self.wrapped.check_fixed_rotation("chunk reuse", tokens)
        if self.sparse and not stays_dense(self.sparse, self._read_traits(), tokens):
            self.wrapped.check_fixed_rotation("sparse attention", tokens)
            check_room(self._store, layout.spec, tokens)

    def _decoder(self, context: Context, prompts: list[Prompt], samplers: list[Sampler], new_tokens: int) -> Decoder:
        if decoder := self._sparse_decoder(context, prompts[0], samplers[0], new_tokens):
            return decoder
        if not (compressor := self._compressor(context.layout, sum(map(len, prompts[0])) + new_tokens)):
            return self._dense_decoder(context, prompts, samplers, new_tokens)
        if not (self._guard and self._guard.takes_sample()):
            return CompressingDecoder(context, compressor, prompts[0], samplers[0])
        return SampledDecoder(context, compressor, prompts[0], samplers[0], self._guard, new_tokens)

    def _dense_decoder(
        self, context: Context, prompts: list[Prompt], samplers: list[Sampler], new_tokens: int
    ) -> Decoder:
        # Past that limit the rotation depends on the length of the pass, which a draft would change.
        if (
            self._draft
            and max(sum(map(len, prompt)) for prompt in prompts) + new_tokens <= self.wrapped.reusable_tokens
        ):
            traits = self._read_traits(context.layout) if self._drafts_trees else None
            if traits or len(prompts) == 1:
                return DraftingDecoder(context, prompts, samplers, new_tokens, self._draft, traits)
        return ExactDecoder(context, prompts, samplers, new_tokens)

    def _sparse_decoder(
        self, context: Context, prompt: Prompt, sampler: Sampler, new_tokens: int
    ) -> SparseDecoder | None:
        tokens = sum(map(len, prompt)) + new_tokens
        if not self.sparse or stays_dense(self.sparse, traits := self._read_traits(context.layout), tokens):
            return None
        self.wrapped.check_fixed_rotation("sparse attention", tokens)
        return SparseDecoder(context, self.sparse, traits, prompt, sampler, new_tokens, self._sparse_requests)

    def _set_options(
        self,
        layout: KVLayout,
        compress: Compress | None,
        guard: Guard | None,
        sparse: Sparse | None,
        reuse: ChunkReuse | None,
        draft: PMRTree | None,
    ) -> None:
        """Refuses now what cannot work on this model."""
        check_options(compress, guard, sparse, reuse, draft)
        if draft and layout.states:
            name = type(self.wrapped.module).__name__
            raise UnsupportedModelError(f"a wrong draft would stay in the recurrent state of {name}: leave out `draft`")
        if sparse:
            check_plain(self.wrapped, self._read_traits(layout), "sparse attention")
            sparse.dense_among(len(self._read_traits(layout)))
        if reuse:
            check_plain(self.wrapped, self._read_traits(layout), "chunk reuse")
            check_can_reuse(self.wrapped, self._read_traits(layout))
        self._compress, self._guard, self.sparse, self.reuse, self._draft = compress, None, sparse, reuse, draft
        self._sparse_requests: set[object] = set()
        self._compressor(layout, 0)
        if guard and compress:
            guard.watch(compress)
        self._guard, self._drafts_trees = guard, False
        if draft:
            self._store.runtime.on_erasure(draft.erase_owner)
        with contextlib.suppress(UnsupportedModelError):  # chains need no more than the model's own attention
            if draft:
                check_plain(self.wrapped, self._read_traits(layout), "a tree of drafts")
                self._drafts_trees = True

    def _compressor(self, layout: KVLayout, tokens: int) -> Compressor | None:
        """For a sequence of this length. None if it is to be exact."""
        setting = self._guard.current_setting if self._guard else self._compress
        if not setting or setting.changes_nothing:
            return None
        self.wrapped.check_fixed_rotation("compression", tokens)
        return Compressor.of(setting, self.wrapped, self._read_traits(layout))

    def _read_traits(self, layout: KVLayout | None = None) -> list[LayerTraits]:
        layout = layout or self.wrapped.latest_layout
        if not (known := [traits for its_layout, traits in self._traits if its_layout is layout]):
            self._traits[:] = [(layout, traits := read_traits(self.wrapped, layout))]
            return traits
        return known[0]

    def _context(self, salt: str | bytes | None, tokens: int, look: tuple[KVLayout, Sighting] | None = None) -> Context:
        """For sequences of up to this length."""
        if self.reuse:
            self.wrapped.check_fixed_rotation("chunk reuse", tokens)
        layout, seen = look or self.wrapped.look()
        watch = Watch(self.wrapped, seen, self._store.runtime.tiers.counters)
        reuse = (self.reuse, self._read_traits(layout)) if self.reuse else None
        shared = self.wrapped, layout, watch, self._store, self._allocator, self._cost
        return Context(*shared, label_bytes("salt", salt), reuse)

    def _parts(self, prompt: Any) -> Prompt:
        """Its length is checked before any copy of it is made."""
        parts = _split(prompt)
        self._check_length(sum(map(operator.length_hint, parts)))
        return _unpacked(parts)

    def _rows(self, rows: Any) -> Prompt:
        """Each stands alone."""
        parts = _split(rows)
        self._check_length(max(map(operator.length_hint, parts)))
        return _unpacked(parts)

    def _check_length(self, tokens: int) -> None:
        is_bounded = self._compress and self._compress.is_capped  # a cap is for streams of any length
        if tokens > (limit := self.wrapped.most_prompt_tokens) and not is_bounded:
            raise InvalidArgumentError(
                f"the prompt has {tokens:,} tokens, far past the model's positions; it may have {limit:,}"
            )


def _split(prompt: Any) -> list[Any]:
    if hasattr(prompt, "ndim"):
        return list(prompt) if prompt.ndim > 1 and len(prompt) else [prompt]
    first: Any = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    is_nested = isinstance(first, list | tuple | range) or np.ndim(first) > 0
    return list(prompt) if is_nested else [prompt]


def _unpacked(parts: list[Any]) -> Prompt:
    return [np.frombuffer(pack_tokens(part), np.uint32).tolist() for part in parts]


def _mask_rows(attention_mask: Any) -> list[list[int]]:
    try:
        return _unpacked(_split(torch.as_tensor(attention_mask).bool().long()))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"attention_mask must be a rectangle of zeros and ones: {error}") from error
