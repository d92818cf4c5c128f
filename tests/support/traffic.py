"""Traces, and their replay through a real store."""

import numpy as np
import torch

import ucm
from ucm.planner.traces import Trace

SMALL = ucm.KVSpec("small", layers=1, kv_heads=1, head_dim=8, dtype="float16")


def trace_of(prompts):
    """Each prompt is a list of anything that names its blocks, with their prefixes."""
    numbers, lengths = {}, np.array([len(prompt) for prompt in prompts])
    ids = np.array([numbers.setdefault(block, len(numbers) + 1) for prompt in prompts for block in prompt], np.int32)
    return Trace(
        block_tokens=16,
        arrival_s=np.arange(len(prompts), dtype=float),
        input_tokens=16 * lengths,
        output_tokens=0 * lengths,
        full_blocks=lengths,
        starts=np.append(0, np.cumsum(lengths)),
        ids=ids,
        distinct_blocks=len(numbers),
    )


def hits_in_store(store, trace, spec=SMALL):
    """As an engine would: look up, load, and save."""
    kv, hits = store.attach(spec, [torch.zeros(trace.full_blocks.max(), *spec.page_shape(), dtype=torch.float16)]), []
    for start, count in zip(trace.starts, trace.full_blocks, strict=False):
        keys = spec.adopt_keys([b"%d" % each for each in trace.ids[start : start + count]])
        hit = kv.lookup(keys)
        hits.append(kv.load(keys[:hit], range(hit)).wait())
        kv.save(keys, range(count)).wait()
    return np.array(hits)
