"""A compression setting, checked against one model."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

from ucm.attention.plain import LayerTraits
from ucm.attention.scorers.kvzip import KVzip, Wording
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.compression.cap import Cap
from ucm.compression.settings import Compress
from ucm.connectors.hf.model import Model

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compressor:
    setting: Compress
    traits: list[LayerTraits]
    wording: Wording

    @classmethod
    def of(cls, setting: Compress, model: Model, traits: list[LayerTraits]) -> "Compressor":
        for layer in traits:
            if reason := setting.scorer.why_unfit(layer):
                raise UnsupportedModelError(f"{setting.method} cannot compress {type(model.module).__name__}: {reason}")
        if isinstance(ratios := setting.layers, tuple):
            heads = [layer.kv_heads for layer in traits]
            given = [len(own) if isinstance(own, tuple) else count for own, count in zip(ratios, heads, strict=False)]
            if len(ratios) != len(heads) or given != heads:
                raise InvalidArgumentError(
                    f"layers must have {len(heads)} ratios, or lists of {heads[0]}, one for each KV head"
                )
        if setting.is_capped:
            Cap(setting, traits)
        vocabulary = model.module.get_input_embeddings().weight.shape[0]
        needs_wording = isinstance(setting.scorer, KVzip)
        return cls(
            setting, traits, _wording(model.module.config.name_or_path, vocabulary) if needs_wording else Wording()
        )


@functools.lru_cache(maxsize=16)
def _wording(model_name: str, vocabulary: int) -> Wording:
    """From the tokenizer that came with the model."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False) if model_name else None
    except Exception:  # the hub, JSON and each tokenizer raise their own kinds
        tokenizer = None
    if tokenizer is None or len(tokenizer) > vocabulary:
        _log.warning("the model has no tokenizer beside it, so kvzip repeats the context with no instruction")
        return Wording()
    opening, closing, mark = "", "\n", "<the user's text>"
    if tokenizer.chat_template:
        options: dict[str, Any] = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
        opening, _, closing = str(
            tokenizer.apply_chat_template([{"role": "user", "content": mark}], **options)
        ).partition(mark)
    repeat = "\n\nRepeat the previous context exactly."
    go_on = "\n\nRepeat the part of the previous context exactly, starting with"
    return Wording(
        *(tuple(tokenizer.encode(text, add_special_tokens=False)) for text in (opening, repeat, go_on, closing))
    )
