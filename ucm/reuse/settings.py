"""How to choose the tokens that are computed again, and how many."""

from dataclasses import KW_ONLY, dataclass

from ucm.attention.selection import SELECTIONS
from ucm.base import checks, spelling
from ucm.base.errors import InvalidArgumentError

_START_TOKENS, _MAX_START_TOKENS = 16, 1 << 20


@dataclass(frozen=True)
class ChunkReuse:
    """`recompute` is the share of the chunks' work that is done again, from 0 (fast) to 1 (exact)."""

    method: str = "adaptive"
    recompute: float | None = None
    _: KW_ONLY
    threshold: float = 0.02
    start_tokens: int | None = None
    learn: bool = True

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, SELECTIONS)
        if self.recompute is not None:
            if not self.has_share:
                raise InvalidArgumentError(f"method {self.method!r} takes no recompute")
            object.__setattr__(self, "recompute", checks.share("recompute", self.recompute))
        object.__setattr__(self, "threshold", checks.share("threshold", self.threshold))
        if self.start_tokens is not None:
            start_tokens = checks.whole_number("start_tokens", self.start_tokens, 0, _MAX_START_TOKENS)
            object.__setattr__(self, "start_tokens", start_tokens)
        checks.switch("learn", self.learn)

    @classmethod
    def parse(cls, text: str) -> "ChunkReuse":
        """From a method and NAME=VALUE pairs: "adaptive,recompute=0.3"."""
        return spelling.read(cls, text, "adaptive,recompute=0.3")

    def __str__(self) -> str:
        return spelling.write(self)

    @property
    def has_share(self) -> bool:
        return SELECTIONS[self.method].default_share is not None

    @property
    def recomputed_share(self) -> float:
        return (SELECTIONS[self.method].default_share or 0.0) if self.recompute is None else self.recompute

    def repaired_start_tokens(self, has_sinks: bool) -> int:
        """`has_sinks` says that the chunks were computed with nothing before them."""
        if self.start_tokens is not None:
            return self.start_tokens
        return _START_TOKENS if has_sinks or self.method == "epic" else 0
