"""What a request asks for, where its documents are, and how its prompt is kept apart from exact ones."""

import itertools
import logging
from collections.abc import Collection
from typing import Any, NamedTuple

from vllm.v1.request import Request

from ucm.base.keys import digest_of

_log = logging.getLogger(__name__)

# In another prompt, a text's first and last tokens may merge with their neighbours. A role's name is among the first.
START_MARGIN_TOKENS, END_MARGIN_TOKENS = 6, 2


class Wishes(NamedTuple):
    """From `kv_transfer_params.ucm`."""

    chunk: bool = False
    compress: bool | int = False  # or so many of the prompt's first tokens
    reuse: bool = True

    @classmethod
    def read(cls, request: Request) -> "Wishes":
        parameters = request.kv_transfer_params or {}
        given: Any = parameters.get("ucm")
        own = {name: given[name] for name in cls._fields if name in given} if isinstance(given, dict) else {}
        if any(not isinstance(value, int if name == "compress" else bool) for name, value in own.items()):
            _log.warning("a request is answered exactly, since its hint is not true or false: %.200r", own)
            return cls(reuse=False)
        # These need each token's own KV, or more than tokens make theirs.
        is_special = request.mm_features or request.resumable or request.skip_reading_prefix_cache
        return cls(reuse=False) if is_special or parameters.get("do_remote_decode") else cls(**own)


def texts_in(tokens: list[int], special_tokens: Collection[int]) -> list[range]:
    """What lies between a chat template's marks."""
    marks = [-1, *(place for place, token in enumerate(tokens) if token in special_tokens), len(tokens)]
    return [range(before + 1, after) for before, after in itertools.pairwise(marks)]


def fork_hashes(request: Request, first_block: int, mark: bytes) -> None:
    """vLLM's prefix cache then shares these blocks, and all that follow, only among requests with the same mark.

    The first block must be full, since later hashes are made from the last one.
    """
    request.block_hashes[first_block:] = [digest_of(mark, each) for each in request.block_hashes[first_block:]]


def unfork_hashes(request: Request) -> None:
    request.block_hashes.clear()
    request.update_block_hashes()


def replace_prompt(request: Request, tokens: list[int]) -> None:
    """Of a request that has no KV."""
    request._all_token_ids[: request.num_prompt_tokens] = tokens  # noqa: SLF001
    request.prompt_token_ids, request.num_prompt_tokens = tokens, len(tokens)
    unfork_hashes(request)
