"""Names the weights that an engine holds, by reading all of them where they lie."""

import collections
import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ucm import _native
from ucm.base.errors import UnsupportedModelError
from ucm.base.keys import digest_of
from ucm.base.sizes import KIB, MIB

_PIECE_BYTES = 32 * MIB  # scratch memory is a few of these
_ROW_BYTES = 64 * KIB
_WORD_BYTES = 4


def fingerprint(tensors: Iterable[tuple[str, torch.Tensor]]) -> bytes:
    """32 bytes that depend on each name, shape, type and element, in the order given, but on no address or stride.

    It is made of checksums: a change goes unnoticed with a chance of about 2**-32, unless it was built to. Host memory
    and accelerators have different checksums, so the same weights have one fingerprint in each.
    """
    described, host_sums = [], []
    device_sums = collections.defaultdict(list)
    for name, tensor in tensors:
        for part_name, part in plain_parts(name, tensor):
            described.append((part_name, str(part.dtype), tuple(part.shape), part.is_cpu))
            for piece in pieces(part):
                if piece.is_cpu:
                    host_sums.append(_native.crc32c(piece.numpy()))
                else:
                    device_sums[piece.device].append(row_sums(piece))
    fetched = [torch.cat(sums).cpu().numpy().tobytes() for sums in device_sums.values()]  # one wait for each device
    return digest_of(repr(described).encode(), np.array(host_sums, "<u4").tobytes(), *fetched)


def row_sums(piece: torch.Tensor) -> torch.Tensor:
    """A checksum for each row of a vector of bytes, in operations that every accelerator has.

    Each 32-bit word is multiplied by a 64-bit factor of its place. Integer sums wrap, so their order does not matter.
    """
    missing_bytes = -len(piece) % _ROW_BYTES
    if missing_bytes or piece.storage_offset() % _WORD_BYTES:
        piece = torch.cat([piece, piece.new_zeros(missing_bytes)])
    factors = _factors(piece.device)
    return (piece.view(torch.int32).view(-1, len(factors)) * factors).sum(1)


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    """From a hash, since a random generator's numbers may change between releases. Odd, so no single change is lost."""
    drawn = hashlib.shake_128(b"ucm fingerprint").digest(8 * _ROW_BYTES // _WORD_BYTES)
    return torch.from_numpy(np.frombuffer(drawn, "<i8") | 1).to(device)


def plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The dense tensors that hold the contents of this one."""
    if hasattr(tensor, "__tensor_flatten__"):  # quantized and distributed tensors wrap others
        inner_names, _ = tensor.__tensor_flatten__()
        for inner_name in inner_names:
            if isinstance(inner := getattr(tensor, inner_name), torch.Tensor):
                yield from plain_parts(f"{name} {tuple(tensor.shape)} {inner_name}", inner)
    elif tensor.is_quantized:
        yield name, tensor.dequantize()
    elif tensor.is_mkldnn:
        yield name, tensor.detach().to_dense()
    elif tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        yield f"{name} {tuple(tensor.shape)} indices", entries.indices()
        yield f"{name} values", entries.values()
    elif tensor.numel() and not tensor.data_ptr():
        raise UnsupportedModelError(f"cannot read the weight {name}: it is offloaded, or hides its bytes")
    elif type(tensor) in (torch.Tensor, torch.nn.Parameter):
        yield name, tensor.detach()
    else:
        yield name, torch.Tensor.as_subclass(tensor, torch.Tensor).detach()


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Vectors of bytes, in the order of the elements. Only the shape decides where one ends."""
    if tensor.nbytes > _PIECE_BYTES:
        rows = _PIECE_BYTES // tensor[0].nbytes
        for part in torch.split(tensor, rows) if rows else tensor.unbind():
            yield from pieces(part)
    elif tensor.nbytes:
        yield tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
