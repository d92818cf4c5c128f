"""A prompt's KV as chunks arrive in it, a layer at a time."""

from collections.abc import Callable

import torch

from ucm.attention.plain import LayerTraits
from ucm.attention.prompt_kv import PagedKV, RowsKV
from ucm.base.errors import BlockLostError
from ucm.reuse.chunks import Chunks, Found
from ucm.store.load import Load


class ChunkLostError(BlockLostError):
    def __init__(self, found: Found) -> None:
        super().__init__(f"the chunk at token {found.origin} could not be read back")
        self.found = found


class Stitch(RowsKV):
    """Chunks load straight into the rows, under the passes. The loads own the rows until `stop`."""

    def __init__(
        self, rows: list[torch.Tensor], traits: list[LayerTraits], await_prefix: Callable[[int], None]
    ) -> None:
        super().__init__(rows, traits)
        self._await_prefix = await_prefix
        self._loads: list[tuple[Found, Load]] = []
        self._ready_layers = 0

    def start(self, chunks: Chunks, found: list[Found]) -> None:
        for each in found:
            self._loads.append((each, chunks.load(each, self.rows)))

    def layer(self, number: int) -> torch.Tensor:
        """Its rows, with the chunks verified and their keys turned to where they now stand. Ask in order."""
        rows = self.rows[number]
        if number == self._ready_layers:
            self._await_prefix(number)
            for found, load in self._loads:
                if (load.secure_layer(number) if number < len(self.rows) - 1 else load.wait()) < len(found.keys):
                    raise ChunkLostError(found)
                self.traits[number].turn_keys(rows[:, found.start : found.stop], found.turn)
            self._ready_layers += 1
        return rows

    def stop(self) -> None:
        for _, load in self._loads:
            load.cancel()


def place_in_pages(chunks: Chunks, found: Found, kv: PagedKV, most_tokens: int) -> bool:
    """Whether all of it arrived. Its blocks need not begin where pages do, so they pass through rows, in pieces."""
    size = (found.stop - found.start) // len(found.keys)
    piece_blocks = max(1, most_tokens // size)
    for first in range(0, len(found.keys), piece_blocks):
        keys, start = found.keys[first : first + piece_blocks], found.start + first * size
        rows = RowsKV.empty(kv.traits, len(keys) * size, kv.device).rows
        if chunks.load(Found(0, len(keys) * size, 0, keys), rows).wait() < len(keys):
            return False
        positions = torch.arange(start, start + len(keys) * size, device=kv.device)
        for number, own in enumerate(rows):
            kv.traits[number].turn_keys(own, found.turn)
            kv.put(number, positions, own)
    return True
