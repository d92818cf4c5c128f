"""The keys of a request's blocks. vLLM's own hashes cover neither the weights nor what an image shows."""

import json
import re
import threading
from collections.abc import Iterable
from typing import Any

from transformers import PretrainedConfig
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.request import Request

from ucm.base.keys import Media, chain, digest_of, pack_tokens
from ucm.base.owners import owner_of
from ucm.base.spec import KVSpec
from ucm.connectors.vllm.messages import Origin

_MODEL_FIELDS = ("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl", "convert_type")
_MEDIA_FIELDS = ("video_pruning_rate", "video_pruning_method")
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
_NAME_DIGITS = 8
_ROPE_BY_LENGTH = re.compile(r'"(rope_)?type": "(longrope|su|dynamic)"')


def chain_spec(config: VllmConfig, version: str, weights: str | None, shards: Iterable[KVSpec], tokens: int) -> KVSpec:
    """Its keys, one for each `tokens`, cover all ranks and whatever but the weights changes what the model computes."""
    model, lora, speculation = config.model_config, config.lora_config, config.speculative_config
    described = {
        "vllm": version,
        "shards": sorted(shard.namespace.hex() for shard in shards),
        "model": _computation(model),
        "cache_dtype": config.cache_config.cache_dtype,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "lora": lora and [lora.lora_dtype, sorted(lora.target_modules or []), lora.enable_tower_connector_lora],
        "media": model.multimodal_config and [getattr(model.multimodal_config, name, None) for name in _MEDIA_FIELDS],
    }
    if speculation and (speculation.use_eagle() or speculation.uses_draft_model()):
        draft = _computation(speculation.draft_model_config)
        described["draft"] = [speculation.method, config.num_prefill_lookahead_tokens, draft]
    variant = json.dumps(described, sort_keys=True, default=str)
    return KVSpec("vllm", 1, 1, 1, "uint8", tokens, weights=weights or "", variant=variant)


def model_name(model: ModelConfig) -> str:
    """For listing and clearing. It is part of the keys, so no path is in it."""
    described = json.dumps(_chosen_fields(model.hf_config), sort_keys=True)
    return f"{model.hf_config.model_type}-{digest_of(described.encode()).hex()[:_NAME_DIGITS]}"


def _computation(model: ModelConfig) -> list[Any]:
    text = json.dumps(_chosen_fields(model.hf_config), sort_keys=True)
    length = model.max_model_len if _ROPE_BY_LENGTH.search(text) else None  # it then chooses the frequencies
    return [model.hf_config.model_type, text, length, *(getattr(model, name, None) for name in _MODEL_FIELDS)]


def _chosen_fields(config: PretrainedConfig) -> dict[str, Any]:
    """Those that are not at their default, so that a field which a release adds changes no key."""
    try:
        defaults = json.loads(type(config)().to_json_string(use_diff=False))
    except Exception:  # some classes have no defaults, and each fails in its own way
        defaults = json.loads(PretrainedConfig().to_json_string(use_diff=False))
    chosen = {}
    for name, value in json.loads(config.to_json_string(use_diff=False)).items():
        if isinstance(inner := vars(config).get(name), PretrainedConfig):
            chosen[name] = [inner.model_type, _chosen_fields(inner)]
        elif name not in _PROVENANCE and (name not in defaults or value != defaults[name]):
            chosen[name] = value
    return chosen


class Chain:
    """One request's keys, made as its tokens come.

    The layers of EAGLE and MTP drafters read `lookahead_tokens` past each position, so a key covers those too.
    `media` has a digest for each of the request's items, or None where there is none.
    `context_name` is that of the compressed context which its first tokens stand for.
    """

    def __init__(
        self,
        spec: KVSpec,
        request: Request,
        origin: Origin,
        media: list[bytes | None],
        lookahead_tokens: int,
        context_name: bytes | None = None,
    ) -> None:
        self.origin = origin
        self.root = spec.root_key(request.cache_salt, origin.digest)
        self.owner = owner_of(request.cache_salt)  # its keys do not carry that, since they go to the workers
        self._spec = spec
        self._request = request
        self._media = media
        self._lookahead_tokens = lookahead_tokens
        self._last_link = digest_of(self.root, context_name) if context_name else bytes(self.root)
        self._keys: list[bytes] = []
        self._lock = threading.Lock()  # a lookup's thread makes the prompt's keys

    @property
    def named_tokens(self) -> int:
        """How many leading tokens the keys can cover."""
        request = self._request
        end = request.num_tokens - request.resumable  # more input takes the last token's place
        for item, digest in zip(request.mm_features, self._media, strict=False):
            if digest is None:
                end = min(end, item.mm_position.offset)
        return max(0, int(end) - self._lookahead_tokens)

    def keys(self, end_token: int, block_tokens: int) -> list[bytes]:
        """For the blocks of this size before `end_token`."""
        with self._lock:
            self._extend(end_token)
        stride = block_tokens // self._spec.block_tokens
        return self._keys[stride - 1 : end_token // self._spec.block_tokens : stride]

    def _extend(self, end_token: int) -> None:
        own_tokens = self._spec.block_tokens
        if (start := len(self._keys) * own_tokens) + own_tokens <= end_token:
            links = self._hash(self._last_link, start, end_token, own_tokens)
            self._last_link = links[-1]
            if ahead := self._lookahead_tokens:
                ends = range(start + own_tokens, end_token + 1, own_tokens)
                links = [self._hash(link, end, end + ahead, ahead)[0] for link, end in zip(links, ends, strict=True)]
            self._keys += links

    def _hash(self, parent: bytes, start: int, end: int, step_tokens: int) -> list[bytes]:
        media = [
            Media(item.mm_position.offset - start, digest)
            for item, digest in zip(self._request.mm_features, self._media, strict=False)
            if digest and start <= item.mm_position.offset < end
        ]
        return chain(parent, pack_tokens(self._request.all_token_ids[start:end]), step_tokens, media)
