"""Where a request's documents are, and how its prompt is kept apart from exact ones."""

import itertools
from collections.abc import Collection

from vllm.v1.request import Request

from ucm.base.keys import digest_of

# In another prompt, a text's first and last tokens may merge with their neighbours. A role's name is among the first.
START_MARGIN_TOKENS, END_MARGIN_TOKENS = 6, 2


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
