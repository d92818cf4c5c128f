"""What a request asks for in `kv_transfer_params.ucm`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.request import Request

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import MAX_TTL_S, parse_seconds

_log = logging.getLogger(__name__)

_MOST_NAMES = 32


def _switch_or_count(name: str, value: Any) -> bool | int:
    if not isinstance(value, int):
        raise InvalidArgumentError(f"{name} must be true, false or a number of tokens, not {value!r:.60}")
    return value


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("save", "ended", "prefetch", "chunk", "reuse"), checks.switch),
    **dict.fromkeys(("pin_s", "prefetch_in_s"), parse_seconds),
    "ttl_s": partial(parse_seconds, most=MAX_TTL_S),
    "compress": _switch_or_count,
}
# What a malformed one stands for: nothing is kept, and the answer is exact.
_CAUTIOUS = {"save": {"save": False}} | {name: {"reuse": False} for name in ("chunk", "reuse", "compress")}


class Wishes(NamedTuple):
    save: bool = True
    ttl_s: float = 0
    ended: bool = False
    pin_s: float = 0
    prefetch: bool = False
    prefetch_in_s: float = 0
    chunk: bool = False
    compress: bool | int = False  # or so many of the prompt's first tokens
    reuse: bool = True

    @classmethod
    def read(cls, request: Request) -> "Wishes":
        """A malformed one is logged, and never fails its request or the others."""
        parameters = request.kv_transfer_params or {}
        wishes = cls(**_parsed(parameters.get("ucm")))
        # These need each token's own KV, or more than tokens make theirs.
        is_special = request.mm_features or request.resumable or request.skip_reading_prefix_cache
        if is_special or parameters.get("do_remote_decode"):
            wishes = wishes._replace(reuse=False, chunk=False, compress=False)
        if not wishes.save:
            wishes = wishes._replace(chunk=False, compress=False)
        return wishes


def _parsed(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, dict) or len(given) > _MOST_NAMES:
        _log.warning("a request's hints are ignored: `ucm` must be an object with a few of %s", ", ".join(_PARSERS))
        return {"save": False} if "save" in str(given) else {}
    parsed: dict[str, Any] = {}
    cautious: dict[str, Any] = {}
    for name, value in given.items():
        try:
            if value is not None:
                parsed[name] = _PARSERS[checks.one_of("hint", name, _PARSERS)](name, value)
        except InvalidArgumentError as error:
            _log.warning("a request's hint is malformed: %.200r", str(error))
            cautious |= _CAUTIOUS.get(name, {})
    if cautious.get("reuse") is False:
        cautious |= {"chunk": False, "compress": False}
    return parsed | cautious
