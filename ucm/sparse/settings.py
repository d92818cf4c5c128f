"""How to choose blocks, and how many."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ucm.attention.blocks.gsa import Geometric
from ucm.attention.blocks.summaries import Mean, Quest, Scorer
from ucm.base import checks, spelling
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import parse_seconds
from ucm.base.sizes import parse_size
from ucm.base.spec import MAX_LAYERS

SCORERS: dict[str, Scorer] = {"gsa": Geometric(), "quest": Quest(), "mean": Mean()}

_DEFAULT_KEEP = 0.25
_MAX_TOKENS = 1 << 30


@dataclass(frozen=True)
class Sparse:
    """Each decoding step reads the share `keep` of the blocks, which `method` chooses. docs/sparse.md has every field.

    The budget is the least that `keep`, `budget_tokens`, `max_bytes`, `step_s` and `shared_tokens` allow. With none
    of them, `keep` is 0.25.
    """

    method: str = "gsa"
    keep: float | None = None
    _: KW_ONLY
    budget_tokens: int | None = None
    max_bytes: int | str | None = None
    step_s: float | None = None
    shared_tokens: int | None = None
    min_tokens: int = 256
    dense_below: int = 512
    dense_layers: int | Sequence[int] = 2
    sink_blocks: int = 1
    recent_blocks: int = 2
    prefetch: bool | None = None
    audit: bool = False

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, SCORERS)
        normal: dict[str, Any] = {"dense_layers": _layers(self.dense_layers)}
        if self.keep is not None:
            normal["keep"] = checks.share("keep", self.keep, may_be_zero=False)
        if self.max_bytes is not None:
            normal["max_bytes"] = max(1, parse_size("max_bytes", self.max_bytes))
        if self.step_s is not None:
            normal["step_s"] = parse_seconds("step_s", self.step_s)
        for name in ("budget_tokens", "shared_tokens"):
            if (value := getattr(self, name)) is not None:
                normal[name] = checks.whole_number(name, value, 1, _MAX_TOKENS)
        for name in ("min_tokens", "dense_below", "sink_blocks", "recent_blocks"):
            normal[name] = checks.whole_number(name, getattr(self, name), 0, _MAX_TOKENS)
        if self.prefetch is not None:
            checks.switch("prefetch", self.prefetch)
        checks.switch("audit", self.audit)
        for name, value in normal.items():
            object.__setattr__(self, name, value)

    @classmethod
    def parse(cls, text: str) -> "Sparse":
        """From a method and NAME=VALUE pairs: "gsa,keep=0.25"."""
        return spelling.read(cls, text, "gsa,keep=0.25")

    def __str__(self) -> str:
        return spelling.write(self)

    @property
    def has_limit(self) -> bool:
        return bool(self.budget_tokens or self.max_bytes or self.step_s or self.shared_tokens)

    @property
    def kept_share(self) -> float:
        return self.keep or (1.0 if self.has_limit else _DEFAULT_KEEP)

    def dense_among(self, layers: int) -> set[int]:
        if isinstance(self.dense_layers, int):
            return set(range(min(layers, self.dense_layers)))
        if max(self.dense_layers, default=0) >= layers:
            raise InvalidArgumentError(
                f"dense_layers names {max(self.dense_layers)}, and the model has {layers} layers"
            )
        return set(self.dense_layers)


def _layers(value: Any) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple | range):
        return tuple(checks.whole_number("each of dense_layers", layer, 0, MAX_LAYERS) for layer in value)
    return checks.whole_number("dense_layers", value, 0, MAX_LAYERS)
