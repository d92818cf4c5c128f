"""The log-probabilities that a model gives to known tokens, on exact, compressed or sparse KV."""

import itertools
from collections.abc import Callable

import torch

from ucm.connectors.hf.buffers import BufferCache
from ucm.connectors.hf.compressed import CompressedCache
from ucm.connectors.hf.compressor import Compressor
from ucm.connectors.hf.decoders.sparse import SparseDecoder
from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.recurrent import open_prompt
from ucm.connectors.hf.sequence import Context

_RATED_AT_ONCE = 256  # tokens, each of which has a row of logits


def rate_exactly(context: Context, parts: Prompt, rated: list[int]) -> Result:
    model, layout, head = context.model, context.layout, [*parts, rated[:1]]
    total = sum(map(len, head)) + max(0, len(rated) - 2)
    sequence, buffers = open_prompt(context, head, total), context.allocator.allocate(layout, 1, total)
    result = Result(kv_bytes=layout.sequence_bytes(total))
    try:
        result.log_probs = _log_probs(sequence.read(buffers), rated[1:2])
        cache = BufferCache(layout, buffers, len(sequence.prompt), sequence.states)
        result.log_probs += _rate(lambda tokens: model.logits([tokens], cache, len(tokens))[0], rated[1:])
    finally:
        sequence.stop()
        sequence.settle()
    sequence.report(result)
    sequence.learn()
    return result


def rate_compressed(context: Context, compressor: Compressor, parts: Prompt, rated: list[int]) -> Result:
    with CompressedCache(context, compressor) as cache:
        if any(parts):
            cache.read_context(parts, needs_logits=False, question=rated[:1])
            cache.end_prompt()
        result = Result(log_probs=_rate(lambda tokens: cache.feed(tokens, len(tokens)), rated))
    cache.report(result)
    cache.learn()
    return result


def rate_sparsely(decoder: SparseDecoder, rated: list[int]) -> Result:
    """The decoder's prompt ends with the first token. The others are fed one by one, as if they were generated."""
    result = Result()
    try:
        result.log_probs = _log_probs(decoder.read_prompt(), rated[1:2])
        for token, following in itertools.pairwise(rated[1:]):
            result.log_probs += _log_probs(decoder.feed(token), [following])
    finally:
        decoder.finish([result])
    return result


def _rate(feed: Callable[[list[int]], torch.Tensor], tokens: list[int]) -> list[float]:
    """All but the first."""
    pieces = (tokens[start : start + _RATED_AT_ONCE + 1] for start in range(0, len(tokens) - 1, _RATED_AT_ONCE))
    return [each for piece in pieces for each in _log_probs(feed(piece[:-1]), piece[1:])]


def _log_probs(logits: torch.Tensor, tokens: list[int]) -> list[float]:
    return logits.float().log_softmax(-1)[range(len(tokens)), tokens].tolist()
