"""A vLLM engine on a random model, driven with token ids and timed from the caller's side."""

import itertools
import json
import os
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

NEW_TOKENS = 32

_RESET_TIMEOUT_S = 20
_SAVE_S = 0.2  # for the last save of a request to land


class Answer(NamedTuple):
    first_token_s: float
    cached_tokens: int
    tokens: list[int]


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

    def first_layer_sums(self: Any) -> list[float]:
        """For each channel, over all pages. A first layer's KV depends only on each token and its position."""
        cache = next(iter(self.vllm_config.compilation_config.static_forward_context.values())).kv_cache
        return list(cache.float().square().sum(0).sum(1).flatten().tolist())

    def erase_kv(self: Any) -> None:
        """Or a load that copied nothing might find its prompt still in the pages."""
        import torch

        with torch.inference_mode():
            for layer in self.vllm_config.compilation_config.static_forward_context.values():
                layer.kv_cache.zero_()


class Engine:
    def __init__(self, model: dict[str, Any], scratch: Path, cache_tokens: int, **arguments: Any) -> None:
        from vllm import LLM

        self._llm = LLM(
            str(model_folder(scratch, model)),
            load_format="dummy",
            skip_tokenizer_init=True,
            worker_extension_cls=f"{__name__}.{WorkerCalls.__name__}",
            kv_cache_memory_bytes=cache_tokens * token_bytes(model),
            **arguments,
        )
        self._llm.collective_rpc("draw_weights")
        self._names = map(str, itertools.count())

    def describe(self) -> str:
        import vllm

        config = self._llm.llm_engine.vllm_config
        graphs, overlaps = config.compilation_config.cudagraph_mode, config.scheduler_config.async_scheduling
        return f"vLLM {vllm.__version__}, CUDA graphs {graphs}, asynchronous scheduling {overlaps}"

    def first_layer_sums(self) -> list[float]:
        return list(self._llm.collective_rpc("first_layer_sums")[0])

    def ask(
        self, prompts: list[list[int]], new_tokens: int = NEW_TOKENS, concurrency: int = 1, **wishes: int
    ) -> list[Answer]:
        """Each request is sent when an earlier one has ended, and its time counts from then."""
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        greedy.extra_args = {"kv_transfer_params": {"ucm": wishes}} if wishes else None
        engine, names = self._llm.llm_engine, [next(self._names) for _ in prompts]
        unsent = deque(zip(names, prompts, strict=True))
        sent_at: dict[str, float] = {}
        first_token_s: dict[str, float] = {}
        answers: dict[str, Answer] = {}
        while len(answers) < len(prompts):
            while unsent and len(sent_at) - len(answers) < concurrency:
                name, prompt = unsent.popleft()
                sent_at[name] = time.perf_counter()
                engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
            for output in engine.step():
                name = output.request_id
                first_s = first_token_s.setdefault(name, time.perf_counter() - sent_at[name])
                if output.finished:
                    answers[name] = Answer(first_s, output.num_cached_tokens, list(output.outputs[0].token_ids))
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


def cpu_arguments() -> dict[str, Any]:
    """vLLM's CPU backend as the tests run it, but with the engine in a process of its own, as on a GPU."""
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.engines.servers import ENVIRONMENT

    # With exactly "1", the CPU backend would move the worker to a third process, which one GPU does not have.
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="2")
    from tests.engines.vllm.engine import ON_A_CPU

    return dict(ON_A_CPU)


def model_folder(parent: Path, model: dict[str, Any]) -> Path:
    (folder := parent / "model").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    return folder


def token_bytes(model: dict[str, Any]) -> int:
    """Of KV."""
    numbers: int = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
    return numbers * (4 if model["dtype"] == "float32" else 2)
