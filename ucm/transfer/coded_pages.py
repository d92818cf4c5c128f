"""Pages that are encoded on their way into the store, and decoded on their way out."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ucm.base.arrays import Grid, Int64s
from ucm.base.codec import Encoding, Side
from ucm.base.quantize import dequantize, quantize
from ucm.base.spec import PageGroup
from ucm.transfer.pages import GroupPages
from ucm.transfer.table import CopyTable, Stream, one_run

# How many numbers a thread works on at once, which bounds its scratch memory. On a CPU, half as many were 25% slower,
# and more hardly faster. On a GPU, each batch costs some 40 launches.
_CPU_BATCH_NUMBERS, _GPU_BATCH_NUMBERS = 1 << 18, 1 << 21
_STEP_NUMBERS = 1 << 21  # a cancel waits for the steps that are running


class CodedPages(GroupPages):
    """Pages go through scratch tensors on their own device, so only encoded bytes cross the bus."""

    is_plain = False

    def __init__(self, group: PageGroup, tensors: Sequence[torch.Tensor], encoding: Encoding, layout: str) -> None:
        super().__init__(group, tensors)
        self._encoding = encoding
        self._layout = layout
        self._shape = group.shape
        self._key_dim = group.key_dim
        self._dtype, self._device = tensors[0].dtype, tensors[0].device
        self._encoded_runs = one_run(encoding.page_bytes)
        batch_numbers = _CPU_BATCH_NUMBERS if self._device.type == "cpu" else _GPU_BATCH_NUMBERS
        self._batch_pages = max(1, batch_numbers // math.prod(group.shape))
        self.step_pages = max(1, _STEP_NUMBERS // math.prod(group.shape))

    def run_sizes_bytes(self) -> set[int]:
        return super().run_sizes_bytes() | {self._encoding.page_bytes}

    def copy(self, stream: Stream, layers: range, page_ids: Int64s, packed: Grid, to_pages: bool) -> None:
        batch_layers = max(1, self._batch_pages // len(page_ids))
        for first_layer in range(0, len(layers), batch_layers):
            some = range(first_layer, min(first_layer + batch_layers, len(layers)))
            for start in range(0, len(page_ids), self._batch_pages):
                cut = slice(start, start + self._batch_pages)
                batch = layers[some.start : some.stop], page_ids[cut], packed.layers(some).blocks(cut)
                stream.run(functools.partial(self._load if to_pages else self._save, *batch))

    def _save(self, layers: range, page_ids: Int64s, packed: Grid, copy: Callable[[CopyTable], None]) -> None:
        plain = self._scratch(len(layers) * len(page_ids))
        for table in self.tables(layers, page_ids, _rows(plain, len(layers)), to_pages=False):
            copy(table._replace(tensors=[*table.tensors, plain]))
        encoded = self._encode(plain)
        copy(CopyTable(_rows(encoded, len(layers)), packed, self._encoded_runs, False, [encoded]))

    def _load(self, layers: range, page_ids: Int64s, packed: Grid, copy: Callable[[CopyTable], None]) -> None:
        count = len(layers) * len(page_ids)
        encoded = torch.empty(count, self._encoded_runs.run_bytes, dtype=torch.uint8, device=self._device)
        copy(CopyTable(_rows(encoded, len(layers)), packed, self._encoded_runs, True, [encoded]))
        plain = self._decode(encoded)
        for table in self.tables(layers, page_ids, _rows(plain, len(layers)), to_pages=True):
            copy(table._replace(tensors=[*table.tensors, plain]))

    def _encode(self, plain: torch.Tensor) -> torch.Tensor:
        """From [pages, *page shape] to [pages, bytes]."""
        quantized = [quantize(self._numbers(plain, side), side.form) for side in self._encoding.sides]
        sections = [scales.flatten(1).contiguous().view(torch.uint8) for _, scales in quantized]
        sections += [codes.flatten(1) for codes, _ in quantized]
        return torch.cat([*sections, sections[0].new_zeros(len(plain), self._encoding.section_bytes[-1])], 1)

    def _decode(self, encoded: torch.Tensor) -> torch.Tensor:
        plain, sides = self._scratch(len(encoded)), self._encoding.sides
        sections = torch.split(encoded, self._encoding.section_bytes, 1)
        for side, scales, codes in zip(sides, sections, sections[len(sides) :], strict=False):
            scales = torch.unflatten(scales.view(torch.bfloat16), 1, side.scales_shape)
            numbers = dequantize(
                torch.unflatten(codes, 1, (side.heads, side.tokens, -1)), scales, side.form, side.width
            )
            if self._dtype == torch.float16:  # a number near its limit may have been rounded beyond it
                numbers.clamp_(torch.finfo(self._dtype).min, torch.finfo(self._dtype).max)
            self._numbers(plain, side).copy_(numbers)
        return plain

    def _numbers(self, plain: torch.Tensor, side: Side) -> torch.Tensor:
        """A view, [pages, heads, tokens, width]."""
        if self._layout.startswith("split"):
            numbers = plain[:, 0 if side.is_keys else 1]
        else:
            numbers = plain[..., : self._key_dim] if side.is_keys else plain[..., self._key_dim :]
        return numbers.transpose(1, 2) if self._layout.endswith("nhd") else numbers

    def _scratch(self, pages: int) -> torch.Tensor:
        return torch.empty(pages, *self._shape, dtype=self._dtype, device=self._device)


def _rows(scratch: torch.Tensor, layers: int) -> Grid:
    """The addresses in a contiguous [layers * blocks, ...]."""
    blocks, row_bytes = len(scratch) // layers, scratch.nbytes // len(scratch)
    return Grid(scratch.data_ptr() + np.arange(layers) * blocks * row_bytes, np.arange(blocks) * row_bytes)
