"""A case of `make bench-vllm`: the time that vLLM's scheduler spends in the connector, with a long queue.

The scheduler, the worker's connector and the daemon are real. The model is tiny and skips its attention, since a CPU
would take hours over these prompts. It ends with status 1 if the mean misses its aim.
"""

import argparse
import contextlib
import inspect
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gpu_check_models import TINY
from vllm_engine import model_folder, token_bytes

from tests.engines.servers import ENVIRONMENT
from ucm.cli.options import scratch_folder

_AIM_MS = 1
_MODEL = TINY | {"num_hidden_layers": 1, "num_key_value_heads": 1, "max_position_embeddings": 1 << 16}
_BLOCK_TOKENS = 16  # vLLM's default on a GPU
_ANSWER_TOKENS = 32
_RESIDENT_PROMPTS = 8


class Sizes(NamedTuple):
    waiting: int
    prompt_tokens: int
    step_tokens: int
    stored_prompts: int  # more than vLLM's cache holds
    timed_requests: int


_FULL = Sizes(256, 32768, 8192, 12, 64)
_TINY = Sizes(16, 1024, 256, 12, 8)


class Stopwatch:
    """Times every public call of an object, from outside."""

    def __init__(self, target: object) -> None:
        self.seconds: Counter[str] = Counter()
        self._is_inside = False
        for name, _ in inspect.getmembers(type(target), inspect.isfunction):
            if not name.startswith("_"):
                setattr(target, name, self._timed(name, getattr(target, name)))

    def take(self) -> Counter[str]:
        seconds, self.seconds = self.seconds, Counter()
        return seconds

    def _timed(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if self._is_inside:
                return call(*arguments, **keywords)
            self._is_inside, started_at = True, time.perf_counter()
            try:
                return call(*arguments, **keywords)
            finally:
                self.seconds[name] += time.perf_counter() - started_at
                self._is_inside = False

        return timed


def start_engine(sizes: Sizes, scratch: Path) -> Any:
    os.environ.update(ENVIRONMENT, XDG_RUNTIME_DIR=str(scratch))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from tests.engines.vllm import cpu_kernels
    from tests.engines.vllm.engine import Engine

    attention = cpu_kernels.cpu_attn
    attention.CPUAttentionBackendImpl.forward = lambda *_, output, **__: output.zero_()
    attention.CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [_BLOCK_TOKENS])
    length = sizes.prompt_tokens + 2 * _ANSWER_TOKENS
    prompt_bytes = length * token_bytes(_MODEL)
    # Without attention, computing would beat loading.
    options = {"host_size": 2 * (sizes.stored_prompts + sizes.timed_requests) * prompt_bytes, "load_when": "always"}
    return Engine(
        model_folder(scratch, _MODEL),
        options,
        load_format="dummy",
        block_size=_BLOCK_TOKENS,
        max_model_len=length,
        max_num_batched_tokens=sizes.step_tokens,
        max_num_seqs=256,
        kv_cache_memory_bytes=_RESIDENT_PROMPTS * prompt_bytes,
        enable_prefix_caching=True,
        async_scheduling=True,
    )


def arrivals(engine: Any, sizes: Sizes) -> Iterator[list[int]]:
    """Stored prompts and new ones, in turns."""
    dice = np.random.default_rng(0)
    new = (dice.integers(_MODEL["vocab_size"], size=sizes.prompt_tokens).tolist() for _ in itertools.count())
    stored = list(itertools.islice(new, sizes.stored_prompts))
    for prompt in stored:
        engine.ask(prompt, 1)
    return itertools.chain.from_iterable(zip(itertools.cycle(stored), new))


def measure(engine: Any, sizes: Sizes) -> float:
    """Prints the figures, and returns the mean in milliseconds."""
    prompts, scheduler = arrivals(engine, sizes), engine.scheduler
    stopwatch, schedule = Stopwatch(scheduler.connector), scheduler.schedule
    step_tokens: list[int] = []

    def counted_schedule(*arguments: Any, **keywords: Any) -> Any:
        output = schedule(*arguments, **keywords)
        step_tokens.append(output.total_num_scheduled_tokens)
        return output

    def step() -> Counter[str]:
        while scheduler.get_request_counts()[1] < sizes.waiting:
            engine.add(next(prompts), _ANSWER_TOKENS)
        engine.step()
        return stopwatch.take()

    scheduler.schedule = counted_schedule
    first_s, steps = step().total(), []
    engine.outputs.clear()
    step_tokens.clear()
    while sum(output.finished for output in engine.outputs.values()) < sizes.timed_requests:
        steps.append(step())
    # An engine that waits for a load spins through empty steps, which would thin the mean out.
    passes, by_call = np.count_nonzero(step_tokens), sum(steps, Counter[str]())
    mean_ms = float(1e3 * by_call.total() / passes)
    hits = sum(output.finished and output.num_cached_tokens > 0 for output in engine.outputs.values())
    print(f"\nscheduler-step: the connector adds {mean_ms:.3f} ms to a step; the aim is under {_AIM_MS}")
    print(f"{sizes.waiting} waiting requests of {sizes.prompt_tokens:,} tokens; of those that ended, {hits} were hits")
    print(f"{passes} steps ran the model, and the time of {len(step_tokens) - passes} empty ones is shared among them")
    print(f"{'the longest step':40}{1e3 * max(each.total() for each in steps):10.3f} ms")
    print(f"{'the first step, as the queue fills':40}{1e3 * first_s:10.3f} ms, not in the mean")
    for name, seconds in by_call.most_common():
        print(f"{name:40}{1e3 * seconds / passes:10.3f} ms a step")
    return mean_ms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    sizes = _TINY if parser.parse_args().tiny else _FULL
    with scratch_folder() as scratch, contextlib.closing(start_engine(sizes, scratch)) as engine:
        return int(measure(engine, sizes) >= _AIM_MS)


if __name__ == "__main__":
    sys.exit(main())
