"""The bytes that the connector stores for a model in vLLM, and those that a hit reads back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ucm.base.arrays import round_up
from ucm.base.codec import ENCODABLE_DTYPES
from ucm.base.errors import InvalidArgumentError
from ucm.base.spec import MAX_DIMENSION, KVSpec, LayerGroup, dtype_name
from ucm.planner.models.shape import KV_DTYPE_BITS, Attention, Layer, ModelShape, element_bytes, kv_dtype_name

DEFAULT_BLOCK_TOKENS = 16  # vLLM's

# What vLLM's kernels fix.
_LATENT_HYBRID_ALIGN_TOKENS = 128
_POOLED_BLOCK_TOKENS = 256
_POOLED_WINDOW_BLOCK_TOKENS = 64
_INDEX_CHANNELS_PER_SCALE = 128
_SPARSE_FP8_ENTRY_BYTES = {
    576: 656,
    512: 584,
}  # by the latent's width: its rotary part keeps 16 bits, and it has scales


@dataclass(frozen=True)
class Pages:
    """The layers that one rank stores alike."""

    block_tokens: int
    block_bytes: int  # over all these layers
    window_blocks: int  # that a hit needs before its end; 0 for all


@dataclass(frozen=True)
class Stored:
    """Sizes are over all ranks, unless they say otherwise."""

    block_tokens: int  # hits and saves are multiples of this. A recurrent state makes it hundreds.
    copies: int  # ranks that save their part: all, or 1 where they hold the same KV
    pages: tuple[Pages, ...]
    rank_state_bytes: int

    @property
    def bytes_per_token(self) -> float:
        """What each saved token adds. Windows count, since a later hit may end at any multiple of `block_tokens`."""
        total = 0
        for each in self.pages:
            blocks = self.block_tokens // each.block_tokens
            total += each.block_bytes * min(blocks, each.window_blocks or blocks)
        return self.copies * total / self.block_tokens

    @property
    def bytes_per_prompt_end(self) -> int:
        """The recurrent state, which is saved at a prompt's last block boundary and where two prompts part.

        If there is one, a hit can end only at such a place.
        """
        return self.copies * self.rank_state_bytes

    @property
    def saves_answers(self) -> bool:
        """Whether the blocks of generated tokens are saved as well."""
        return not self.rank_state_bytes

    def saved_bytes(self, prompt_tokens: int, output_tokens: int = 0) -> int:
        """For one request that hits nothing. Its last generated token never gets KV."""
        tokens = prompt_tokens + (max(0, output_tokens - 1) if self.saves_answers else 0)
        state_bytes = self.bytes_per_prompt_end if prompt_tokens > self.block_tokens else 0
        return round(tokens // self.block_tokens * self.block_tokens * self.bytes_per_token) + state_bytes

    def read_bytes(self, tokens: Any) -> Any:
        """What leaves a tier for a hit that brings this many tokens, a count or an array of counts.

        Of a window, only the end is read.
        """
        return self.copies * self.link_bytes(tokens)

    def link_bytes(self, tokens: Any) -> Any:
        """What crosses each rank's link for that hit. Ranks that share one copy each load all of it."""
        whole_tokens = tokens // self.block_tokens * self.block_tokens
        total = (whole_tokens > 0) * self.rank_state_bytes
        for each in self.pages:
            blocks = whole_tokens // each.block_tokens
            if each.window_blocks:
                blocks = np.minimum(blocks, each.window_blocks)
            total += each.block_bytes * blocks
        return total


def stored_for(
    model: ModelShape,
    *,
    tp: int = 1,
    kv_dtype: str = "bf16",
    codec: str | None = None,
    block_tokens: int = DEFAULT_BLOCK_TOKENS,
    draft_layers: int = 0,
) -> Stored:
    """`block_tokens` is the engine's, not a trace's. `draft_layers` are those of an EAGLE or MTP head that runs."""
    layers = [*model.layers, *_draft_layers(model, draft_layers)]
    caches = [layer.attention for layer in layers if layer.attention]
    has_pools = any(layer.pooled for layer in layers)
    is_sparse = has_pools or any(layer.index_elements != 0 for layer in layers)
    rank = _Rank(tp, kv_dtype_name(kv_dtype), codec, block_tokens, is_sparse)
    if codec and (has_pools or KV_DTYPE_BITS[rank.kv_dtype] < 16):
        raise InvalidArgumentError(
            f"a codec needs KV in {', '.join(ENCODABLE_DTYPES)} that is not pooled, so {model.name} in "
            f"{rank.kv_dtype} cannot have one"
        )
    states = [layer.state.bytes_on_rank(tp, 4 if rank.kv_dtype == "fp32" else 2) for layer in layers if layer.state]
    if states and caches:
        rank = replace(rank, block_tokens=rank.block_tokens_to_hold(max(states), caches))
    elif has_pools:
        rank = replace(rank, block_tokens=_POOLED_BLOCK_TOKENS)

    bytes_by_kind = Counter[tuple[int, int]]()
    for layer, count in Counter(layers).items():
        for page in rank.pooling_pages(layer) if has_pools else rank.pages(layer):
            bytes_by_kind[page.block_tokens, page.window_blocks] += count * layer.caches * page.block_bytes
    pages = tuple(Pages(tokens, size_bytes, window) for (tokens, window), size_bytes in bytes_by_kind.items())
    is_replicated = not states and all(cache.latent_dim for cache in caches)
    return Stored(rank.block_tokens, 1 if is_replicated else tp, pages, sum(states))


