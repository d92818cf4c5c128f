"""An engine's page tensors, checked once and then reduced to addresses."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ucm.base.arrays import Grid, Int64s
from ucm.base.errors import InvalidArgumentError
from ucm.base.spec import DTYPE_BYTES, KVSpec, PageGroup
from ucm.transfer.device import Stream
from ucm.transfer.table import CopyTable, Runs

if TYPE_CHECKING:
    import torch


class GroupPages:
    """The tensors of one layer group. Layers are counted within the group."""

    step_pages: int | None = None  # where a step's time does not follow from its bytes

    def __init__(self, group: PageGroup, tensors: Sequence["torch.Tensor"]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]  # own views: the caller's may be resized
        self._pointers = [tensor.data_ptr() for tensor in tensors]
        item_bytes = DTYPE_BYTES[group.dtype]
        self._page_count = min(tensor.shape[0] for tensor in tensors)
        self._bases = np.array(self._pointers, np.int64)
        self._strides_bytes = [tensor.stride(0) * item_bytes for tensor in tensors]
        runs_for = functools.cache(functools.partial(_runs, group.shape, item_bytes=item_bytes))
        self._runs = [runs_for(tensor.stride()[1:]) for tensor in tensors]
        self.is_uniform = len({tensor.stride() for tensor in tensors}) == 1

    def checked_ids(self, page_ids: Any, distinct: bool) -> Int64s:
        """A private copy of the ids. Two blocks cannot be loaded into one page, hence `distinct`."""
        self._check_still_there()
        try:
            ids = np.array(page_ids.tolist() if hasattr(page_ids, "cpu") else page_ids)
        except (ValueError, TypeError):
            ids = np.array(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise InvalidArgumentError(f"page ids must be a flat list of whole numbers, not {page_ids!r:.60}")
        if (outside := (ids < 0) | (ids >= self._page_count)).any():
            raise InvalidArgumentError(
                f"page id {ids[outside][0]} is out of range: the tensors have {self._page_count} pages"
            )
        if distinct and (repeated := np.diff(ordered := np.sort(ids)) == 0).any():
            raise InvalidArgumentError(f"page id {ordered[1:][repeated][0]} is given twice in one load")
        return ids.astype(np.int64)

    def copy(self, stream: Stream, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> None:
        for table in self.tables(layers, page_ids, packed, to_pages):
            stream.copy(table)

    def tables(self, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> list[CopyTable]:
        """Just one if all layers have the same strides. `packed` has these layers; the ids are checked ones."""
        if len(layers) > 1 and not self.is_uniform:
            singles = ((layers[n : n + 1], packed.layers(range(n, n + 1))) for n in range(len(layers)))
            return [self.tables(layer, page_ids, its_packed, to_pages)[0] for layer, its_packed in singles]
        pages = Grid(self._bases[layers.start : layers.stop], page_ids * self._strides_bytes[layers.start])
        return [CopyTable(pages, packed, self._runs[layers.start], to_pages)]

    def _check_still_there(self) -> None:
        if [tensor.data_ptr() for tensor in self._tensors] != self._pointers:
            raise InvalidArgumentError("the pages' memory was moved or freed since attach(); attach them again")


def row_pages(rows: "torch.Tensor", block_tokens: int) -> "torch.Tensor":
    """The whole blocks of [kv_heads, tokens, width] as packed pages, with no copy."""
    blocks = rows.shape[1] // block_tokens
    return rows[:, : blocks * block_tokens].view(len(rows), blocks, block_tokens, rows.shape[2]).transpose(0, 1)


def check_pages(spec: KVSpec, pages: Any) -> tuple[list[GroupPages], str]:
    """Each group's pages, and the name of their device."""
    import torch

    from ucm.transfer.coded_pages import CodedPages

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
    if len(devices) > 1 or devices[0].partition(":")[0] not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"pages must be on the CPU or on one CUDA device, not {', '.join(devices)}")
    groups = []
    for group in spec.page_groups:
        own = [tensors[layer] for layer in group.layers]
        groups.append(CodedPages(group, own, group.encoding, spec.layout) if group.encoding else GroupPages(group, own))
    return groups, devices[0]


def _check_tensor(name: str, tensor: "torch.Tensor", group: PageGroup, layout: str) -> None:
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


def _runs(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> Runs:
    """The longest runs that a page's strides allow. Stored order is index order, whatever the strides."""
    axes = [(length, stride * item_bytes) for length, stride in zip(shape, strides, strict=True) if length > 1]
    run_bytes = item_bytes
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    offsets = np.zeros(1, np.int64)
    for length, stride_bytes in axes:
        offsets = (offsets[:, None] + np.arange(length) * stride_bytes).ravel()
    return Runs(offsets, run_bytes)
