"""Beam search, which is transformers' own, behind the stored prefix."""

import time

from ucm.connectors.hf.generation import Prompt, Result
from ucm.connectors.hf.request import Request
from ucm.connectors.hf.sequence import Context
from ucm.connectors.hf.user_cache import UCMCache


def search_beams(context: Context, request: Request, prompt: Prompt, started_at: float) -> Result:
    model, width = context.model, sum(map(len, prompt))
    with UCMCache(context, [prompt]) as cache:
        arguments = request.generate_arguments(prompt) | {model.cache_argument: cache, "return_dict_in_generate": True}
        output = model.module.generate(**arguments)
        result = Result(reused_tokens=cache.reused_tokens, ttft_s=time.perf_counter() - started_at)
        result.kv_bytes = request.beams * context.layout.sequence_bytes(cache.get_seq_length())
    lengths = (output.beam_indices >= 0).sum(1).tolist()  # a sequence that ended early is padded
    sequences = [row[width : width + length] for row, length in zip(output.sequences.tolist(), lengths, strict=True)]
    result.tokens, result.sequences = sequences[0], sequences if request.sequences > 1 else None
    return result
