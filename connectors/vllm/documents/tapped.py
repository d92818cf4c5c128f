"""vLLM's model, run eagerly on tokens of UCM's choice, with UCM's attention in place of its own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_gather
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping

from ucm.attention.readings import Batch, Reading
from ucm.connectors.vllm.messages import BASE_MODEL


class Ranks:
    """All must run the same passes, or they would wait for ever. So they agree on all that may differ."""

    def __init__(self) -> None:
        self._group = get_tp_group()
        self.own, self.count = int(self._group.rank_in_group), int(self._group.world_size)

    def least(self, *numbers: int) -> list[int]:
        if self.count == 1:
            return list(numbers)
        own = torch.tensor(numbers, dtype=torch.long)
        torch.distributed.all_reduce(own, torch.distributed.ReduceOp.MIN, self._group.cpu_group)
        return own.tolist()

    def agree(self, is_true: bool) -> bool:
        return bool(self.least(is_true)[0])

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        stacked: torch.Tensor = tensor_model_parallel_all_gather(own[None].contiguous(), 0)
        return stacked


class TappedModel:
    def __init__(self, config: VllmConfig, module: torch.nn.Module, attentions: list[torch.nn.Module]) -> None:
        """`attentions` are in the order in which they run."""
        self.ranks = Ranks()
        self.module: Any = module
        self.attentions: list[Any] = attentions
        self._config = config
        self._adapters: Any = module.lora_manager if config.lora_config else None
        self._lora_id = BASE_MODEL
        lists = (each for each in module.modules() if isinstance(each, torch.nn.ModuleList))
        own = set(attentions)
        self._decoder_layers = [layer for each in lists for layer in each if not own.isdisjoint(layer.modules())]

    def has_adapter(self, lora_id: int) -> bool:
        return lora_id == BASE_MODEL or lora_id in self._adapters.list_adapters()

    @contextlib.contextmanager
    def adapted(self, lora_id: int, is_step_running: bool) -> Iterator[None]:
        """The adapter must have a slot that the step's own batch does not need."""
        has_mapping = self._adapters is not None and is_step_running
        steps_mapping = self._adapters._last_mapping if has_mapping else None  # noqa: SLF001
        if lora_id != BASE_MODEL:
            self._adapters.activate_adapter(lora_id)
        self._lora_id = lora_id
        try:
            yield
        finally:
            if steps_mapping:  # its logits are still to come
                self._adapters.set_adapter_mapping(steps_mapping)

    def run(self, readings: list[Reading]) -> list[torch.Tensor]:
        """Each one's last hidden states."""
        batch = Batch(readings)
        self._map_adapter(batch.count)
        with contextlib.ExitStack() as taps:
            for number, attention in enumerate(self.attentions):
                attention.forward = functools.partial(_attend, batch, number, attention)
                taps.callback(delattr, attention, "forward")
            for layer in self._decoder_layers:
                narrow = functools.partial(self._narrow, batch)
                taps.enter_context(layer.register_forward_pre_hook(narrow, with_kwargs=True))
            taps.enter_context(set_forward_context(None, self._config, skip_compiled=True))
            hidden = self.module(input_ids=batch.token_ids, positions=batch.first_positions, intermediate_tensors=None)
        return batch.split(hidden)

    def likeliest(self, hidden: torch.Tensor) -> list[int]:
        """The next token behind each of these states."""
        self._map_adapter(len(hidden), logit_rows=len(hidden))
        logits = self.module.compute_logits(hidden)  # on a GPU, only the first rank gets them
        unknown = [torch.iinfo(torch.long).max] * len(hidden)
        return self.ranks.least(*(unknown if logits is None else logits.argmax(-1).tolist()))

    def _narrow(self, batch: Batch, _: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if (narrowed := batch.narrow()) is None:
            return None
        self._map_adapter(batch.count)
        return tuple(map(narrowed, positional)), {name: narrowed(value) for name, value in named.items()}

    def _map_adapter(self, tokens: int, logit_rows: int = 1) -> None:
        if self._adapters is not None:
            mapping = LoRAMapping((self._lora_id,) * tokens, (self._lora_id,) * logit_rows, is_prefill=True)
            self._adapters.set_adapter_mapping(mapping)


def _attend(
    batch: Batch, number: int, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: Any
) -> torch.Tensor:
    """vLLM's are [tokens, heads * width]."""
    count = len(query)
    fresh = torch.cat([each.reshape(count, layer.num_kv_heads, -1) for each in (key, value)], -1)
    queries = query.reshape(count, layer.num_heads, -1)
    output = batch.attend(number, queries.transpose(0, 1), fresh.transpose(0, 1), layer.impl.scale)
    return output.transpose(0, 1).reshape(count, -1)
