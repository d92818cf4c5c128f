"""The bytes that the connector stores for a model in vLLM, and those that a hit reads back."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ucm.base.spec import KVSpec, LayerGroup
from ucm.planner.models.shape import Attention, ModelShape, element_bytes, kv_dtype_name

DEFAULT_BLOCK_TOKENS = 16  # vLLM's


@dataclass(frozen=True)
class Pages:
    """The layers that one rank stores alike."""

    block_tokens: int
    block_bytes: int  # over all these layers
    window_blocks: int  # that a hit needs before its end; 0 for all


@dataclass(frozen=True)
class Stored:
    """Sizes are over all ranks, unless they say otherwise. Methods take a count of tokens, or an array of counts."""

    block_tokens: int  # hits and saves are multiples of this. A recurrent state makes it hundreds.
    copies: int  # ranks that save their part: all, or 1 where they hold the same KV
    pages: tuple[Pages, ...]
    rank_state_bytes: int

    @property
    def bytes_per_token(self) -> float:
        """What each saved token adds. Windows count, since their blocks are saved all along a prompt."""
        return self.copies * sum(each.block_bytes / each.block_tokens for each in self.pages)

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
        """What leaves a tier for a hit that brings this many tokens. Of a window, only the end is read."""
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
    kv_dtype, caches = kv_dtype_name(kv_dtype), Counter(model.caches)
    if draft_layers and caches:
        caches[max(caches, key=lambda cache: cache.window is None)] += draft_layers
    dtype_bytes = 4 if kv_dtype == "fp32" else 2
    states = [layer.state.bytes_on_rank(tp, dtype_bytes) for layer in model.layers if layer.state]
    if states and caches:
        token_bytes = max(element_bytes(cache.elements_per_token(tp), kv_dtype) for cache in caches)
        block_tokens *= -(-max(states) // (token_bytes * block_tokens))
    pages = [_pages(cache, count, tp, kv_dtype, codec, block_tokens) for cache, count in caches.items()]
    copies = 1 if not states and all(cache.latent_dim for cache in caches) else tp
    return Stored(block_tokens, copies, tuple(pages), sum(states))


def _pages(cache: Attention, layers: int, tp: int, kv_dtype: str, codec: str | None, block_tokens: int) -> Pages:
    elements, window = cache.elements_per_token(tp), cache.window and max(1, cache.window - (cache.kind == "sliding"))
    if codec:
        key_dim, value_dim = (cache.latent_dim, 0) if cache.latent_dim else (cache.key_dim, cache.value_dim)
        heads = elements // (key_dim + value_dim)
        group = LayerGroup(
            [0], kv_heads=heads, head_dim=key_dim, value_dim=value_dim, dtype=kv_dtype, window_tokens=window
        )
    else:
        group = LayerGroup([0], page_shape=[block_tokens, element_bytes(elements, kv_dtype)], window_tokens=window)
    spec = KVSpec("planned", 1, 1, 1, "uint8", block_tokens, groups=[group], codec=codec)
    return Pages(block_tokens, layers * spec.block_bytes, spec.page_groups[0].window_blocks)
