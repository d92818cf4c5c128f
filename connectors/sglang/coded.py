"""Host pools of attention KV by their heads and tokens, and with K told from V, as codecs and slices need them."""

from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from ucm.base.codec import ENCODABLE_DTYPES
from ucm.base.spec import MAX_DIMENSION, KVSpec, LayerGroup
from ucm.connectors.sglang.pools import Pool, device_layouts
from ucm.store.store import Store
from ucm.store.view import KV

# A buffer's axes, from the outermost: page, group of heads, layer, K or V, token, head, and a head's dimension.
_ORDER = "pglkthd"
_AXES = {
    "layer_first": "klpthd",
    "page_first": "kptlhd",
    "page_first_direct": "kplthd",
    "page_head": "kphtld",
    "page_unified": "pglkthd",
}


def why_not_encodable(pool: Any) -> str | None:
    if reason := why_no_heads(pool):
        return reason
    is_encodable = str(pool.dtype).removeprefix("torch.") in ENCODABLE_DTYPES
    return None if is_encodable else f"its KV is quantized already ({pool.dtype})"


def why_no_heads(pool: Any) -> str | None:
    # Not their subclasses, which keep scales or other things beside the numbers.
    if type(pool) not in (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost, MLATokenToKVPoolHost):
        return f"{type(pool).__name__} is not a pool of plain attention KV"
    if pool.layout not in _AXES or pool.kv_buffer is None:
        return f"it does not know this pool in the layout {pool.layout!r}"
    if pool.dcp_size > 1:
        return "pages are split over ranks by token"
    if any(not layout.endswith("nhd") for layout in device_layouts(pool)):
        return "the GPU keeps its pages in another order than token by token"
    return None


class CodedPool(Pool):
    """To the store, each layer of each group of heads is a layer. Where K and V have a buffer each, so is each side."""

    def __init__(
        self, store: Store, pool: Any, base: KVSpec, is_trailing: bool, codec: str | None, heads: slice = slice(None)
    ) -> None:
        self._heads = heads
        self._store = store
        self._pool = pool
        self._is_direct = True
        self._is_mla = type(pool) is MLATokenToKVPoolHost
        self._has_both_sides = type(pool) is MHATokenToKVPoolHost
        self._sizes = [pool.size_per_token * pool.page_size]
        buffers = pool.kv_buffer if isinstance(pool.kv_buffer, tuple) else [pool.kv_buffer]
        sides = [self._layers_in(buffer, _AXES[pool.layout], pool.page_num) for buffer in buffers]
        count, (head_count, key_dim) = len(sides[0]), sides[0][0].shape[-2:]
        window = MAX_DIMENSION if is_trailing else None
        groups = [LayerGroup(range(count), value_dim=key_dim * self._has_both_sides, window_tokens=window)]
        for values in sides[1:]:
            width = values[0].shape[-1]
            widths = (0, width) if codec else (width, 0)  # only a codec tells values from keys
            groups.append(
                LayerGroup(range(count, 2 * count), head_dim=widths[0], value_dim=widths[1], window_tokens=window)
            )
        self.spec = replace(
            base,
            layers=count * len(sides),
            kv_heads=head_count,
            head_dim=key_dim,
            dtype=pool.dtype,
            block_tokens=pool.page_size,
            layout="split-nhd" if self._has_both_sides else "packed-nhd",
            groups=groups,
            variant=f"{base.variant} {type(pool).__name__} {pool.layout}",
            codec=codec,
        )
        self.views = [store.attach(self.spec, [layer for side in sides for layer in side])]

    def attach_flat(self, buffer: torch.Tensor) -> list[KV]:
        """Each row is one of SGLang's flat pages, in which the other axes keep their order."""
        axes = "p" + _AXES[self._pool.layout].replace("p", "")
        return [self._store.attach(self.spec, self._layers_in(buffer.view(self._pool.dtype), axes, len(buffer)))]

    def _layers_in(self, buffer: torch.Tensor, axes: str, pages: int) -> list[torch.Tensor]:
        """Views of [pages, 2, tokens, heads, dim], or without the 2 where the buffer holds one side."""
        pool, axes = self._pool, axes if "g" in axes else "g" + axes
        groups = pool.head_group_num if pool.layout == "page_unified" and not self._is_mla else 1
        heads = 1 if self._is_mla else pool.head_num // groups
        sizes = pages, groups, pool.layer_num, 1 + self._has_both_sides, pool.page_size, heads, -1
        lengths = dict(zip(_ORDER, sizes, strict=True))
        ordered = buffer.view([lengths[axis] for axis in axes]).permute([axes.index(axis) for axis in _ORDER])
        return [layer.squeeze(1)[..., self._heads, :] for group in ordered.unbind(1) for layer in group.unbind(1)]
