"""Checks an engine's tensors against a spec."""

from typing import Any

import torch

from ucm.base.errors import InvalidArgumentError
from ucm.base.spec import KVSpec, PageGroup
from ucm.transfer.coded_pages import CodedPages
from ucm.transfer.pages import GroupPages


def check_pages(spec: KVSpec, pages: Any) -> tuple[list[GroupPages], str]:
    """Each group's pages, and the name of their device."""
    if isinstance(pages, str | bytes) or not hasattr(pages, "__len__") or len(pages) != spec.layers:
        given = len(pages) if hasattr(pages, "__len__") else type(pages).__name__
        raise InvalidArgumentError(f"pages must hold one tensor for each of {spec.layers} layers, not {given}")
    tensors = list(pages.values() if isinstance(pages, dict) else pages)
    for group in spec.page_groups:
        for layer in group.layers:
            if not isinstance(tensors[layer], torch.Tensor) or tensors[layer].layout != torch.strided:
                raise InvalidArgumentError(f"pages[{layer}] is not a dense torch tensor")
            _check_tensor(f"pages[{layer}]", tensors[layer], group, spec.layout)
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1 or devices[0] == "meta":
        raise InvalidArgumentError(
            f"pages must be on the CPU or on one CUDA device or other accelerator, not {', '.join(devices)}"
        )
    groups = []
    for group in spec.page_groups:
        own = [tensors[layer] for layer in group.layers]
        groups.append(CodedPages(group, own, group.encoding, spec.layout) if group.encoding else GroupPages(group, own))
    return groups, devices[0]


def _check_tensor(name: str, tensor: torch.Tensor, group: PageGroup, layout: str) -> None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    # Engines keep fp8 in uint8 tensors, since torch has few kernels for it.
    if dtype != group.dtype and not (dtype == "uint8" and group.dtype.startswith("float8")):
        raise InvalidArgumentError(f"{name} has dtype {dtype}, but the spec says {group.dtype}")
    if tuple(tensor.shape[1:]) != group.shape or tensor.ndim == 0:
        wanted = ", ".join(map(str, group.shape))
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)}, but the spec with layout {layout!r} needs [pages, {wanted}]"
        )
    reach = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < reach:
            raise InvalidArgumentError(f"{name} has strides {tensor.stride()}, so its elements overlap")
        reach += stride * max(length - 1, 0)
