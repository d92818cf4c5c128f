"""A step of gpu_check.py: times one vLLM engine on a random model, and compares its hits with resident prompts.

The report is written anew after each figure, so that a step which runs out of time keeps what it has.
"""

import argparse
import importlib.util
import itertools
import json
import os
import random
import shutil
import statistics
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check_models import LLAMA_8B, TINY

_TAIL_TOKENS = 8  # beyond a prompt's last whole block, so that a hit and a resident prompt compute the same ones
_NEW_TOKENS = 32
_PROMPTS_OF_A_LENGTH = 3
_RESET_TIMEOUT_S = 20
_SAVE_S = 0.2  # for the last save of a request to land


class Sizes(NamedTuple):
    model: dict[str, Any]
    short_tokens: int
    long_tokens: int
    batch_prompts: int
    tier_bytes: int  # all prompts fit


_ON_A_GPU = Sizes(LLAMA_8B, 2048, 16384, 32, 16 << 30)
_IN_REHEARSAL = Sizes(TINY, 128, 512, 4, 64 << 20)


class Answer(NamedTuple):
    first_token_s: float
    last_token_s: float
    cached_tokens: int
    tokens: list[int]


@dataclass
class Report:
    path: str
    setup: str = ""
    why_not_run: str | None = None
    faults: list[str] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, value: float, unit: str) -> None:
        self.figures.append({"name": name, "value": value, "unit": unit})
        self.write()

    def expect(self, condition: bool, fault: str) -> None:
        if not condition:
            self.faults.append(fault)
            self.write()

    def write(self) -> None:
        (draft := Path(f"{self.path}.new")).write_text(json.dumps(asdict(self)))
        draft.replace(self.path)


class WorkerCalls:
    """vLLM adds these to its worker."""

    def draw_weights(self: Any) -> None:
        """With vLLM's dummy weights, which are tiny, an answer would not depend on its prompt's KV."""
        import torch

        torch.manual_seed(0)
        for name, parameter in self.get_model().named_parameters():
            if "norm" in name:
                parameter.data.fill_(1)
            elif "embed_tokens" in name:
                parameter.data.normal_()
            else:
                gain = 2 if "qkv_proj" in name else 1  # attention then picks out single tokens
                parameter.data.normal_(std=gain * parameter.shape[1] ** -0.5)

    def erase_kv(self: Any) -> None:
        """Or a load that copied nothing might find its prompt still in the pages."""
        import torch

        with torch.inference_mode():
            for layer in self.vllm_config.compilation_config.static_forward_context.values():
                layer.kv_cache.zero_()


