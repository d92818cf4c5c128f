"""The keys of a request's blocks. vLLM's own hashes cover neither the model nor an adapter's weights."""

import json
import re
from collections.abc import Iterable
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.request import Request

from ucm.base.keys import Media
from ucm.base.spec import KVSpec
from ucm.connectors import checkpoint

_CONTENT_HASH = re.compile(r"(.*:)?[0-9a-f]{64,}", re.DOTALL)
_MODEL_FIELDS = ("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl", "convert_type")
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")
_ROPE_BY_LENGTH = re.compile(r'"(rope_)?type": "(longrope|su|dynamic)"')


def chain_spec(config: VllmConfig, version: str, weights: str | None, shards: Iterable[KVSpec], tokens: int) -> KVSpec:
    """Its keys, one for each `tokens`, cover all ranks and whatever else changes what the model computes."""
    model, draft = config.model_config, getattr(config.speculative_config, "draft_model_config", None)
    lora = config.lora_config
    described = {
        "vllm": version,
        "shards": sorted(shard.namespace.hex() for shard in shards),
        "model": _computation(model),
        "draft": draft and draft.model != model.model and [draft.model, draft.revision],
        "cache_dtype": config.cache_config.cache_dtype,
        "lora": lora and [lora.lora_dtype, sorted(lora.target_modules or [])],
        "media": model.multimodal_config and [getattr(model.multimodal_config, name, None) for name in _MEDIA_FIELDS],
    }
    variant = json.dumps(described, sort_keys=True, default=str)
    return KVSpec("vllm", 1, 1, 1, "uint8", tokens, weights=weights or _weights(config), variant=variant)


def _weights(config: VllmConfig) -> str:
    model = config.model_config
    if config.load_config.load_format == "dummy":
        return f"dummy {model.seed}"
    source = model.model_weights or model.model
    return checkpoint.digest_of_model(source, model.revision, config.load_config.download_dir)


def _computation(model: ModelConfig) -> list[Any]:
    overridden = json.loads(model.hf_config.to_json_string(use_diff=False))
    text = json.dumps(_without_origin(overridden), sort_keys=True)
    length = model.max_model_len if _ROPE_BY_LENGTH.search(text) else None  # it then chooses the frequencies
    return [text, length, *(getattr(model, name, None) for name in _MODEL_FIELDS)]


def _without_origin(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    irrelevant = ("_name_or_path", "_commit_hash", "transformers_version")
    return {name: _without_origin(value) for name, value in config.items() if name not in irrelevant}


class Chain:
    """One request's keys, made as its tokens come."""

    def __init__(self, spec: KVSpec, request: Request, adapter: str) -> None:
        self.adapter = adapter
        self._spec = spec
        self._request = request
        self._keys: list[bytes] = []

    @property
    def named_tokens(self) -> int:
        """How many leading tokens the keys can cover."""
        request = self._request
        if request.prompt_embeds is not None:
            return 0
        settled_tokens = request.num_tokens - request.resumable  # more input takes the last token's place
        # Without its caches vLLM numbers the media, and a client may name them. Neither says what they show.
        unnamed = (item for item in request.mm_features if not _CONTENT_HASH.fullmatch(item.identifier))
        return int(min((item.mm_position.offset for item in unnamed), default=settled_tokens))

    def keys(self, end_token: int, block_tokens: int) -> list[bytes]:
        """For the blocks of this size before `end_token`."""
        own_tokens = self._spec.block_tokens
        if (start := len(self._keys) * own_tokens) < end_token:
            self._keys += self._hash(start, end_token)
        stride = block_tokens // own_tokens
        return self._keys[stride - 1 : end_token // own_tokens : stride]

    def _hash(self, start: int, end: int) -> list[bytes]:
        request = self._request
        media = [
            Media(item.mm_position.offset - start, f"{item.mm_position.length} {item.identifier}")
            for item in request.mm_features
            if start <= item.mm_position.offset < end
        ]
        tokens = request.all_token_ids[start:end]
        if self._keys:
            return self._spec.keys(tokens, media=media, parent=self._keys[-1])
        return self._spec.keys(tokens, request.cache_salt, adapter=self.adapter, media=media)
