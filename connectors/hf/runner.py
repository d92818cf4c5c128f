"""Runs a transformers model on top of a store."""

import collections
import contextlib
import copy
import itertools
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
from ucm.connectors.hf.buffers import Allocator
from ucm.connectors.hf.cache import UCMCache
from ucm.connectors.hf.compressed import CompressedCache
from ucm.connectors.hf.compressor import Compressor
from ucm.connectors.hf.decoders.compressing import CompressingDecoder, SampledDecoder
from ucm.connectors.hf.decoders.drafting import DraftingDecoder
from ucm.connectors.hf.decoders.exact import ExactDecoder
from ucm.connectors.hf.decoders.sparse import SparseDecoder
from ucm.connectors.hf.generation import Decoder, Prompt, Result
from ucm.connectors.hf.model import KVLayout, Model
from ucm.connectors.hf.narrowing import check_can_reuse
from ucm.connectors.hf.options import check_options
from ucm.connectors.hf.rating import rate_compressed, rate_exactly, rate_sparsely
from ucm.connectors.hf.reuse import store_chunks
from ucm.connectors.hf.sampling import Sampler
from ucm.connectors.hf.sequence import Context
from ucm.connectors.hf.traits import read_traits
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.sparse.plan import stays_dense
from ucm.speculation import PMRTree
from ucm.store.cost import CostModel
from ucm.store.store import Store

_MAX_NEW_TOKENS = 1 << 24


