"""One dense pass over a piece of the prompt, with the earlier blocks passing through memory a layer at a time."""

import torch

from ucm.attention.plain import attend_causally
from ucm.sparse.fetch import Arrival
from ucm.sparse.layers import SparseLayer
from ucm.sparse.offload import Offload
from ucm.sparse.plan import Plan


class Reading:
    """Two buffers take turns: the next sparse layer loads into one while this layer attends over the other."""

    def __init__(self, plan: Plan, offload: Offload, summarized_blocks: int) -> None:
        self.rows: list[torch.Tensor] = []  # the pass's own KV, for each layer so far
        self._plan = plan
        self._offload = offload
        self._summarized_blocks = summarized_blocks
        size_bytes = plan.prompt_room * plan.widest_token_bytes
        self._memory = [torch.empty(size_bytes, dtype=torch.uint8, device=plan.device) for _ in plan.sparse_layers[:2]]
        self._turn = 0
        self._arrival = self._start_load()

    def attend(self, layer: SparseLayer, queries: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
        size, buffer = self._plan.block_tokens, self._buffer()
        self._arrival.wait()
        self._turn += 1
        self._arrival = self._start_load()
        start = self._offload.blocks * size
        end = start + rows.shape[1]
        buffer[:, start:end] = rows
        layer.summarize(self._summarized_blocks, buffer[:, self._summarized_blocks * size : end // size * size])
        layer.pool.tail[:, : end % size] = buffer[:, end // size * size : end]
        return attend_causally(queries, buffer[:, :end], scale, None)

    def stop(self) -> None:
        self._arrival.cancel()

    def _buffer(self) -> torch.Tensor:
        own, tokens = self._plan.traits[self._plan.sparse_layers[self._turn]], self._plan.prompt_room
        return self._memory[self._turn % 2][: tokens * own.token_bytes].view(own.dtype).view(own.kv_heads, tokens, -1)

    def _start_load(self) -> Arrival:
        if self._turn == len(self._plan.sparse_layers):
            return Arrival(None, 0)
        return self._offload.load_whole(self._plan.sparse_layers[self._turn], 0, self._buffer())
