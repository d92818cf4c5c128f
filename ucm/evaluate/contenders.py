"""What a setting gives: the options of a Runner, and how to name it. It knows no task."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ucm.base.errors import InvalidArgumentError

if TYPE_CHECKING:
    from ucm.compression import Compress


@dataclass(frozen=True)
class Contender:
    name: str
    family: str  # contenders that differ in one knob share a line of the plot
    runner_options: dict[str, Any] = field(default_factory=dict)
    is_query_agnostic: bool | None = None  # whether it chooses what to keep before it sees the question
    keep: float | None = None  # under sparse attention


CONTROL = Contender("uncompressed", "uncompressed")


def compressing(texts: Sequence[str], ratios: Sequence[float]) -> list[Contender]:
    if not texts and not ratios:
        return []
    from ucm.compression import Compress

    found: dict[str, Contender] = {}
    is_any_swept = False
    for text in texts:
        given = Compress.parse(text)
        is_swept = bool(ratios) and _leaves_ratio_open(given)
        is_any_swept |= is_swept
        for each in [replace(given, ratio=ratio) for ratio in ratios] if is_swept else [given]:
            family = re.sub(r",(ratio|max_tokens|max_bytes)=[^,]*", "", str(each))
            found.setdefault(str(each), Contender(str(each), family, {"compress": each}, is_query_agnostic=True))
    if ratios and not is_any_swept:
        raise InvalidArgumentError("--ratios needs a --compress that names an eviction method, with no ratio or cap")
    return list(found.values())


def sparse(texts: Sequence[str], keeps: Sequence[float]) -> list[Contender]:
    if not texts and not keeps:
        return []
    from ucm.sparse import Sparse

    given = [Sparse.parse(text) for text in texts]
    if keeps and all(each.keep for each in given):
        raise InvalidArgumentError("--keeps needs a --sparse that has no keep")
    swept = [replace(each, keep=keep) for each in given for keep in ([each.keep] if each.keep or not keeps else keeps)]
    return [
        Contender(
            str(each),
            str(replace(each, keep=None)),
            {"sparse": each},
            False,
            None if each.has_limit else each.kept_share,
        )
        for each in dict.fromkeys(swept)
    ]


def reusing(texts: Sequence[str], shares: Sequence[float]) -> list[Contender]:
    if not texts and not shares:
        return []
    from ucm.reuse import ChunkReuse

    given = [ChunkReuse.parse(text) for text in texts]
    swept = [each for each in given if shares and each.has_share and each.recompute is None]
    if shares and not swept:
        raise InvalidArgumentError("--recomputes needs a --reuse whose method takes a share, with no recompute")
    settings = [
        replace(each, recompute=share) for each in given for share in (shares if each in swept else [each.recompute])
    ]
    return [
        Contender(str(each), str(replace(each, recompute=None)), {"reuse": each}) for each in dict.fromkeys(settings)
    ]


def _leaves_ratio_open(setting: "Compress") -> bool:
    """Quantization alone has no ratio, and a list of `layers` is a list of ratios."""
    is_fixed = setting.ratio is not None or setting.max_tokens or setting.max_bytes or isinstance(setting.layers, tuple)
    return setting.method is not None and not is_fixed
