"""What a model's KV looks like, and so the namespace of its keys."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

from ucm.base import checks
from ucm.base.codec import ENCODABLE_DTYPES, FORMATS, Encoding
from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import Media, chain, digest_of, key_array, label_bytes, pack_tokens
from ucm.base.owners import OwnedKey, owned, owned_key, owner_in, owner_of
from ucm.base.sizes import MIB, format_size

MAX_LAYERS = 4096
MAX_DIMENSION = 1 << 26
MAX_PAGE_BYTES = 64 * MIB
MAX_MODEL_NAME_BYTES = 512

DTYPE_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "int8": 1,
    "uint8": 1,
}
_DTYPE_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}

# The axes of one page, as the caller indexes it. How they lie in memory is a matter of strides alone.
LAYOUTS = {
    "packed": ("kv_heads", "block_tokens", "head_dim + value_dim"),
    "packed-nhd": ("block_tokens", "kv_heads", "head_dim + value_dim"),
    "split": ("2", "kv_heads", "block_tokens", "head_dim"),
    "split-nhd": ("2", "block_tokens", "kv_heads", "head_dim"),
}


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return checks.one_of("dtype", _DTYPE_ALIASES.get(name, name), DTYPE_BYTES)


@dataclass(frozen=True)
class LayerGroup:
    """Layers whose pages are alike and share page ids. What is left out is taken from the spec.

    `window_tokens` says that a hit needs only that many trailing tokens of these layers: the window of
    sliding attention, or 1 for recurrent state. `page_shape` describes pages that are not attention KV.
    """

    layers: Sequence[int]
    _: KW_ONLY
    kv_heads: int | None = None
    head_dim: int | None = None
    value_dim: int | None = None
    dtype: Any = None
    window_tokens: int | None = None
    page_shape: Sequence[int] | None = None


@dataclass(frozen=True)
class PageGroup:
    """A group with everything filled in and checked."""

    layers: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    key_dim: int  # where K ends in a packed page; 0 for opaque pages
    window_blocks: int  # 0 where every block is needed
    encoding: Encoding | None = None  # None for pages that are stored as they are

    @property
    def page_bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]

    @property
    def stored_bytes(self) -> int:
        return self.encoding.page_bytes if self.encoding else self.page_bytes


@dataclass(frozen=True)
class KVSpec:
    """All that shapes the bytes of a model's KV. Specs that differ in any of it share no key.

    `value_dim` defaults to `head_dim`; MLA is `kv_heads=1, value_dim=0`. `weights` names the revision behind
    `model`, and `variant` anything else that changes the bytes. A `codec` stores attention KV of 16 or 32 bits in
    fewer, with a loss; other groups stay exact, under keys that name the codec too.
    """

    model: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: Any
    block_tokens: int = 16
    _: KW_ONLY
    value_dim: int | None = None
    layout: str = "packed"
    groups: Sequence[LayerGroup] = ()
    weights: str = ""
    variant: str = ""
    codec: str | None = None
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1

    def __post_init__(self) -> None:
        if not 0 < len(label_bytes("model", checks.text("model", self.model))) <= MAX_MODEL_NAME_BYTES:
            raise InvalidArgumentError(f"model must be a name of 1 to {MAX_MODEL_NAME_BYTES} bytes")
        checks.text("weights", self.weights)
        checks.text("variant", self.variant)
        checks.one_of("layout", self.layout, LAYOUTS)
        if self.codec is not None:
            checks.one_of("codec", self.codec, FORMATS)
        normal: dict[str, object] = {
            "dtype": dtype_name(self.dtype),
            "layers": checks.whole_number("layers", self.layers, 1, MAX_LAYERS),
            "groups": tuple(_frozen(group) for group in _listed("groups", self.groups or ())),
        }
        for name in ("kv_heads", "head_dim", "block_tokens", "tp_size", "pp_size"):
            normal[name] = checks.whole_number(name, getattr(self, name), 1, MAX_DIMENSION)
        normal["tp_rank"] = checks.whole_number("tp_rank", self.tp_rank, 0, self.tp_size - 1)
        normal["pp_rank"] = checks.whole_number("pp_rank", self.pp_rank, 0, self.pp_size - 1)
        for name, value in normal.items():
            object.__setattr__(self, name, value)
        if sorted(layer for group in self.page_groups for layer in group.layers) != list(range(self.layers)):
            raise InvalidArgumentError(f"groups must name each of the {self.layers} layers exactly once")
        if self.codec and not any(group.encoding for group in self.page_groups):
            raise InvalidArgumentError(
                f"codec {self.codec!r} has nothing to encode: it needs attention KV in {', '.join(ENCODABLE_DTYPES)}, "
                "not integer, FP8 or opaque pages"
            )

    def keys(
        self,
        token_ids: Any,
        salt: str | bytes | None = None,
        *,
        adapter: str | bytes | None = None,
        media: Iterable[Media] = (),
        parent: bytes | None = None,
    ) -> list[bytes]:
        """One key for each full block of `token_ids`, a sequence, array or tensor.

        `adapter` names an adapter's weights. `parent` continues a chain from the key of the block before
        these tokens, which already covers the salt and the adapter.
        """
        labels = label_bytes("salt", salt), label_bytes("adapter", adapter)
        if parent is None:
            parent = self.root_key(salt, adapter)
        elif any(labels):
            raise InvalidArgumentError("parent already covers the salt and the adapter; pass it alone")
        first_link = key_array([parent], "parent").tobytes()
        return owned(chain(first_link, pack_tokens(token_ids), self.block_tokens, media), owner_in([parent]))

    def adopt_keys(self, hashes: Iterable[bytes | str], salt: str | bytes | None = None) -> list[bytes]:
        """Keys for an engine's own block hashes, each of which must cover its whole prefix."""
        if isinstance(hashes, str | bytes):
            raise InvalidArgumentError("hashes must be a list with one hash for each block")
        labels = [label_bytes("a block hash", block_hash) for block_hash in hashes]
        if not all(labels):
            raise InvalidArgumentError(f"the hash of block {labels.index(b'')} is empty")
        root = digest_of(b"adopted", self.namespace, label_bytes("salt", salt))
        are_own_keys = not salt and labels and isinstance(labels[0], OwnedKey)
        owner = owner_in(labels) if are_own_keys else owner_of(salt)
        return owned((digest_of(root, label) for label in labels), owner)

    def page_shape(self, layer: int = 0) -> tuple[int, ...]:
        """The shape of `pages[layer]` without axis 0."""
        layer = checks.whole_number("layer", layer, 0, self.layers - 1)
        return next(group.shape for group in self.page_groups if layer in group.layers)

    @property
    def block_bytes(self) -> int:
        """The size of one block in the store, over all layers."""
        return sum(len(group.layers) * group.stored_bytes for group in self.page_groups)

    def root_key(self, salt: str | bytes | None, adapter: str | bytes | None = None) -> bytes:
        """The parent of a chain's first key."""
        root = digest_of(b"chain", self.namespace, label_bytes("salt", salt), label_bytes("adapter", adapter))
        return owned_key(root, owner_of(salt))

    @cached_property
    def page_groups(self) -> tuple[PageGroup, ...]:
        return tuple(self._filled_in(group) for group in self.groups or [LayerGroup(range(self.layers))])

    @cached_property
    def namespace(self) -> bytes:
        # Stored keys depend on this list. A new field may join it only where it is not at its default.
        described: list[object] = [
            [self.model, self.weights, self.variant, self.layout, self.block_tokens],
            [self.tp_rank, self.tp_size, self.pp_rank, self.pp_size],
            [[g.layers, g.shape, g.dtype, g.key_dim, g.window_blocks] for g in self.page_groups],
        ]
        if self.codec:
            described.append(["codec-1", self.codec, [group.encoding for group in self.page_groups]])
        return digest_of(b"ucm-spec-1", json.dumps(described, separators=(",", ":")).encode())

    def _filled_in(self, group: LayerGroup) -> PageGroup:
        layers = sorted(checks.whole_number("a group's layer", n, 0, self.layers - 1) for n in group.layers)
        window_blocks = 0
        if group.window_tokens is not None:
            tokens = checks.whole_number("window_tokens", group.window_tokens, 1, MAX_DIMENSION)
            window_blocks = -(-tokens // self.block_tokens)
        if group.page_shape is None:
            shape, key_dim = self._attention_shape(group)
        else:
            shape = tuple(checks.whole_number("page_shape", n, 1, MAX_DIMENSION) for n in group.page_shape)
            key_dim = 0
        dtype = self.dtype if group.dtype is None else dtype_name(group.dtype)
        filled = PageGroup(tuple(layers), shape, dtype, key_dim, window_blocks)
        if filled.page_bytes > MAX_PAGE_BYTES:
            raise InvalidArgumentError(
                f"a page of shape {shape} takes {format_size(filled.page_bytes)}, and the limit is "
                f"{format_size(MAX_PAGE_BYTES)}; lower block_tokens"
            )
        if self.codec and group.page_shape is None and dtype in ENCODABLE_DTYPES:
            return replace(filled, encoding=self._encoding(self.codec, filled))
        return filled

    def _encoding(self, codec: str, group: PageGroup) -> Encoding:
        heads = group.shape[LAYOUTS[self.layout].index("kv_heads")]
        value_dim = group.key_dim if self.layout.startswith("split") else group.shape[-1] - group.key_dim
        encoding = Encoding.of(codec, heads, self.block_tokens, group.key_dim, value_dim)
        if encoding.page_bytes >= group.page_bytes:
            raise InvalidArgumentError(
                f"with its scales, codec {codec!r} would store a page of {group.page_bytes} bytes in "
                f"{encoding.page_bytes}; use blocks of 16 tokens or more, or 'fp8'"
            )
        return encoding

    def _attention_shape(self, group: LayerGroup) -> tuple[tuple[int, ...], int]:
        def size(name: str, low: int, *choices: int | None) -> int:
            return checks.whole_number(name, next(n for n in choices if n is not None), low, MAX_DIMENSION)

        may_lack_keys = self.codec and group.head_dim == 0  # a codec treats values otherwise, so it must be told
        key_dim = size("head_dim", 0 if may_lack_keys else 1, group.head_dim, self.head_dim)
        value_dim = size("value_dim", 0 if key_dim else 1, group.value_dim, self.value_dim, key_dim)
        if self.layout.startswith("split") and value_dim != key_dim:
            raise InvalidArgumentError(f"layout {self.layout!r} needs value_dim to equal head_dim")
        lengths = {
            "2": 2,
            "kv_heads": size("kv_heads", 1, group.kv_heads, self.kv_heads),
            "block_tokens": self.block_tokens,
            "head_dim": key_dim,
            "head_dim + value_dim": key_dim + value_dim,
        }
        return tuple(lengths[axis] for axis in LAYOUTS[self.layout]), key_dim


def _frozen(group: LayerGroup) -> LayerGroup:
    if not isinstance(group, LayerGroup) or not isinstance(group.layers, Sequence) or not group.layers:
        raise InvalidArgumentError(f"each group must be a LayerGroup with a list of layers, not {group!r}")
    shape = None if group.page_shape is None else _listed("page_shape", group.page_shape)
    return replace(group, layers=tuple(group.layers), page_shape=shape)


def _listed(name: str, items: Any) -> tuple[Any, ...]:
    if not isinstance(items, Iterable):
        raise InvalidArgumentError(f"{name} must be a list, not {items!r}")
    return tuple(items)
