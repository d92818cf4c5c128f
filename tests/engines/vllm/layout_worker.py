"""A worker for caches whose kernels need a GPU. vLLM plans, allocates and schedules them, and its V2 runner's class
calls the connector. In place of a model, it marks each full block with what it stands for, and checks those marks."""

import hashlib
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes

from tests.engines.vllm import cpu_kernels

TOKEN = 1  # all that it ever generates
_LATENT = {"num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}


def compressed():
    """As DeepSeek-V4's layers ask for, but narrower: pooled entries, an indexer, windows, and the poolers' states."""
    layers = {}
    for layer, ratio in enumerate([4, 128, 4, 128]):
        name, own = f"model.layers.{layer}.attn", {"model_version": "deepseek_v4", "alignment": 512}
        layers[name] = specs.MLAAttentionSpec(block_size=256, tokens_per_state=ratio, **own, **_LATENT)
        layers[f"{name}.window"] = specs.SlidingWindowMLASpec(block_size=64, sliding_window=128, **own, **_LATENT)
        state = {"block_size": 4, "sliding_window": 8} if ratio == 4 else {"block_size": 8, "sliding_window": 128}
        wide = _LATENT | {"head_size": 2048 // state["block_size"], "dtype": torch.float32}
        layers[f"{name}.pooler"] = specs.SlidingWindowMLASpec(alignment=512, **state, **wide)
        if ratio == 4:
            narrow = _LATENT | {"head_size": 16}
            layers[f"{name}.indexer"] = specs.MLAAttentionSpec(block_size=256, tokens_per_state=4, **narrow)
    return layers


def with_a_ring():
    """vLLM shares no ring between requests, and fills it anew after any hit."""
    pooled = specs.MLAAttentionSpec(block_size=256, tokens_per_state=4, **_LATENT)
    ring = specs.CircularBufferSpec(block_size=64, head_size_v=0, **_LATENT)
    return {"model.layers.0.attn": pooled, "model.layers.0.ring": ring}


def latent():
    return {f"model.layers.{n}.attn": specs.MLAAttentionSpec(block_size=128, **_LATENT) for n in range(2)}


class Layer:
    def get_attn_backend(self):
        return SimpleNamespace(get_name=lambda: "MARKS")


@dataclass
class Sequence:
    prompt: list
    tables: list

    def before(self, end):
        return (self.prompt + [TOKEN] * end)[:end]


class Worker(cpu_kernels.Worker):
    def get_kv_cache_spec(self):
        return globals()[self.vllm_config.additional_config["layout"]]()

    def initialize_from_config(self, cache):
        config = self.vllm_config
        ensure_kv_transfer_initialized(config, cache)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self._cache, self._tensors, self._sequences = cache, allocate_kv_cache(cache, self.device, layout), {}
        config.compilation_config.static_forward_context.update({name: Layer() for name in self._tensors})
        self._calls = ActiveKVConnector(config, self._tensors)

    def get_supported_kv_cache_layouts(self):
        return ["BLHNC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def scramble(self):
        for tensor in self._tensors.values():
            tensor.fill_(3)

    def execute_model(self, step):
        if not step.total_num_scheduled_tokens:
            return self._calls.no_forward(step)
        self._calls.pre_forward(step)
        names, sampled = list(step.num_scheduled_tokens), []
        starts = self._follow(step)
        for name in names:
            sequence, stop = self._sequences[name], starts[name] + step.num_scheduled_tokens[name]
            self._compute(sequence, starts[name], stop)
            sampled.append([TOKEN] * (stop >= len(sequence.prompt)))
        self._output = ModelRunnerOutput(names, {name: row for row, name in enumerate(names)}, sampled)
        self._output.kv_connector_output = self._calls.post_forward(step.finished_req_ids)
        return None

    def sample_tokens(self, _):
        return self._output

    def _follow(self, step):
        """Gives each request's first token in this step."""
        old, starts = step.scheduled_cached_reqs, {}
        for new in step.scheduled_new_reqs:
            self._sequences[new.req_id] = Sequence(new.prompt_token_ids, list(map(list, new.block_ids)))
            starts[new.req_id] = new.num_computed_tokens
        for name, added, start in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True):
            for table, page_ids in zip(self._sequences[name].tables, added or [], strict=False):
                table[0 if name in old.resumed_req_ids else len(table) :] = page_ids
            starts[name] = start
        return starts

    def _compute(self, sequence, start, stop):
        for number in self._cache.prefix_cacheable_group_ids:
            group, table = self._cache.kv_cache_groups[number], sequence.tables[number]
            spec = next(iter(specs.iter_layer_specs(group.kv_cache_spec)))
            size = resolve_dcp_kv_block_size(spec, self.parallel_config.decode_context_parallel_size)
            first_read = max(0, start - spec.sliding_window + 1) if spec.sliding_window else 0
            for block in range(first_read // size, stop // size):
                seen = str(sequence.before((block + 1) * size))
                for name in group.layer_names:
                    page = self._tensors[name][table[block]].view(torch.uint8)
                    digest = hashlib.shake_128(f"{self.rank} {name} {seen}".encode()).digest(page.numel())
                    mark = torch.frombuffer(bytearray(digest), dtype=torch.uint8).view(page.shape)
                    if block < start // size:
                        assert torch.equal(page, mark), f"block {block} of {name} is wrong at token {start}"
                    else:
                        page.copy_(mark)
