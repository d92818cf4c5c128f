"""A prompt's KV as chunks arrive in it, a layer at a time."""

from collections.abc import Callable

import torch

from ucm.attention.plain import LayerTraits
from ucm.base.errors import BlockLostError
from ucm.reuse.chunks import Chunks, Found
from ucm.store.load import Load


class ChunkLostError(BlockLostError):
    def __init__(self, found: Found) -> None:
        super().__init__(f"the chunk at token {found.origin} could not be read back")
        self.found = found


class Stitch:
    """`rows` has [kv_heads, tokens, key_dim + value_dim] for each layer. The loads own them until `stop`."""

    def __init__(
        self, rows: list[torch.Tensor], traits: list[LayerTraits], await_prefix: Callable[[int], None]
    ) -> None:
        self.rows = rows
        self.traits = traits
        self._await_prefix = await_prefix
        self._loads: list[tuple[Found, Load]] = []
        self._ready_layers = 0

    def start(self, chunks: Chunks, found: list[Found]) -> None:
        for each in found:
            self._loads.append((each, chunks.load(each, self.rows)))

    def layer(self, number: int) -> torch.Tensor:
        """Its rows, with the chunks verified and their keys turned to where they now stand. Ask in order."""
        rows, traits = self.rows[number], self.traits[number]
        if number == self._ready_layers:
            assert traits.rope is not None
            self._await_prefix(number)
            for found, load in self._loads:
                if (load.secure_layer(number) if number < len(self.rows) - 1 else load.wait()) < len(found.keys):
                    raise ChunkLostError(found)
                if found.origin:
                    keys = rows[:, found.start : found.stop, : traits.key_dim]
                    keys.copy_(traits.rope.rotate(keys, torch.tensor([found.origin], device=rows.device)))
            self._ready_layers += 1
        return rows

    def stop(self) -> None:
        for _, load in self._loads:
            load.cancel()
