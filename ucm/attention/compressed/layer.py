"""One layer's KV in ragged storage: each head takes only the bytes of its own entries."""

import torch

from ucm.attention.compressed.entries import PADDING, Entries
from ucm.attention.compressed.packed import Packed
from ucm.attention.plain import LayerTraits
from ucm.base.quantize import Format


class Layer:
    """Settled entries lie head after head, quantized if there are formats. Those that came since are the tail.

    No tensor is ever written to, so a reference to one is a snapshot.
    """

    def __init__(self, traits: LayerTraits, formats: tuple[Format, Format] | None, device: torch.device) -> None:
        heads, width = traits.kv_heads, traits.key_dim + traits.value_dim
        self.traits = traits
        self.counts = [0] * heads  # of settled entries
        self.tail = torch.empty(heads, 0, width, dtype=traits.dtype, device=device)
        self.positions = torch.empty(heads, 0, dtype=torch.int32, device=device)
        self.notes: dict[str, torch.Tensor] = {}  # a scorer's numbers for each entry, padded as the positions are
        self.state: dict[str, torch.Tensor] = {}  # and its other tensors
        self._formats = formats
        self._plain = self.tail.new_empty(0, width)
        self._packed: list[Packed] = []  # keys and values

    @property
    def entry_count(self) -> int:
        return sum(self.counts) + self.tail.shape[0] * self.tail.shape[1]

    @property
    def is_ragged(self) -> bool:
        return min(self.counts) < max(self.counts)

    def append(self, rows: torch.Tensor, start: int) -> None:
        """[heads, tokens, key_dim + value_dim]"""
        heads, count, _ = rows.shape
        positions = torch.arange(start, start + count, dtype=torch.int32, device=rows.device).expand(heads, -1)
        self.tail = torch.cat([self.tail, rows.to(self.tail.dtype)], 1)
        self.positions = torch.cat([self.positions, positions], 1)
        self.notes = {name: torch.nn.functional.pad(column, (0, count)) for name, column in self.notes.items()}

    def entries(self, end: int, scale: float) -> Entries:
        return Entries(*self._split(self._padded()), self.positions, end, scale, self.traits)

    def settle(self, kept: torch.Tensor | None = None) -> None:
        """Drops all but the kept entries, [heads, entries], and empties the tail."""
        is_real, width = self.positions != PADDING, max(self.counts)
        kept = is_real if kept is None else kept & is_real
        if self._formats:
            self._settle_packed(self._formats, is_real[:, :width], kept[:, :width], kept[:, width:])
        else:
            self._plain = self._padded()[kept]
        self.counts, self.tail = kept.sum(1).tolist(), self.tail[:, :0].clone()
        places = kept.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, : max(self.counts)]
        self.positions = self.positions.masked_fill(~kept, PADDING).gather(1, places)
        self.notes = {name: column.gather(1, places) for name, column in self.notes.items()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """All that it holds."""
        named = {"tail": self.tail, "positions": self.positions, "plain": self._plain}
        for side, packed in enumerate(self._packed):
            named |= {f"packed{side} {name}": tensor for name, tensor in packed._asdict().items()}
        named |= {f"note {name}": tensor for name, tensor in self.notes.items()}
        return named | {f"state {name}": tensor for name, tensor in self.state.items()}

    def restore(self, named: dict[str, torch.Tensor]) -> None:
        def those_of(kind: str) -> dict[str, torch.Tensor]:
            return {name.partition(" ")[2]: tensor for name, tensor in named.items() if name.startswith(kind + " ")}

        self.tail, self.positions, self._plain = named["tail"], named["positions"], named["plain"]
        self.notes, self.state = those_of("note"), those_of("state")
        self._packed = [Packed(**parts) for side in range(2) if (parts := those_of(f"packed{side}"))]
        self.counts = ((self.positions != PADDING).sum(1) - self.tail.shape[1]).tolist()

    def _split(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return rows[..., : self.traits.key_dim], rows[..., self.traits.key_dim :]

    def _padded(self) -> torch.Tensor:
        if not (width := max(self.counts)):
            return self.tail
        rows = self._plain
        if self._formats:
            sides = zip(self._packed, self._formats, (self.traits.key_dim, self.traits.value_dim), strict=True)
            rows = torch.cat([packed.unpacked(form, size) for packed, form, size in sides], 1).to(self.tail.dtype)
        if not self.is_ragged:
            return torch.cat([rows.view(len(self.counts), width, -1), self.tail], 1)
        padded = self.tail.new_zeros(*self.positions.shape, rows.shape[1])
        padded[:, width:] = self.tail
        for head, own in zip(padded, rows.split_with_sizes(self.counts), strict=True):
            head[: len(own)] = own
        return padded

    def _settle_packed(
        self, formats: tuple[Format, Format], is_real: torch.Tensor, old_kept: torch.Tensor, new_kept: torch.Tensor
    ) -> None:
        """Only the tail's survivors are quantized."""
        counts, packed = new_kept.sum(1).tolist(), self._packed
        if any(counts):
            new = [
                Packed.of(side, counts, form)
                for side, form in zip(self._split(self.tail[new_kept]), formats, strict=True)
            ]
            packed = [old.joined(more) for old, more in zip(packed, new, strict=True)] if packed else new
        old_rows, new_rows = (mask.flatten().cumsum(0).view(mask.shape) - 1 for mask in (is_real, new_kept))
        rows = torch.cat([old_rows, new_rows + sum(self.counts)], 1)[torch.cat([old_kept, new_kept], 1)]
        self._packed = [each.taken(rows) for each in packed]
