"""What to compress, when, and how much."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from ucm.attention.compressed import budgets
from ucm.attention.scorers import SCORERS, Scorer
from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.quantize import FORMATS
from ucm.base.sizes import MAX_SIZE_BYTES, parse_size
from ucm.compression import spelling

_DEFAULT_RATIO = 0.5
_MAX_TOKENS = 1 << 30
_SHARES = ("alpha", "recent_share", "head_floor")
_MILDER_FORMATS = {"kivi2": "kivi4", "kivi4": "int8"}


@dataclass(frozen=True)
class Compress:
    """`method` evicts entries, and `quantize` shrinks those that stay. docs/compression.md has every field.

    `ratio` is the share of a context that is removed, before the question is read. `max_tokens` and `max_bytes`
    cap the KV at all times. With a method and none of the three, the ratio is 0.5.
    """

    method: str | None = None
    ratio: float | None = None
    _: KW_ONLY
    heads: str | None = None
    layers: str | Sequence[Any] | None = None
    quantize: str | None = None
    max_tokens: int | None = None
    max_bytes: int | str | None = None
    interval: int | None = None
    prefill_block: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        normal: dict[str, Any] = {}
        if isinstance(self.method, str) and self.method in FORMATS and self.quantize is None:
            normal |= {"method": None, "quantize": self.method}
        elif self.method is not None:
            checks.one_of("method", self.method, SCORERS)
        if self.quantize is not None:
            checks.one_of("quantize", self.quantize, FORMATS)
        if self.heads is not None:
            checks.one_of("heads", self.heads, budgets.HEADS)
        if not isinstance(self.options, Mapping):
            raise InvalidArgumentError(f"options must be a dict, not {self.options!r}")
        normal["options"] = dict(self.options)
        normal["ratio"] = None if self.ratio is None else _ratio("ratio", self.ratio)
        normal["layers"] = _layers(self.layers)
        normal["max_bytes"] = None if self.max_bytes is None else max(1, parse_size("max_bytes", self.max_bytes))
        for name in ("max_tokens", "interval", "prefill_block"):
            if (value := getattr(self, name)) is not None:
                normal[name] = checks.whole_number(name, value, 1, _MAX_TOKENS)
        for name, value in normal.items():
            object.__setattr__(self, name, value)
        if problem := self._problem():
            raise InvalidArgumentError(problem)

    @classmethod
    def parse(cls, text: str) -> "Compress":
        """From a method, a format or a preset, and NAME=VALUE pairs: "keydiff,ratio=0.75,quantize=int8"."""
        return cls._of(spelling.from_text(text))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], model: str) -> "Compress | None":
        """From a TOML file's first table whose name, a pattern, matches the model's. None if none does."""
        return spelling.from_file(path, model, cls._of)

    def __str__(self) -> str:
        given = {
            each.name: getattr(self, each.name) for each in fields(self) if getattr(self, each.name) != each.default
        }
        return spelling.to_text(given | given.pop("options") | {"options": None})

    @classmethod
    def _of(cls, given: dict[str, Any]) -> "Compress":
        own = {each.name: given.pop(each.name) for each in fields(cls) if each.name in given.keys() - {"options"}}
        return cls(**own, options=given)

    @cached_property
    def scorer(self) -> Scorer:
        kind = SCORERS[self.method] if self.method else Scorer
        defaults = (
            {each.name: each.default for each in fields(kind)} if self.method and self.method != "sage-kv" else {}
        )
        for name, value in self.options.items():
            checks.one_of(
                "option", name, [*defaults, *(each.name for each in fields(self))] if name not in defaults else [name]
            )
            _check_option(name, value, defaults.get(name))
        return kind(**self.options)

    @property
    def is_capped(self) -> bool:
        return bool(self.max_tokens or self.max_bytes)

    @property
    def removed_share(self) -> float:
        if isinstance(self.layers, tuple):
            return budgets.mean_ratio(self.layers)
        return self.ratio if self.ratio is not None else _DEFAULT_RATIO * bool(self.method and not self.is_capped)

    @property
    def head_floor(self) -> float:
        """1 for uniform budgets."""
        return self.scorer.head_floor if (self.heads or self.scorer.default_heads) == "adaptive" else 1

    @property
    def layer_budgets(self) -> Any:
        return self.layers or ("global" if self.scorer.compares_layers else "uniform")

    @property
    def changes_nothing(self) -> bool:
        return not (self.removed_share or self.is_capped or self.quantize)

    def milder(self) -> "Compress":
        """Half the ratio, half as much again under a cap, and the next finer format. A few steps change nothing."""
        ratio = self.removed_share / 2 if self.removed_share >= 0.2 else 0.0
        layers, quantize = (
            None if isinstance(self.layers, tuple) else self.layers,
            _MILDER_FORMATS.get(self.quantize or ""),
        )
        entry_growth = 2 if quantize else 4 if self.quantize else 1  # at most, by the finer format
        max_tokens = self.max_tokens and min(self.max_tokens * 3 // 2, _MAX_TOKENS)
        max_bytes = self.max_bytes and min(int(self.max_bytes) * entry_growth * 3 // 2, MAX_SIZE_BYTES)
        return replace(self, ratio=ratio, layers=layers, quantize=quantize, max_tokens=max_tokens, max_bytes=max_bytes)

    def _problem(self) -> str | None:
        scorer, is_explicit = self.scorer, isinstance(self.layers, tuple)
        is_shaped = self.heads == "adaptive" or self.layers not in (None, "uniform")
        if not self.method and (self.ratio or self.is_capped or self.prefill_block or is_shaped):
            return f"a ratio, cap, budget or prefill_block needs a method: {', '.join(SCORERS)}"
        if is_explicit and self.ratio is not None:
            return "give a ratio, or a list of them as `layers`, not both"
        if self.interval and not self.is_capped:
            return "interval needs max_tokens or max_bytes"
        if not scorer.repeats and (self.is_capped or self.prefill_block):
            return f"{self.method} chooses once, from the whole context: it takes no cap and no prefill_block"
        if is_shaped and not scorer.compares_heads:
            return f"{self.method} gives every head the same budget: leave out `heads` and `layers`"
        if self.layers == "global" and not scorer.compares_layers:
            return (
                f"layers='global' needs scores on one scale in all layers, as kvzip's are and {self.method}'s are not"
            )
        return None


def _ratio(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise InvalidArgumentError(f"{name} is the share that is removed, from 0 to below 1, not {value!r}")
    return float(value)


def _layers(value: Any) -> str | budgets.Ratios | None:
    if not isinstance(value, list | tuple) or not value:
        return None if value is None else checks.one_of("layers", value, budgets.LAYERS)
    name = "each of layers"
    return tuple(
        tuple(_ratio(name, each) for each in own) if isinstance(own, list | tuple) and own else _ratio(name, own)
        for own in value
    )


def _check_option(name: str, value: Any, default: object) -> None:
    if default is None:
        raise InvalidArgumentError(f"{name} is an argument of Compress, not one of `options`")
    if isinstance(default, bool):
        checks.switch(name, value)
    elif isinstance(default, int):
        checks.whole_number(name, value, 0, 1 << 20)
    elif not isinstance(value, numbers.Real) or not 0 <= float(value) <= (1 if name in _SHARES else math.inf):
        raise InvalidArgumentError(
            f"{name} must be a number from 0 {'to 1' if name in _SHARES else 'up'}, not {value!r}"
        )
