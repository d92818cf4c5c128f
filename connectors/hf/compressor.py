"""A compression setting, checked against one model."""

from dataclasses import dataclass

from ucm.attention.plain import LayerTraits
from ucm.attention.scorers.kvzip import KVzip, Wording
from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.compression.cap import Cap
from ucm.compression.settings import Compress
from ucm.connectors.hf.model import Model
from ucm.connectors.wording import kvzip_wording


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
        needs_wording = isinstance(setting.scorer, KVzip)
        return cls(setting, traits, kvzip_wording(model.tokenizer) if needs_wording else Wording())
