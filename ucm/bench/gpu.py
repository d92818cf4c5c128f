"""Loads into a GPU's pages: their rate beside one pinned copy, and what they cost a model that is running."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import ucm
from ucm.base.sizes import KIB, format_size
from ucm.bench import limits
from ucm.bench.figures import Figure, Job, PartUnavailableError, expect, medians, seconds_of
from ucm.bench.workload import random_memory

_TARGETS = {32 * KIB: 0.9, 4 * KIB: 0.75}  # by the bytes of a page: the first goes by DMA, the second by the kernel
_MOST_SLOWDOWN = 1.05
_TRIALS_PER_ROUND = 3
_TRIAL_S = 0.2  # of the model, so that several loads fall into one

_LAYERS, _HEAD_DIM = 32, 64
_HEAD_PAGE_BYTES = 4 * KIB  # K and V of 16 tokens, in bf16

_WIDTH, _INNER_WIDTH = 4096, 14336  # as in Llama 3.1 8B
_DISTINCT_LAYERS = 4  # far more weights than a GPU's cache holds
_STEP_TOKENS = {"Prefill": 2048, "Decoding": 32}  # bound by arithmetic, and by memory


def gpu(job: Job) -> Iterator[Figure]:
    if torch.device(job.device).type != "cuda":
        raise PartUnavailableError("the part gpu needs --device cuda")
    yield from measure(job, limits.GpuCopy(job.total_bytes, job.device, from_host=True))


def measure(job: Job, pinned_copy: Callable[[], float]) -> Iterator[Figure]:
    model = _Model(job.device)
    for page_bytes, target in _TARGETS.items():
        label = f"pages of {format_size(page_bytes)}"
        with job.open(host_size=job.total_bytes) as store:
            prompt = _StoredPrompt(store, job, page_bytes)
            prompt.load_s()  # the first compiles the kernel
            seconds = medians(_TRIALS_PER_ROUND * job.rounds, {"limit": pinned_copy, "load": prompt.load_s})
            rates = {name: job.total_bytes / value / 1e9 for name, value in seconds.items()}
            yield Figure(f"Load into GPU {label}", rates["load"], "GB/s", "one pinned copy", rates["limit"], target)
            for name, tokens in _STEP_TOKENS.items():
                alone = model.trial(tokens)
                seconds = medians(job.rounds, {"alone": alone, "loaded": functools.partial(prompt.under_loads, alone)})
                ms = {kind: value * 1e3 for kind, value in seconds.items()}
                title = f"{name} step under loads, {label}"
                yield Figure(title, ms["loaded"], "ms", "with no loads", ms["alone"], at_most=_MOST_SLOWDOWN)


class _StoredPrompt:
    """It is loaded in one call, into other pages than it was saved from. Each trial's bytes are compared."""

    def __init__(self, store: ucm.Store, job: Job, page_bytes: int) -> None:
        spec = ucm.KVSpec("bench", _LAYERS, page_bytes // _HEAD_PAGE_BYTES, _HEAD_DIM, "bfloat16")
        blocks = job.total_bytes // spec.block_bytes
        self._memory = random_memory(job.total_bytes, job.device).view(_LAYERS, blocks, page_bytes)
        self._device = self._memory.device
        pages = self._memory.view(torch.bfloat16).view(_LAYERS, blocks, *spec.page_shape())
        self._kv = store.attach(spec, list(pages))
        self._keys = spec.keys(range(blocks * spec.block_tokens))
        expect(self._kv.save(self._keys, range(blocks)).wait() == blocks, "a save fell short")
        self._page_ids = np.random.default_rng(0).permutation(blocks)
        self._right = self._memory[:, self._page_ids.argsort().tolist()]

    def load_s(self) -> float:
        self._erase()
        seconds = seconds_of(lambda: self._await(self._start()))
        self._compare()
        return seconds

    def under_loads(self, trial: Callable[[], float]) -> float:
        self._erase()
        has_begun, may_end = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(self._keep_loading, has_begun, may_end)
            loading.add_done_callback(lambda _: has_begun.set())
            try:
                has_begun.wait()
                seconds = trial()
            finally:
                may_end.set()
            loading.result()
        self._compare()
        return seconds

    def _keep_loading(self, has_begun: threading.Event, may_end: threading.Event) -> None:
        """Two at a time, so that the link never rests. From the model's own stream, they would wait for its steps."""
        api = torch.get_device_module(self._device)
        with api.stream(api.Stream(self._device)):
            load = self._start()
            has_begun.set()
            while not may_end.is_set():
                earlier, load = load, self._start()
                self._await(earlier)
            self._await(load)

    def _start(self) -> ucm.Load:
        return self._kv.load(self._keys, self._page_ids)

    def _await(self, load: ucm.Load) -> None:
        expect(load.wait() == len(self._keys), "a load fell short")

    def _erase(self) -> None:
        self._memory.zero_()
        _finish_stream(self._device)

    def _compare(self) -> None:
        expect(torch.equal(self._memory, self._right), "a load gave other bytes than were saved")


class _Model:
    """The feed-forward products of a decoder, which are most of its work. Random weights need no download."""

    def __init__(self, device: str) -> None:
        self._draw = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        self._layers = [
            (self._draw(_WIDTH, _INNER_WIDTH) * _WIDTH**-0.5, self._draw(_INNER_WIDTH, _WIDTH) * _INNER_WIDTH**-0.5)
            for _ in range(_DISTINCT_LAYERS)
        ] * (_LAYERS // _DISTINCT_LAYERS)

    def trial(self, tokens: int) -> Callable[[], float]:
        """It answers the seconds of one step."""
        states = self._draw(tokens, _WIDTH)
        self._step_s(states, 1)  # the first chooses the kernels
        return functools.partial(self._step_s, states, math.ceil(_TRIAL_S / self._step_s(states, 1)))

    def _step_s(self, states: torch.Tensor, steps: int) -> float:
        started_at = time.perf_counter()
        for up, down in self._layers * steps:
            torch.nn.functional.silu(states @ up) @ down
        _finish_stream(states.device)
        return (time.perf_counter() - started_at) / steps


def _finish_stream(device: torch.device) -> None:
    """A wait for the whole device would take in the loads."""
    torch.get_device_module(device).current_stream(device).record_event().synchronize()
