"""Compressed contexts in the store. They are records, so no lookup of exact blocks can meet them."""

import contextlib
import functools
import json
import logging
import math
from dataclasses import asdict

import safetensors.torch
import torch

from ucm.base.errors import UCMError
from ucm.base.keys import digest_of, label_bytes, pack_tokens
from ucm.base.owners import owned_key, owner_of
from ucm.connectors.hf.compressor import Compressor
from ucm.connectors.hf.generation import Prompt
from ucm.connectors.hf.sequence import Context

_log = logging.getLogger(__name__)

_FORMAT = b"compressed-context-1"  # a change of the tensors' names or meaning needs another
_TURNS_TRIED = 16

Tensors = dict[str, torch.Tensor]


class StoredContexts:
    """A store that cannot take or give a record is a miss."""

    def __init__(self, context: Context, compressor: Compressor, parts: Prompt, has_logits: bool) -> None:
        setting, self._device = compressor.setting, context.layout.device
        described = asdict(setting) | {"options": asdict(setting.scorer), "ratio": setting.removed_share}
        described |= {"heads": setting.head_floor, "layers": setting.layer_budgets}
        described |= {"wording": compressor.wording, "logits": has_logits}
        key = digest_of(_FORMAT, json.dumps(described, sort_keys=True).encode(), label_bytes("salt", context.salt))
        self._records = context.store.records(context.layout.spec)
        runtime = context.store.runtime  # a record that cannot fit would only push everything else out
        self._most_bytes = (
            math.inf if runtime.has_other_tiers else max(runtime.settings.host_size, runtime.settings.disk_size)
        )
        self._context, self._has_logits = context, has_logits
        self._keys: list[bytes] = []  # for each run of leading parts
        for part in parts:
            key = digest_of(key, pack_tokens(part))
            self._keys.append(owned_key(key, owner_of(context.salt)))

    def is_named(self) -> bool:
        """Whether the keys name what the model computes now."""
        if self._has_logits and self._context.model.has_output_hook:
            self._context.watch.give_up("hook")
        return self._context.watch.confirm()

    def load(self, may_be_shorter: bool) -> tuple[int, Tensors]:
        """The longest stored run of parts, and its tensors."""
        if not self.is_named():
            return 0, {}
        with contextlib.suppress(UCMError):
            for count, key in list(enumerate(self._keys, 1))[::-1][: _TURNS_TRIED if may_be_shorter else 1]:
                if (record := self._records.get(key)) is not None:
                    named = safetensors.torch.load(bytes(record))
                    return count, {name: tensor.to(self._device, copy=True) for name, tensor in named.items()}
        return 0, {}

    def save(self, tensors: Tensors) -> None:
        with contextlib.suppress(UCMError):
            own = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
            record = safetensors.torch.save(own)
            if len(record) > self._most_bytes or not self._records.put(self._keys[-1], record):
                _warn_once()


@functools.cache
def _warn_once() -> None:
    _log.warning("a compressed context found no room in the store, and will be computed again")
