"""An engine's page tensors, checked once and then reduced to addresses."""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ucm import _native
from ucm.base.arrays import Grid, Int64s
from ucm.base.errors import InvalidArgumentError
from ucm.base.spec import DTYPE_BYTES, PageGroup
from ucm.transfer.table import CopyTable, Runs, Stream

if TYPE_CHECKING:
    import torch


class Pages:
    """Where one layer group's blocks are copied to or from. Layers are counted within the group."""

    is_plain = True  # its tables are all that a copy does
    is_uniform = False  # one table covers any layers, with a page for each stored page
    step_pages: int | None = None  # where a step's time does not follow from its bytes

    def tables(self, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> list[CopyTable]:
        """One for all the layers, or one for each. `packed` has these layers; the ids are checked ones."""
        raise NotImplementedError

    def copy(self, stream: Stream, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> None:
        for table in self.tables(layers, page_ids, packed, to_pages):
            stream.copy(table)


class GroupPages(Pages):
    """An engine's tensors."""

    def __init__(self, group: PageGroup, tensors: Sequence["torch.Tensor"]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]  # own views: the caller's may be resized
        self._pointers = [tensor.data_ptr() for tensor in tensors]
        self._pointer_getters = [tensor.data_ptr for tensor in self._tensors]
        item_bytes = DTYPE_BYTES[group.dtype]
        self._page_count = min(tensor.shape[0] for tensor in tensors)
        self._bases = np.array(self._pointers, np.int64)
        self._strides_bytes = [tensor.stride(0) * item_bytes for tensor in tensors]
        runs_for = functools.cache(functools.partial(_runs, group.shape, item_bytes=item_bytes))
        self._runs = [runs_for(tensor.stride()[1:]) for tensor in tensors]
        self._has_same_strides = len({tensor.stride() for tensor in tensors}) == 1
        self.is_uniform = self._has_same_strides and self.is_plain

    def run_sizes_bytes(self) -> set[int]:
        return {runs.run_bytes for runs in self._runs}

    def checked_ids(self, page_ids: Any, distinct: bool) -> Int64s:
        """A private copy of the ids. Two blocks cannot be loaded into one page, hence `distinct`."""
        self._check_still_there()
        try:
            ids = np.array(page_ids.tolist() if hasattr(page_ids, "cpu") else page_ids)
        except (ValueError, TypeError):
            ids = np.array(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise InvalidArgumentError(f"page ids must be a flat list of whole numbers, not {page_ids!r:.60}")
        checked = ids.astype(np.int64, copy=False)
        if _native.are_page_ids(checked, self._page_count, distinct):
            return checked
        if (outside := (ids < 0) | (ids >= self._page_count)).any():
            raise InvalidArgumentError(
                f"page id {ids[outside][0]} is out of range: the tensors have {self._page_count} pages"
            )
        if distinct and (repeated := np.diff(ordered := np.sort(ids)) == 0).any():
            raise InvalidArgumentError(f"page id {ordered[1:][repeated][0]} is given twice in one load")
        return checked

    def tables(self, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> list[CopyTable]:
        if len(layers) > 1 and not self._has_same_strides:
            singles = ((layers[n : n + 1], packed.layers(range(n, n + 1))) for n in range(len(layers)))
            return [self.tables(layer, page_ids, its_packed, to_pages)[0] for layer, its_packed in singles]
        pages = Grid(self._bases[layers.start : layers.stop], page_ids * self._strides_bytes[layers.start])
        return [CopyTable(pages, packed, self._runs[layers.start], to_pages, self._tensors[layers.start : layers.stop])]

    def _check_still_there(self) -> None:
        if list(map(operator.call, self._pointer_getters)) != self._pointers:
            raise InvalidArgumentError("the pages' memory was moved or freed since attach(); attach them again")


def row_pages(rows: "torch.Tensor", block_tokens: int) -> "torch.Tensor":
    """The whole blocks of [kv_heads, tokens, width] as packed pages, with no copy."""
    blocks = rows.shape[1] // block_tokens
    return rows[:, : blocks * block_tokens].view(len(rows), blocks, block_tokens, rows.shape[2]).transpose(0, 1)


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
