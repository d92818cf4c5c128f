"""The sizes of all that one sparse sequence holds in the model's memory."""

import torch

from ucm.attention.blocks.batch import Batch
from ucm.attention.blocks.pool import Pool
from ucm.attention.plain import LayerTraits
from ucm.base.arrays import round_up
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import format_size
from ucm.sparse.budget import Budget
from ucm.sparse.settings import SCORERS, Sparse

_SPARE_TOKENS, _DENSE_SPARE_TOKENS = 128, 256
# A prompt is read in passes of an eighth of its length. Shorter ones would slow the model's products down.
_PASS_TOKENS = range(256, 2049)


class Plan:
    """Refuses a memory cap that the sequence could not keep to at its greatest length."""

    def __init__(
        self,
        setting: Sparse,
        traits: list[LayerTraits],
        block_tokens: int,
        prompt_tokens: int,
        most_tokens: int,
        device: torch.device,
    ) -> None:
        self.setting = setting
        self.scorer = SCORERS[setting.method]
        self.traits = traits
        self.block_tokens = block_tokens
        self.device = device
        self.prompt_room = round_up(prompt_tokens, block_tokens)
        self._most_room = round_up(most_tokens, block_tokens)
        self.sparse_layers = sparse_layers(setting, traits)
        self.budget = Budget(setting, block_tokens, most_tokens // block_tokens)
        self.pass_tokens = round_up(min(max(prompt_tokens // 8, _PASS_TOKENS[0]), _PASS_TOKENS[-1]), block_tokens)
        self.widest_token_bytes = max((traits[layer].token_bytes for layer in self.sparse_layers), default=0)
        if setting.max_bytes:
            self._fit(int(setting.max_bytes))

    def prefetches(self, is_direct: bool) -> bool:
        """By default not on a CPU, whose cores a load takes, nor where it would be a step's only wait for the host."""
        if self.setting.prefetch is None:
            return self.device.type != "cpu" and not is_direct
        return self.setting.prefetch

    def batch(self, tokens: int, budget_blocks: int) -> Batch:
        """The sequence alone, with the step's new token. Its summaries lie in the order of its blocks."""
        table = torch.arange(-(-tokens // self.block_tokens), device=self.device)[None]
        lengths, budgets = table.new_full((1,), tokens), table.new_full((1,), budget_blocks)
        forced = self.setting.sink_blocks, self.setting.recent_blocks
        return Batch(table, lengths, budgets, budget_blocks, self.block_tokens, *forced)

    def room(self, tokens: int) -> int:
        """For something that has to hold this many tokens now, and grows."""
        tokens = max(tokens, self.prompt_room)
        wanted = round_up(tokens + max(_SPARE_TOKENS, tokens // 8), self.block_tokens)
        return self._most_room if self.setting.max_bytes else min(wanted, self._most_room)

    def dense_room(self, layer: int, tokens: int) -> int:
        window_tokens = self.traits[layer].window_tokens or self._most_room
        return min(self.room(tokens), round_up(window_tokens + self.pass_tokens, self.block_tokens) + self.block_tokens)

    def empty_rows(self, layer: int, tokens: int) -> torch.Tensor:
        own = self.traits[layer]
        return torch.empty(own.kv_heads, tokens, own.width, dtype=own.dtype, device=self.device)

    def empty_summaries(self, layer: int, tokens: int) -> torch.Tensor:
        shape = tokens // self.block_tokens, self.traits[layer].kv_heads, self._summary_bytes(layer)
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def new_pool(self, layer: int, slots: int) -> Pool:
        return Pool(self.traits[layer], self.block_tokens, slots, self._most_room // self.block_tokens, self.device)

    def reading_bytes(self) -> int:
        """While the prompt is read, and the pools are not there yet: one pass's KV, and two whole layers."""
        pass_bytes = min(self.pass_tokens, self.prompt_room) * sum(layer.token_bytes for layer in self.traits)
        return pass_bytes + min(2, len(self.sparse_layers)) * self.prompt_room * self.widest_token_bytes

    def _summary_bytes(self, layer: int) -> int:
        return self.scorer.summary_bytes(self.block_tokens, self.traits[layer].key_dim)

    def _fit(self, max_bytes: int) -> None:
        size = self.block_tokens
        # One layer more, for the blocks that attention has gathered.
        slot_bytes = size * (
            sum(self.traits[layer].token_bytes for layer in self.sparse_layers) + self.widest_token_bytes
        )

        def least_bytes() -> int:
            return self._lasting_bytes() + slot_bytes + max(self.reading_bytes(), self.budget.least_slots * slot_bytes)

        while least_bytes() > max_bytes and self.pass_tokens > size:
            self.pass_tokens = round_up(self.pass_tokens // 2, size)
        if least_bytes() > max_bytes:
            raise InvalidArgumentError(
                f"max_bytes is {format_size(max_bytes)}, and {self._most_room:,} tokens need at least "
                f"{format_size(least_bytes())}; raise it, or lower dense_layers, min_tokens or max_new_tokens"
            )
        spare_slots = (max_bytes - self._lasting_bytes()) // max(1, slot_bytes) - 1
        self.budget.most_slots = min(self.budget.most_slots, spare_slots)

    def _lasting_bytes(self) -> int:
        return sum(
            self._most_room // self.block_tokens * own.kv_heads * self._summary_bytes(layer)
            if layer in self.sparse_layers
            else self.dense_room(layer, self._most_room) * own.token_bytes
            for layer, own in enumerate(self.traits)
        )


def sparse_layers(setting: Sparse, traits: list[LayerTraits]) -> list[int]:
    """A sliding layer reads a bounded number of tokens already."""
    dense = setting.dense_among(len(traits))
    return [number for number, layer in enumerate(traits) if number not in dense and not layer.window_tokens]


def stays_dense(setting: Sparse, traits: list[LayerTraits], most_tokens: int) -> bool:
    """Whether a sequence of up to this length would read every block in every step, and may hold them all."""
    held_tokens = most_tokens + max(_DENSE_SPARE_TOKENS, most_tokens // 4)  # as dense buffers grow
    if setting.max_bytes and held_tokens * sum(each.token_bytes for each in traits) > int(setting.max_bytes):
        return False
    keeps_all = setting.kept_share == 1 and not (setting.step_s or setting.shared_tokens)
    keeps_all &= (setting.budget_tokens or most_tokens) >= most_tokens
    return keeps_all or most_tokens < setting.dense_below or not sparse_layers(setting, traits)
