"""Sparse against dense decoding: one layer of a large model, and all of a real one."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

import ucm
from ucm.attention.plain import LayerTraits
from ucm.bench.figures import Figure, Job, expect, medians, seconds_of
from ucm.connectors import models
from ucm.evaluate.passages import reference_passages
from ucm.sparse import Sparse, SparseStats
from ucm.sparse.kv import SparseKV
from ucm.sparse.offload import Offload
from ucm.sparse.plan import Plan
from ucm.transfer.pages import row_pages

_HEADS, _QUERY_HEADS, _DIM, _BLOCK_TOKENS = 8, 32, 128, 16  # of Llama 3.1 8B
_BUDGET_TOKENS = 2048
_TARGET_TOKENS = 32768
_STEPS_PER_ROUND = 5

_MODEL_TOKENS, _NEW_TOKENS = 7500, 48


def layer(job: Job) -> Iterator[Figure]:
    for tokens in (8192, _TARGET_TOKENS, 65536, 131072):
        if tokens * _HEADS * 2 * _DIM * getattr(torch, job.dtype).itemsize <= job.total_bytes:
            with torch.inference_mode():
                dense_ms, sparse_ms = _time_layer(job, tokens)
            name, least = f"Dense attention, one layer, {tokens:,} tokens", 3 if tokens == _TARGET_TOKENS else None
            yield Figure(name, dense_ms, "ms", f"sparse, reading {_BUDGET_TOKENS:,}", sparse_ms, at_least=least)


def _time_layer(job: Job, tokens: int) -> tuple[float, float]:
    """Every query is new and random, which is the pool's worst case: nearly all chosen blocks are fetched."""
    traits = LayerTraits(_HEADS, _QUERY_HEADS, _DIM, _DIM, getattr(torch, job.dtype))
    spec = ucm.KVSpec("one layer", 1, _HEADS, _DIM, job.dtype, _BLOCK_TOKENS)
    rows, rounds = torch.randn(_HEADS, tokens, 2 * _DIM).to(job.device, traits.dtype), _STEPS_PER_ROUND * job.rounds
    keys, values = (each[None].contiguous() for each in rows.chunk(2, -1))
    setting = Sparse(budget_tokens=_BUDGET_TOKENS, dense_layers=0)
    plan = Plan(setting, [traits], _BLOCK_TOKENS, tokens, tokens + rounds, rows.device)

    def queries(heads: int) -> torch.Tensor:
        return torch.randn(1, heads, _QUERY_HEADS // heads, _DIM).to(job.device, traits.dtype)

    def dense_s(heads: int) -> float:
        attention, own = torch.nn.functional.scaled_dot_product_attention, queries(heads)
        return seconds_of(lambda: attention(own, keys, values, enable_gqa=heads > _HEADS).sum().item())

    def sparse_s() -> float:
        own, started_at = queries(_QUERY_HEADS)[0], time.perf_counter()
        with kv.stepping(1):
            kv.attend(0, own, rows[:, :1], _DIM**-0.5).sum().item()
        return time.perf_counter() - started_at

    with job.open(host_size=2 * rows.nbytes) as store:
        names, pages = spec.keys(range(tokens)), row_pages(rows, _BLOCK_TOKENS)
        store.attach(spec, [pages]).save(names, range(len(names))).wait()
        kv = SparseKV(plan, Offload(store, spec, names, rows.device), SparseStats())
        kv.start(tokens - 1)
        with kv.reading():
            kv.attend(0, queries(_QUERY_HEADS)[0].expand(-1, _BLOCK_TOKENS, -1), rows[:, -_BLOCK_TOKENS:], 1.0)
        kv.end_prompt(1)
        expect(kv.seen_tokens == tokens, "the store lost the context")
        # Dense attention gets the faster of its two ways to serve a group of query heads.
        ways = {"by head": lambda: dense_s(_QUERY_HEADS), "by group": lambda: dense_s(_HEADS), "sparse": sparse_s}
        seconds = medians(rounds, ways)
        kv.close()
    return 1e3 * min(seconds["by head"], seconds["by group"]), 1e3 * seconds["sparse"]


def model(job: Job) -> Iterator[Figure]:
    from ucm.connectors.hf import Runner

    text = reference_passages(0, 1, _MODEL_TOKENS)[0].text
    prompt = models.load_tokenizer(job.model).encode(text, verbose=False)[:_MODEL_TOKENS]
    loaded = models.load_model(job.model, job.device, job.dtype)
    loaded.generation_config.eos_token_id = None
    with job.open(host_size=job.total_bytes // 8) as store:
        context_bytes = Runner(loaded, store).spec.block_bytes * (_MODEL_TOKENS + _NEW_TOKENS) // _BLOCK_TOKENS
    with job.open(host_size=2 * context_bytes) as host, job.open(disk_size=8 * context_bytes) as disk:
        dense, on_disk = Runner(loaded, host), Runner(loaded, disk)
        runners = {
            "dense": dense,
            "in host memory": dense.with_options(sparse=Sparse()),
            "on disk": on_disk.with_options(sparse=Sparse(prefetch=False)),
            "on disk, prefetching": on_disk.with_options(sparse=Sparse(prefetch=True)),
        }
        results: dict[str, Any] = {}

        def step_ms(name: str) -> float:
            times: list[float] = []
            results[name] = runners[name].generate(
                prompt, _NEW_TOKENS, on_token=lambda _: times.append(time.perf_counter())
            )
            return 1e3 * statistics.fmean(later - earlier for earlier, later in itertools.pairwise(times))

        ms = medians(job.rounds, {name: functools.partial(step_ms, name) for name in runners})
    for name in list(runners)[1:]:
        most = 1 if name == "in host memory" else None
        yield Figure(
            f"A sparse step, {len(prompt):,} tokens {name}", ms[name], "ms", "dense", ms["dense"], at_most=most
        )
        yield Figure(f"Chosen blocks that were resident, {name}", 100 * results[name].sparse.pool_hit_ratio, "%")
    held_mib = {name: result.kv_bytes / 2**20 for name, result in results.items()}
    yield Figure("KV and summaries held", held_mib["in host memory"], "MiB", "dense", held_mib["dense"], at_most=0.5)