class Runner:
    """Generates with a causal LM, loading every stored prefix and saving every new one.

    Making one hashes the model's weights, so keep it. A prompt is a list of token ids, or a list of such parts
    whose last is the question. Decoding is greedy unless `temperature`, `top_k` or `top_p` is given.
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
        layout = self.wrapped.layout()
        self._cost = CostModel(layout.spec.block_tokens, store.runtime.settings.load_when)
        empty = [
            torch.empty(0, *layout.spec.page_shape(n), dtype=layer.dtype, device=layout.device)
            for n, layer in enumerate(layout.layers)
        ]
        store.attach(layout.spec, empty)  # refuses now a store that could not hold this model's blocks
        self._traits: list[tuple[KVLayout, list[LayerTraits]]] = []  # at most one; copies of the runner share it
        self._set_options(compress, guard, sparse, reuse, draft)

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
        other._set_options(compress, guard, sparse, reuse, draft)  # noqa: SLF001
        return other

    @property
    def spec(self) -> KVSpec:
        return self.wrapped.layout().spec

    def generate(
        self, prompt: Any, max_new_tokens: int = 64, *, on_token: Callable[[int], object] | None = None, **options: Any
    ) -> Result:
        """`options` are `temperature`, `top_k`, `top_p`, `seed`, and the `salt` that keeps tenants apart."""
        results, tokens = self.start_generation([prompt], max_new_tokens, **options)
        with contextlib.closing(tokens):
            for _, token in tokens:
                try:
                    if on_token:
                        on_token(token)
                except BaseException as error:
                    tokens.throw(error)  # or the loop would take it for an early stop
        return results[0]

    def generate_batch(self, prompts: Sequence[Any], max_new_tokens: int = 64, **options: Any) -> list[Result]:
        if not isinstance(prompts, Sequence) and not hasattr(prompts, "shape"):
            raise InvalidArgumentError(f"prompts must be a list, not {type(prompts).__name__}")
        longest = max((sum(map(len, _parts(prompt))) for prompt in prompts), default=0)
        max_new_tokens = checks.whole_number("max_new_tokens", max_new_tokens, 0, _MAX_NEW_TOKENS)
        together = (
            len(prompts) and not (self._compress or self.sparse) and self.wrapped.can_pad(longest + max_new_tokens)
        )
        results = []
        for batch in [prompts] if together else [[prompt] for prompt in prompts]:
            some, tokens = self.start_generation(batch, max_new_tokens, **options)
            collections.deque(tokens, maxlen=0)
            results += some
        return results

    def stream(self, prompt: Any, max_new_tokens: int = 64, **options: Any) -> Generator[int, None, None]:
        """Yields each token as it is made. Stopping early still saves what was computed."""
        _, tokens = self.start_generation([prompt], max_new_tokens, **options)

        def only_tokens() -> Generator[int, None, None]:
            with contextlib.closing(tokens):
                yield from (token for _, token in tokens)

        return only_tokens()

    def log_probs(self, prompt: Any, *, salt: str | bytes | None = None) -> Result:
        """Rates the last part behind the others: `log_probs` has one for each of its tokens but the first."""
        *parts, scored = _parts(prompt)
        self.wrapped.check_tokens(tokens := [*itertools.chain(*parts), *scored], 0)
        context = self._context(salt, len(tokens))
        if compressor := self._compressor(len(tokens)):
            return rate_compressed(context, compressor, parts, scored)
        head = [*parts, scored[:1]]
        if decoder := self._sparse_decoder(context, head, Sampler(), max(0, len(scored) - 1)):
            return rate_sparsely(decoder, scored)
        return rate_exactly(context, parts, scored)

    def store_chunks(self, chunks: Any, *, salt: str | bytes | None = None) -> int:
        """Readies lists of token ids for chunk reuse. Returns the count of tokens that had to be computed."""
        if not self.reuse:
            raise InvalidArgumentError("only a runner that was given `reuse` stores chunks")
        parts = [part for part in _parts(chunks) if part]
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
        rows = _parts(input_ids)
        masks = [[1] * len(row) for row in rows] if attention_mask is None else _mask_rows(attention_mask)
        if {len(row) for row in rows + masks} != {len(rows[0])} or len(masks) != len(rows):
            raise InvalidArgumentError("input_ids and attention_mask must be one rectangle, of the same shape")
        if any(mask != sorted(mask) for mask in masks) or not any(mask[0] for mask in masks if mask):
            raise InvalidArgumentError("pad on the left, and only to the longest row (padding_side='left')")
        prompts = [row[mask.count(0) :] for row, mask in zip(rows, masks, strict=True)]
        if len(set(map(len, prompts))) > 1 and not self.wrapped.can_pad(0):
            raise UnsupportedModelError("padding changes this model's KV; give it rows of equal length")
        for prompt in prompts:
            self.wrapped.check_tokens(prompt, 1)
        context = self._context(salt, len(rows[0]))
        if not (compressor := self._compressor(len(prompts[0]))):
            return UCMCache(context, prompts)
        if len(prompts) > 1:
            raise InvalidArgumentError("a compressed cache takes one row")
        question_tokens = checks.whole_number("question_tokens", question_tokens, 1, len(prompts[0]))
        with CompressedCache(context, compressor) as cache:
            if context_tokens := prompts[0][:-question_tokens]:
                cache.read_context([context_tokens], needs_logits=False)
        return cache

    def start_generation(
        self,
        prompts: Sequence[Any],
        max_new_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        salt: str | bytes | None = None,
        **unknown: Any,
    ) -> tuple[list[Result], Generator[tuple[int, int], None, None]]:
        for name in unknown:
            checks.one_of("option", name, ("temperature", "top_k", "top_p", "seed", "salt"))
        started_at = time.perf_counter()
        max_new_tokens = checks.whole_number("max_new_tokens", max_new_tokens, 0, _MAX_NEW_TOKENS)
        sampler = Sampler(temperature, top_k, top_p, seed)
        parts = [_parts(prompt) for prompt in prompts]
        for prompt in parts:
            self.wrapped.check_tokens([token for part in prompt for token in part], max_new_tokens)
        context = self._context(salt, max(sum(map(len, prompt)) for prompt in parts) + max_new_tokens)
        decoder = self._decoder(context, parts, sampler, max_new_tokens)
        results = [Result() for _ in parts]
        return results, generation.generate(decoder, results, max_new_tokens, self.wrapped.end_tokens, started_at)

    def _decoder(self, context: Context, prompts: list[Prompt], sampler: Sampler, max_new_tokens: int) -> Decoder:
        if decoder := self._sparse_decoder(context, prompts[0], sampler, max_new_tokens):
            return decoder
        if not (compressor := self._compressor(sum(map(len, prompts[0])) + max_new_tokens)):
            return self._dense_decoder(context, prompts, sampler, max_new_tokens)
        if not (self._guard and self._guard.takes_sample()):
            return CompressingDecoder(context, compressor, prompts[0], sampler)
        return SampledDecoder(context, compressor, prompts[0], sampler, self._guard, max_new_tokens)

    def _dense_decoder(self, context: Context, prompts: list[Prompt], sampler: Sampler, new_tokens: int) -> Decoder:
        # Past that limit the rotation depends on the length of the pass, which a draft would change.
        if (
            self._draft
            and max(sum(map(len, prompt)) for prompt in prompts) + new_tokens <= self.wrapped.reusable_tokens
        ):
            traits = self._read_traits() if self._drafts_trees else None
            if traits or len(prompts) == 1:
                return DraftingDecoder(context, prompts, sampler, new_tokens, self._draft, traits)
        return ExactDecoder(context, prompts, sampler, new_tokens)

    def _sparse_decoder(
        self, context: Context, prompt: Prompt, sampler: Sampler, new_tokens: int
    ) -> SparseDecoder | None:
        tokens = sum(map(len, prompt)) + new_tokens
        if not self.sparse or stays_dense(self.sparse, traits := self._read_traits(), tokens):
            return None
        self.wrapped.check_fixed_rotation("sparse attention", tokens)
        return SparseDecoder(context, self.sparse, traits, prompt, sampler, new_tokens, self._sparse_requests)

    def _set_options(
        self,
        compress: Compress | None,
        guard: Guard | None,
        sparse: Sparse | None,
        reuse: ChunkReuse | None,
        draft: PMRTree | None,
    ) -> None:
        """Refuses now what cannot work on this model."""
        check_options(compress, guard, sparse, reuse, draft)
        if sparse:
            sparse.dense_among(len(self._read_traits()))
        if reuse:
            check_can_reuse(self.wrapped, self._read_traits())
        self._compress, self._guard, self.sparse, self.reuse, self._draft = compress, None, sparse, reuse, draft
        self._sparse_requests: set[object] = set()
        self._compressor(0)
        if guard and compress:
            guard.watch(compress)
        self._guard, self._drafts_trees = guard, False
        with contextlib.suppress(UnsupportedModelError):  # chains need no more than the model's own attention
            self._drafts_trees = bool(draft and self._read_traits())

    def _compressor(self, tokens: int) -> Compressor | None:
        """For a sequence of this length. None if it is to be exact."""
        setting = self._guard.current_setting if self._guard else self._compress
        if not setting or setting.changes_nothing:
            return None
        self.wrapped.check_fixed_rotation("compression", tokens)
        return Compressor.of(setting, self.wrapped, self._read_traits())

    def _read_traits(self) -> list[LayerTraits]:
        layout = self.wrapped.layout()
        if not (known := [traits for its_layout, traits in self._traits if its_layout is layout]):
            self._traits[:] = [(layout, traits := read_traits(self.wrapped, layout))]
            return traits
        return known[0]

    def _context(self, salt: str | bytes | None, tokens: int) -> Context:
        """For sequences of up to this length."""
        if self.reuse:
            self.wrapped.check_fixed_rotation("chunk reuse", tokens)
        reuse = (self.reuse, self._read_traits()) if self.reuse else None
        shared = self.wrapped, self.wrapped.layout(), self._store, self._allocator, self._cost
        return Context(*shared, label_bytes("salt", salt), reuse)


def _parts(prompt: Any) -> Prompt:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_nested = isinstance(prompt, list | tuple) and len(prompt) > 0 and np.ndim(prompt[0]) > 0
    return [np.frombuffer(pack_tokens(part), np.uint32).tolist() for part in (prompt if is_nested else [prompt])]


def _mask_rows(attention_mask: Any) -> list[list[int]]:
    try:
        return _parts(torch.as_tensor(attention_mask).bool().long())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"attention_mask must be a rectangle of zeros and ones: {error}") from error
