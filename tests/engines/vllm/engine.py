"""vLLM in this process, with small random models."""

import contextlib
import itertools
import json
import threading
import time
from unittest import mock

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms.cpu import CpuPlatform

from tests.support.faults import eventually

BLOCK = 32
MODES = ["layerwise", "async"]
# An architecture, changes to it, and how many KV cache groups vLLM makes of it.
WINDOWED = [
    ("gemma2", {"sliding_window": 50, "num_hidden_layers": 4, "attn_logit_softcapping": None}, 2),
    ("mistral", {"sliding_window": 64}, 1),
]
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "initializer_range": 0.1}
ON_A_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": BLOCK,
    "gpu_memory_utilization": 0.1,
    "worker_cls": "tests.engines.vllm.cpu_kernels.Worker",
    "compilation_config": {"custom_ops": ["none"]},
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
}


def transfer_config(**options):
    return {"kv_connector": "UCMConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}


def serve_command(model, options, **arguments):
    """With `options` None, the server has no connector."""
    arguments = ON_A_CPU | {"max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20} | arguments
    arguments |= {"kv_transfer_config": transfer_config(**options)} if options is not None else {}
    command = ["vllm.entrypoints.cli.main", "serve", model, "--enable-prompt-tokens-details"]
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else value]
    return command


def word_tokenizer(**special_tokens):
    """Its words are the numbers of its tokens."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(200)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens)


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)


@contextlib.contextmanager
def stalled(pool):
    """Keeps all of a store's threads of one kind busy."""
    go_on = threading.Event()
    for _ in range(pool._most_threads):
        pool.start(go_on.wait)
    try:
        yield
    finally:
        go_on.set()


@contextlib.contextmanager
def stalled_loads(runtime):
    """Copies go through the streams that a GPU uses, whose thread is kept busy."""
    with (
        mock.patch("ucm.transfer.executors.cpu._is_native", lambda plan: not plan.to_pages),
        stalled(runtime.cpu.streams._launchers[True]),
    ):
        yield


def _overlapping_steps():
    """Asynchronous scheduling is the default on a GPU. It works on a CPU too, where vLLM turns it off."""
    update = CpuPlatform.check_and_update_config

    def keeping_it_on(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    return mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(keeping_it_on))


class Engine:
    """Unless asked, vLLM's own prefix cache is off, so that every hit is the connector's."""

    def __init__(self, model, options, **arguments):
        defaults = {"max_model_len": 512, "max_num_seqs": 8, "enable_prefix_caching": False, "disable_log_stats": False}
        defaults |= {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 16 << 20}
        defaults |= {"kv_transfer_config": transfer_config(**options)} if options is not None else {}
        with _overlapping_steps() if arguments.get("async_scheduling") else contextlib.nullcontext():
            self.llm = LLM(str(model), **ON_A_CPU | defaults | arguments)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self._numbers = itertools.count()
        self._counted_before = self._counters()
        self.outputs = {}

    @property
    def runtime(self):
        """Of the worker's store."""
        return get_kv_transfer_group()._store.runtime

    @property
    def tensors(self):
        return self.core.model_executor.driver_worker.model_runner.kv_caches

    def add(self, tokens, count=4, lora=None, sampling=None, **prompt):
        name = f"request-{next(self._numbers)}"
        prompt = {"prompt_token_ids": tokens, **prompt}
        self.llm.llm_engine.add_request(name, prompt, sampling or greedy(count), lora_request=lora)
        return name

    def step(self):
        for output in self.llm.llm_engine.step():
            self.outputs[output.request_id] = output

    def abort(self, name):
        self.llm.llm_engine.abort_request([name])

    def preempt_all(self):
        """As vLLM does to the last requests when it runs out of blocks."""
        while self.scheduler.running:
            self.scheduler._preempt_request(self.scheduler.running.pop(), time.monotonic())

    def drain(self):
        """Steps until the engine is idle. All its blocks must then be free."""
        eventually(lambda: self.step() or not (self.scheduler.has_requests() or self.core.batch_queue))
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1 and not self.scheduler.requests

    def answer(self, name):
        """The new tokens, and how many of the prompt's were not computed at first."""
        output = self.outputs[name]
        assert output.outputs[0].finish_reason == "length"
        return list(output.outputs[0].token_ids), output.num_cached_tokens

    def ask(self, tokens, count=4, **prompt):
        if not self.scheduler.cache_config.enable_prefix_caching:
            self.scramble()
        name = self.add(tokens, count, **prompt)
        self.drain()
        return self.answer(name)

    def reset(self):
        assert self.llm.reset_prefix_cache()

    def scramble(self):
        self.llm.collective_rpc("scramble")

    def run_until_answered(self, name):
        eventually(lambda: self.step() or (name in self.outputs and self.outputs[name].finished))

    def counted(self, name):
        return self._counters().get(name, 0) - self._counted_before.get(name, 0)

    def close(self):
        if self.core:
            self.core.shutdown()
            self.llm = self.core = self.scheduler = None

    def _counters(self):
        counters = {}
        for metric in filter(lambda metric: hasattr(metric, "value"), self.llm.get_metrics()):
            labels = [
                metric.labels[name]
                for name in ("tier", "source", "reason", "mode", "kind", "cause")
                if name in metric.labels
            ]
            counters[" ".join([metric.name.removeprefix("vllm:"), *labels])] = metric.value
        return counters
