"""Names LoRA adapters by their weights."""

import functools
import logging

from vllm.lora.request import LoRARequest

from ucm.base.errors import InvalidArgumentError
from ucm.connectors import checkpoint

_log = logging.getLogger(__name__)


class Adapters:
    """vLLM keeps an adapter's weights by its number, and its KV by its name and path. So once the files behind
    either have changed, nobody knows which weights a request gets, and it must stay out of the store."""

    def __init__(self, has_prefix_cache: bool) -> None:
        self._has_prefix_cache = has_prefix_cache
        self._by_number: dict[int, str | None] = {}
        self._by_name: dict[tuple[str, str], str | None] = {}
        self._digest = functools.lru_cache(maxsize=1024)(checkpoint.digest)

    def identify(self, lora: LoRARequest | None) -> str | None:
        """For a request that vLLM is about to run. Empty for the base model, and None if it is in doubt."""
        if lora is None:
            return ""
        if (weights := self._weights(lora)) is None:
            return None
        number, name = lora.lora_int_id, (lora.lora_name, lora.lora_path)
        if lora.load_inplace:
            self._by_number[number] = weights
        is_sound = self._by_number.setdefault(number, weights) == weights
        if not is_sound:
            self._by_number[number] = None
        if self._has_prefix_cache and (self._by_name.setdefault(name, weights) != weights or not is_sound):
            self._by_name[name], is_sound = None, False
        if not is_sound:
            _warn_once(lora.lora_name)
        return weights if is_sound else None

    def is_unchanged(self, lora: LoRARequest | None, weights: str) -> bool:
        """For a running request, whose adapter may have been replaced under it."""
        return lora is None or self._by_number[lora.lora_int_id] == self._weights(lora) == weights

    def _weights(self, lora: LoRARequest) -> str | None:
        try:
            files = checkpoint.files_of(checkpoint.locate(lora.lora_path))
            return f"{self._digest(files)} {lora.is_3d_lora_weight}"
        except InvalidArgumentError:  # a worker may be about to download it
            return None


@functools.lru_cache(maxsize=1024)
def _warn_once(name: str) -> None:
    _log.warning("the files of adapter %r changed; UCM skips it until it is loaded from a new path", name)
