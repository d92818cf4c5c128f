"""Names images and sounds by what the encoder is given. vLLM's id for one may come from a counter or a client."""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec

from ucm.base.keys import digest_of
from ucm.connectors.vllm.messages import Origin
from ucm.connectors.vllm.origins import Inquiry

_MOST_IDS = 1 << 16  # beyond it, the least recently used are forgotten


@dataclass
class _Known:
    content: bytes | None
    data: "weakref.ref[Any] | None"  # vLLM's cache gives the same object again, which spares hashing it
    is_ambiguous: bool = False
    encoded_for: Inquiry | None = None


class MediaIds:
    """vLLM's encoder cache and prefix cache go by the id. So a request may be computed on other content that had
    its id, or on what earlier weights made of it."""

    def __init__(self, config: VllmConfig) -> None:
        self._adapters_reach_encoder = bool(config.lora_config and config.lora_config.enable_tower_connector_lora)
        self._algorithm = getattr(config.model_config.multimodal_config, "mm_hasher_algorithm", "sha256")
        self._known = OrderedDict[str, _Known]()

    def name(self, item: MultiModalFeatureSpec) -> bytes | None:
        """None if its content does not pass through the scheduler."""
        known = self._known.pop(item.identifier, None)
        if item.data is None or "monotonic_id" in item.data:  # the second is an address in shared memory
            content, data = None, None
        elif known and known.data and known.data() is item.data:
            content, data = known.content, known.data
        else:
            content, data = self._hash(item.data), weakref.ref(item.data)
        known = known or _Known(content, data)
        known.is_ambiguous |= known.content != content
        known.content, known.data = content, data
        self._known[item.identifier] = known
        if len(self._known) > _MOST_IDS:
            self._known.popitem(last=False)
        if content is None:
            return None
        place = item.mm_position
        mask = b"" if place.is_embed is None else bytes(place.is_embed.tolist())
        return digest_of(f"{item.modality} {place.length}".encode(), mask, content)

    def note_encoding(self, item: MultiModalFeatureSpec, inquiry: Inquiry | None) -> None:
        if known := self._known.get(item.identifier):
            known.encoded_for = inquiry

    def is_sound(self, item: MultiModalFeatureSpec, origin: Origin) -> bool:
        """Whether vLLM computes on what these weights make of this content."""
        known = self._known.get(item.identifier)
        if known is None or known.is_ambiguous:
            return False
        if known.encoded_for is None:
            return True
        if (encoder := known.encoded_for.origin) is None:
            return False
        return encoder.digest == origin.digest if self._adapters_reach_encoder else encoder.base == origin.base

    def _hash(self, data: Any) -> bytes:
        inputs = [(name, data[name].data) for name in sorted(data)]
        return str(MultiModalHasher.hash_kwargs(self._algorithm, inputs=inputs)).encode()