class Engine:
    def __init__(self, model: Path, **arguments: Any) -> None:
        from vllm import LLM

        extension = f"{Path(__file__).stem}.{WorkerCalls.__name__}"
        self._llm = LLM(
            str(model), load_format="dummy", skip_tokenizer_init=True, worker_extension_cls=extension, **arguments
        )
        self._llm.collective_rpc("draw_weights")
        self._names = map(str, itertools.count())

    def describe(self) -> str:
        import vllm

        config = self._llm.llm_engine.vllm_config
        graphs, overlaps = config.compilation_config.cudagraph_mode, config.scheduler_config.async_scheduling
        return f"vLLM {vllm.__version__}, CUDA graphs {graphs}, asynchronous scheduling {overlaps}"

    def ask(self, prompts: list[list[int]], new_tokens: int = _NEW_TOKENS) -> list[Answer]:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        engine, names = self._llm.llm_engine, [next(self._names) for _ in prompts]
        first_token_s: dict[str, float] = {}
        answers: dict[str, Answer] = {}
        started_at = time.perf_counter()
        for name, prompt in zip(names, prompts, strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        while len(answers) < len(prompts):
            for output in engine.step():
                seconds = time.perf_counter() - started_at
                first_s = first_token_s.setdefault(output.request_id, seconds)
                if output.finished:
                    tokens = list(output.outputs[0].token_ids)
                    answers[output.request_id] = Answer(first_s, seconds, output.num_cached_tokens, tokens)
        return [answers[name] for name in names]

    def ask_in_turn(self, prompts: list[list[int]]) -> list[Answer]:
        answers = []
        for prompt in prompts:
            answers += self.ask([prompt])
            time.sleep(_SAVE_S)
        return answers

    def reset(self) -> float:
        """Empties vLLM's own cache. UCM reads all weights for the next request, so that one is timed by itself."""
        deadline = time.monotonic() + _RESET_TIMEOUT_S
        while not self._llm.reset_prefix_cache():
            if time.monotonic() > deadline:
                raise TimeoutError("vLLM refuses to reset its prefix cache")
            self.ask([[0]], 1)  # a connector gives blocks back only in a step
        self._llm.collective_rpc("erase_kv")
        return self.ask([[0]], 1)[0].first_token_s

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class Trials:
    def __init__(self, engine: Engine, sizes: Sizes, has_tier: bool, report: Report) -> None:
        self._engine = engine
        self._sizes = sizes
        self._has_tier = has_tier
        self._report = report
        self._random = random.Random(0)

    def run(self) -> None:
        self._warm_up()
        self._first_tokens(self._sizes.short_tokens)
        self._first_tokens(self._sizes.long_tokens)
        self._throughput()

    def _warm_up(self) -> None:
        """One save and one load, which may compile kernels. It also shows that other KV would change an answer."""
        prompt = self._prompt(self._sizes.short_tokens)
        half = len(prompt) // 2
        answer, other = self._engine.ask_in_turn([prompt, prompt[:half][::-1] + prompt[half:]])
        self._report.expect(answer.tokens != other.tokens, "the model's answers do not depend on the KV")
        self._engine.reset()
        self._engine.ask([prompt])
        self._report.add("First request after a reset", self._engine.reset() * 1e3, "ms")

    def _first_tokens(self, tokens: int) -> None:
        prompts = [self._prompt(tokens) for _ in range(_PROMPTS_OF_A_LENGTH)]
        cold, resident = self._engine.ask_in_turn(prompts), self._engine.ask_in_turn(prompts)
        self._engine.reset()
        evicted = self._engine.ask_in_turn(prompts)
        for kind, answers in (("new", cold), ("resident", resident), ("evicted", evicted)):
            median_s = statistics.median(answer.first_token_s for answer in answers)
            self._report.add(f"First token, {tokens:,} tokens, {kind}", median_s * 1e3, "ms")
        self._expect_cached(resident, tokens, "resident")
        self._expect_cached(evicted, tokens if self._has_tier else 0, "evicted")
        # A new prompt, or one in a batch, goes through other kernels and may round differently.
        if self._has_tier:
            are_same = [hit.tokens for hit in evicted] == [own.tokens for own in resident]
            self._report.expect(are_same, f"a hit of {tokens:,} tokens gave other tokens than the resident prompt")

    def _throughput(self) -> None:
        tokens = self._sizes.short_tokens
        prompts = [self._prompt(tokens) for _ in range(self._sizes.batch_prompts)]
        for kind in ("new", "resident", "evicted"):
            if kind == "evicted":
                self._engine.reset()
            answers = self._engine.ask(prompts)
            rate = len(prompts) / max(answer.last_token_s for answer in answers)
            self._report.add(f"Throughput, {len(prompts)} prompts of {tokens:,} tokens, {kind}", rate, "requests/s")
            time.sleep(_SAVE_S)
        cached_share = sum(answer.cached_tokens for answer in answers) / (len(prompts) * tokens)
        self._report.add("Tokens of those that were loaded", 100 * cached_share, "%")

    def _expect_cached(self, answers: list[Answer], tokens: int, kind: str) -> None:
        cached = [answer.cached_tokens for answer in answers]
        self._report.expect(set(cached) == {tokens}, f"{kind} prompts had {cached} cached tokens, and not {tokens}")

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._sizes.model["vocab_size"]), k=tokens + _TAIL_TOKENS)


def _why_not_run(connector: str, is_rehearsal: bool) -> str | None:
    if not importlib.util.find_spec("vllm"):
        return f"{sys.executable} has no vLLM: install it, or give --vllm-python"
    if connector == "offloading" and is_rehearsal:
        return "vLLM's OffloadingConnector needs a GPU"
    if connector == "offloading" and shutil.disk_usage("/dev/shm").free < _ON_A_GPU.tier_bytes:
        return f"vLLM's OffloadingConnector needs {_ON_A_GPU.tier_bytes >> 30} GiB in /dev/shm"
    return None


def _transfer_config(connector: str, sizes: Sizes) -> dict[str, Any] | None:
    if connector == "plain":
        return None
    name, options = "OffloadingConnector", {"cpu_bytes_to_use": sizes.tier_bytes}
    if connector == "ucm":
        name, options = "UCMConnector", {"host_size": sizes.tier_bytes}
        if sizes is _IN_REHEARSAL:
            options["load_when"] = "always"  # a tiny model computes faster than it loads
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


def _cpu_arguments() -> dict[str, Any]:
    """vLLM's CPU backend as the tests run it, but with the engine in a process of its own, as on a GPU."""
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.engines.servers import ENVIRONMENT

    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="1")
    from tests.engines.vllm.engine import ON_A_CPU

    return ON_A_CPU | {"kv_cache_memory_bytes": 16 << 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("connector", choices=["ucm", "offloading", "plain"])
    parser.add_argument("report", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    report = Report(str(options.report), why_not_run=_why_not_run(options.connector, options.rehearse))
    report.write()
    if report.why_not_run:
        return
    sizes, arguments = (_IN_REHEARSAL, _cpu_arguments()) if options.rehearse else (_ON_A_GPU, {})
    (model := options.report.with_name("model")).mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(sizes.model))
    transfer = _transfer_config(options.connector, sizes)
    # With all of the model's positions, vLLM would refuse to start on a smaller GPU.
    engine = Engine(model, max_model_len=2 * sizes.long_tokens, kv_transfer_config=transfer, **arguments)
    try:
        report.setup = engine.describe()
        Trials(engine, sizes, transfer is not None, report).run()
    finally:
        engine.close()


if __name__ == "__main__":
    main()
