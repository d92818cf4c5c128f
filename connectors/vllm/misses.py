"""Gives a cause to each token of a prompt that is computed."""

from collections import Counter

from ucm.base.arrays import Bytes
from ucm.base.misses import Cause, tokens_by_cause
from ucm.connectors.vllm.shards import Found


def missed_tokens(
    found: Found, size: int, prompt_tokens: int, served_tokens: int, declined_tokens: int
) -> Counter[Cause]:
    """`served_tokens` come from vLLM's own cache or from a load, and `size` is that of the found blocks."""
    usable_end = (prompt_tokens - 1) // size * size  # the last token is always computed
    first_missing = max(found.match.blocks, -(-served_tokens // size))
    causes: Bytes = found.causes[first_missing - found.match.blocks : max(0, usable_end // size - found.match.blocks)]
    tokens = tokens_by_cause(causes, size)
    tokens[Cause.CHEAPER_TO_COMPUTE] = declined_tokens
    tokens[Cause.TOO_SHORT] = prompt_tokens - max(usable_end, served_tokens)
    return +tokens
