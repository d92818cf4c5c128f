"""What a codec must know of a layer's pages: its heads, its tokens, and where K ends."""

from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.platforms import current_platform

from ucm.base.codec import ENCODABLE_DTYPES
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError

# These keep [blocks, heads, tokens, K then V] as plain numbers. Others, such as CPU_ATTN, shuffle a page of the same
# shape for their kernels.
PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_ATTN_DIFFKV"),
    *("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
    *("FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"),
}


class Heads(NamedTuple):
    """As the fields of a `LayerGroup`."""

    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype


def stays_exact(backend: str) -> bool:
    """An indexer's cache is not attention KV, and has 8 bits already."""
    return backend.endswith("_INDEXER")


def layout_of(tensor: torch.Tensor) -> str:
    """The one in which this cache copies in long runs."""
    return "packed-nhd" if tensor.stride(2) > tensor.stride(1) else "packed"


def as_numbers(name: str, tensor: torch.Tensor, spec: Any, backend: str, layout: str) -> tuple[Heads, torch.Tensor]:
    """From the kernel's [blocks, heads, tokens, width], to pages of vLLM's block size in `layout`."""
    if backend not in PLAIN_BACKENDS or (backend == "FLASH_ATTN" and current_platform.is_rocm()):  # AITER's name too
        raise _refusal(name, f"the backend {backend} has a layout of its own", "use --attention-backend TRITON_ATTN")
    if spec.kv_quant_mode.name != "NONE" or str(tensor.dtype).removeprefix("torch.") not in ENCODABLE_DTYPES:
        raise _refusal(name, f"its KV is quantized already ({tensor.dtype})", "use --kv-cache-dtype auto")
    if spec.tokens_per_state != 1:
        raise _refusal(name, "its entries stand for several tokens each", "use another model")
    _, heads, tokens, width = tensor.shape
    if (heads, width) != (spec.num_kv_heads, spec.head_size + spec.head_size_v) or spec.block_size % tokens:
        raise _refusal(name, f"its shape {list(tensor.shape)} is not K then V", "choose another --attention-backend")
    by_token = torch.unflatten(tensor.transpose(1, 2), 0, (-1, spec.block_size // tokens))
    try:
        pages = by_token.view(-1, spec.block_size, heads, width)
    except RuntimeError:
        raise _refusal(name, "each block is several of the kernel's", f"use --block-size {tokens}") from None
    described = Heads(heads, spec.head_size, spec.head_size_v, tensor.dtype)
    return described, pages if layout == "packed-nhd" else pages.transpose(1, 2)


def check_alone(connector: object) -> None:
    """Another connector would save or send lossy KV, and what is computed on it, as exact."""
    if has_kv_transfer_group() and any(each is not connector for each in members(get_kv_transfer_group())):
        raise InvalidArgumentError("with a codec, UCM must be the only KV connector: remove the codec or the others")


def members(connector: Any) -> list[Any]:
    return list(getattr(connector, "_connectors", [connector]))


def _refusal(name: str, reason: str, remedy: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"UCM's codec cannot encode {name}: {reason}. Remove the codec, or {remedy}")
