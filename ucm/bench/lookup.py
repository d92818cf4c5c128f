"""The scheduler's cost for one long prompt."""

from collections.abc import Iterator
from hashlib import sha256

import numpy as np
import torch

import ucm
from ucm.base.sizes import MIB
from ucm.bench.figures import Figure, Job, expect, medians, seconds_of

_TOKENS = 32768
_ROUNDS = 200


def lookup(job: Job) -> Iterator[Figure]:
    spec = ucm.KVSpec("bench", layers=1, kv_heads=1, head_dim=1, dtype="float16")
    tokens = np.random.default_rng(0).integers(128_000, size=_TOKENS).tolist()
    blocks, step = _TOKENS // spec.block_tokens, 4 * spec.block_tokens
    packed = np.array(tokens, np.uint32).tobytes()

    def bare_chain() -> None:
        key, keys = bytes(32), []
        for start in range(0, len(packed), step):
            keys.append(key := sha256(key + packed[start : start + step]).digest())

    with job.open(host_size=MIB) as store:
        kv = store.attach(spec, [torch.zeros(blocks, *spec.page_shape(), dtype=torch.float16)])
        kv.save(spec.keys(tokens), range(blocks)).wait()

        def ours() -> None:
            expect(kv.lookup(spec.keys(tokens)) == blocks, "a lookup fell short")

        seconds = medians(_ROUNDS, {"ours": lambda: seconds_of(ours), "bare": lambda: seconds_of(bare_chain)})
    name = f"Hash and look up {_TOKENS:,} tokens"
    yield Figure(name, seconds["ours"] * 1e3, "ms", "bare SHA-256 chain", seconds["bare"] * 1e3, at_most=1.5)