def _draft_layers(model: ModelShape, count: int) -> list[Layer]:
    """A head's layer has the attention of the model's own: full if any is, and never pooled."""
    attending = [layer for layer in model.layers if layer.attention]
    if not (count and attending):
        return []
    like = next((layer for layer in attending if layer.attention and not layer.attention.window), attending[-1])
    return [Layer(like.attention, index_elements=0 if like.pooled else like.index_elements)] * count


@dataclass(frozen=True)
class _Rank:
    """Works out one layer's pages on one rank."""

    tp: int
    kv_dtype: str
    codec: str | None
    block_tokens: int
    is_sparse: bool

    def block_tokens_to_hold(self, state_bytes: int, caches: Sequence[Attention]) -> int:
        """vLLM lengthens its blocks until a page of attention is as large as a recurrent state."""
        step = self.block_tokens
        if any(cache.latent_dim for cache in caches):
            step = max(step, _LATENT_HYBRID_ALIGN_TOKENS)
        return round_up(-(-state_bytes // max(map(self._entry_bytes, caches))), step)

    def pages(self, layer: Layer) -> Iterator[Pages]:
        if layer.attention:
            yield self._attention_page(layer.attention, self.block_tokens)
        if layer.index_elements:
            yield self._index_page(layer.index_elements, self.block_tokens)

    def pooling_pages(self, layer: Layer) -> Iterator[Pages]:
        if layer.attention:
            yield self._attention_page(layer.attention, _POOLED_WINDOW_BLOCK_TOKENS)
        if pooled := layer.pooled:
            yield self._attention_page(pooled, self.block_tokens)
            yield _pooler_page(pooled.latent_dim, pooled.pool_tokens, is_overlapping=bool(layer.index_elements))
            if layer.index_elements:
                yield self._index_page(layer.index_elements, self.block_tokens // pooled.pool_tokens)
                yield _pooler_page(layer.index_elements, pooled.pool_tokens, is_overlapping=True)

    def _entry_bytes(self, cache: Attention) -> int:
        plain_bytes = element_bytes(cache.elements_per_token(self.tp), self.kv_dtype)
        if self.is_sparse and self.kv_dtype == "fp8":
            return _SPARSE_FP8_ENTRY_BYTES.get(cache.latent_dim, plain_bytes)
        return plain_bytes

    def _attention_page(self, cache: Attention, block_tokens: int) -> Pages:
        window = cache.window
        if window and cache.kind == "sliding":
            window = max(1, window - 1)  # it counts the query's own token
        if not self.codec:
            return _opaque_page(block_tokens, block_tokens // cache.pool_tokens * self._entry_bytes(cache), window)
        key_dim, value_dim = (cache.latent_dim, 0) if cache.latent_dim else (cache.key_dim, cache.value_dim)
        heads = cache.elements_per_token(self.tp) // (key_dim + value_dim)
        group = LayerGroup([0], kv_heads=heads, head_dim=key_dim, value_dim=value_dim, dtype=dtype_name(self.kv_dtype))
        return _page(block_tokens, group, window, self.codec)

    def _index_page(self, elements: int, entries: int) -> Pages:
        """Its keys are FP8 with float32 scales, whatever the KV's dtype, and no codec touches them."""
        scales = -(-elements // _INDEX_CHANNELS_PER_SCALE)
        return _opaque_page(self.block_tokens, entries * (elements + 4 * scales), None)


def _pooler_page(width: int, pool_tokens: int, is_overlapping: bool) -> Pages:
    """The inputs of the entries that are not complete yet: a value and a score for each channel, in float32."""
    runs, block_tokens = (2, 4) if is_overlapping else (1, 8)
    return _opaque_page(block_tokens, block_tokens * runs * width * 2 * 4, max(1, runs * pool_tokens - 1))


def _opaque_page(block_tokens: int, size_bytes: int, window_tokens: int | None) -> Pages:
    return _page(block_tokens, LayerGroup([0], page_shape=[size_bytes]), window_tokens, None)


def _page(block_tokens: int, group: LayerGroup, window_tokens: int | None, codec: str | None) -> Pages:
    """Through a spec like the connector's own, which knows the sizes of codecs and windows."""
    group = replace(group, window_tokens=window_tokens and min(window_tokens, MAX_DIMENSION))
    spec = KVSpec("planned", 1, 1, 1, "uint8", block_tokens, groups=[group], codec=codec)
    return Pages(block_tokens, spec.block_bytes, spec.page_groups[0].window_blocks)
