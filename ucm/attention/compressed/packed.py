"""Quantized rows from which any can be dropped without quantizing the rest again."""

from typing import NamedTuple

import torch

from ucm.base.arrays import round_up
from ucm.base.quantize import Format, dequantize, quantize


class Packed(NamedTuple):
    """Rows that share their scales are a run. A run never spans two heads."""

    codes: torch.Tensor  # [rows, bytes]
    scales: torch.Tensor  # [runs, ...]
    run_rows: torch.Tensor  # [runs]

    @classmethod
    def of(cls, rows: torch.Tensor, counts: list[int], form: Format) -> "Packed":
        """`rows` is one head's after another's. A head's last run is filled up with its last row, and cut again."""
        places, is_real, start = [], [], 0
        for count in counts:
            own = torch.arange(round_up(count, form.tokens), device=rows.device)
            places.append(start + own.clamp(max=count - 1))
            is_real.append(own < count)
            start += count
        codes, scales = quantize(rows[torch.cat(places)], form)
        real = torch.cat(is_real)
        return cls(codes[real], scales, real.view(-1, form.tokens).sum(1).to(torch.uint8))

    def joined(self, other: "Packed") -> "Packed":
        return Packed(*map(torch.cat, zip(self, other, strict=True)))

    def taken(self, rows: torch.Tensor) -> "Packed":
        runs, counts = torch.unique_consecutive(torch.repeat_interleave(self.run_rows.long())[rows], return_counts=True)
        return Packed(self.codes[rows], self.scales[runs], counts.to(torch.uint8))

    def unpacked(self, form: Format, width: int) -> torch.Tensor:
        scales = self.scales
        if form.tokens > 1:
            scales = scales.repeat_interleave(self.run_rows.long(), 0, output_size=len(self.codes))
        return dequantize(self.codes, scales, form, width)
