"""Time to first token on a real model, with its context computed, resident, or in each tier."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch

import ucm
from ucm.base.sizes import GIB
from ucm.bench import limits
from ucm.bench.figures import Figure, Job, expect, medians
from ucm.connectors import models

_HIT_ROUNDS_PER_ROUND = 5  # they are short, and so noisier


def model(job: Job) -> Iterator[Figure]:
    bench = _Bench(job)
    context_bytes = bench.context_bytes()
    disk_bytes = max(8 * GIB, 2 * (job.rounds + 2) * context_bytes)
    with job.open(disk_size=disk_bytes) as disk, job.open(host_size=2 * context_bytes) as host:
        runners = {
            "disk": bench.runner(disk),
            "unpipelined": bench.runner(cast(ucm.Store, _Unpipelined(disk))),
            "host": bench.runner(host),
        }
        bench.resident_s()  # also warms the kernels up
        misses: dict[str, Callable[[], float]] = {
            "cold": bench.cold_s,
            "miss": functools.partial(bench.miss_s, runners["disk"], disk),
        }
        seconds = medians(job.rounds, misses)
        for name in ("disk", "host"):
            runners[name].generate(bench.context, 1)
        disk.flush()
        hits = {name: functools.partial(bench.hit_s, runner) for name, runner in runners.items()}
        seconds |= medians(_HIT_ROUNDS_PER_ROUND * job.rounds, {"resident": bench.resident_s, **hits})
    ms = {name: value * 1e3 for name, value in seconds.items()}
    on_disk = f"First token, {job.context_tokens:,} tokens on disk"
    yield Figure("A prompt that misses, with its save", ms["miss"], "ms", "no cache", ms["cold"], at_most=1.05)
    yield Figure("First token, no cache", ms["cold"], "ms", "from disk", ms["disk"], at_least=15)
    yield Figure(on_disk, ms["disk"], "ms", "resident KV", ms["resident"], at_most=1.35)
    yield Figure(f"{on_disk}, pipeline off", ms["unpipelined"], "ms", "pipeline on", ms["disk"])
    yield Figure(on_disk.replace("on disk", "in host memory"), ms["host"], "ms", "resident KV", ms["resident"])


class _Bench:
    """The tokens are random: speed does not depend on them, and every question is then new."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._model = models.load_model(job.model, job.device, job.dtype)
        self._random = np.random.default_rng(0)
        self._salts = map(str, itertools.count())
        self._resident: Any = None
        self.context = self._tokens(job.context_tokens)

    def runner(self, store: ucm.Store) -> Any:
        from ucm.connectors.hf import Runner

        return Runner(self._model, store)

    def context_bytes(self) -> int:
        with self._job.open(host_size=GIB // 8) as store:
            spec: ucm.KVSpec = self.runner(store).spec
        return spec.block_bytes * ((len(self.context) + self._job.question_tokens) // spec.block_tokens + 1)

    def cold_s(self) -> float:
        return self._plain_s(self._prompt(), None)[0]

    def resident_s(self) -> float:
        """On the cache that transformers itself would have kept."""
        if self._resident is None:
            self._resident = self._plain_s(self.context, None)[1]
        seconds, _ = self._plain_s(self._tokens(self._job.question_tokens), self._resident)
        self._resident.crop(-self._job.question_tokens)
        return seconds

    def miss_s(self, runner: Any, store: ucm.Store) -> float:
        prompt, started_at = self._prompt(), time.perf_counter()
        result = runner.generate(prompt, 1, salt=next(self._salts))
        seconds = time.perf_counter() - started_at
        expect(result.reused_tokens == 0, "a new prompt hit")
        store.flush()
        return seconds

    def hit_s(self, runner: Any) -> float:
        limits.forget_cached([path for folder in self._job.folders for path in folder.iterdir()])
        result = runner.generate(self._prompt(), 1)
        expect(result.reused_tokens > len(self.context) - runner.spec.block_tokens, "a stored context missed")
        return float(result.ttft_s)

    def _plain_s(self, tokens: list[int], cache: Any) -> tuple[float, Any]:
        from transformers import DynamicCache

        from ucm.connectors.hf.model import cache_argument

        cache, started_at = cache or DynamicCache(), time.perf_counter()
        with torch.inference_mode():
            inputs = torch.tensor([tokens], device=self._job.device)
            output = self._model(inputs, logits_to_keep=1, **{cache_argument(self._model): cache})
            output.logits.argmax().item()
        return time.perf_counter() - started_at, cache

    def _prompt(self) -> list[int]:
        return self.context + self._tokens(self._job.question_tokens)

    def _tokens(self, count: int) -> list[int]:
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        return [int(token) for token in self._random.integers(vocabulary, size=count)]


class _Unpipelined:
    """Stands for a store or a view of it, and returns from a load only when every layer is there."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def attach(self, *arguments: Any) -> "_Unpipelined":
        return _Unpipelined(self._inner.attach(*arguments))

    def load(self, *arguments: Any) -> ucm.Load:
        load: ucm.Load = self._inner.load(*arguments)
        load.wait()
        return load
