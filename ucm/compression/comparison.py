"""How far attention over compressed KV is from that of an uncompressed control, which reads the same tokens."""

import torch

from ucm.attention.compressed.entries import Entries
from ucm.compression.kv import CompressedKV

COMPARED_TOKENS = 32


class Comparison:
    """It watches the compressed passes from now on. Its lists are by layer."""

    def __init__(self, compressed: CompressedKV) -> None:
        self.errors: list[float] = []
        self.evicted_attention: list[float] = []
        self._layers = compressed.layers
        self._outputs: dict[int, torch.Tensor] = {}
        compressed.watcher = self._remember

    def watch_control(self, control: CompressedKV) -> None:
        """Its next pass must be its last, with the last `COMPARED_TOKENS` at most."""
        control.watcher = self._measure

    def _remember(self, layer: int, entries: Entries, queries: torch.Tensor, output: torch.Tensor) -> None:
        both = torch.cat([self._outputs.get(layer, output[:, :, :0]), output[:, :, -COMPARED_TOKENS:]], 2)
        self._outputs[layer] = both[:, :, -COMPARED_TOKENS:]

    def _measure(self, layer: int, entries: Entries, queries: torch.Tensor, output: torch.Tensor) -> None:
        own, held = self._outputs[layer][:, :, -output.shape[2] :], self._layers[layer].positions
        error = (own.float() - output.float()).norm() / output.float().norm()
        is_gone = torch.stack([~torch.isin(*pair) for pair in zip(entries.positions, held, strict=True)])
        self.errors.append(float(error.nan_to_num()))
        self.evicted_attention.append(float((entries.attention(queries) * is_gone[:, None, None]).sum(-1).mean()))
