"""Sparse attention's kernels need a GPU. So its cache is laid out by vLLM, and filled and checked here."""

import copy

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.kv_cache_interface import KVCacheGroupSpec, KVCacheTensor, UniformTypeKVCacheSpecs, create_kv_cache_views

from tests.engines.vllm.engine import MLA
from tests.support.bounds import holds_within_bounds
from ucm.connectors.vllm.messages import Blocks, LoadJob, Plan, SaveJob
from ucm.connectors.vllm.support import check_engine
from ucm.connectors.vllm.worker import Worker


@pytest.mark.parametrize("codec", [None, "int8"])
def test_an_indexers_state_is_restored_before_the_pass_begins(start, checkpoint, store, codec):
    engine = start(checkpoint("deepseek_v3", **MLA)[0])
    config, cache = engine.core.vllm_config, copy.copy(engine.scheduler.kv_cache_config)
    layers = config.compilation_config.static_forward_context
    with set_current_vllm_config(config):
        for number in range(3):
            DeepseekV32IndexerCache(132, torch.uint8, f"model.layers.{number}.indexer.k_cache", config.cache_config)
    specs = {name: layer.get_kv_cache_spec(config) for name, layer in layers.items()}
    cache.num_blocks = 8
    cache.kv_cache_groups = [KVCacheGroupSpec(list(specs), UniformTypeKVCacheSpecs.from_specs(specs))]
    layout, tensors = config.cache_config.get_resolved_kv_cache_layout(), {}
    for name, spec in specs.items():
        raw = torch.randint(256, (8 * spec.page_size_bytes,), dtype=torch.uint8)
        place = KVCacheTensor(len(raw), [name], len(raw), spec.page_size_bytes)
        (tensors[name],) = create_kv_cache_views(raw, spec, 8, layout, place)
    latents = [name for name, tensor in tensors.items() if codec and tensor.is_floating_point()]
    for name in latents:
        tensors[name].normal_()
    check_engine(config, cache)
    (worker := Worker(config, cache, store, codec)).register(tensors)

    keys = [bytes([number]) * 32 for number in range(3)]
    expected = {name: tensor[[1, 2, 3]].view(torch.uint8) for name, tensor in tensors.items()}
    worker.start_saves(Plan(saves=[SaveJob(0, "saver", {0: Blocks(keys, [1, 2, 3])})]))
    store.flush()
    for tensor in tensors.values():
        tensor.fill_(7)
    context = type("Context", (), {"attn_metadata": {}, "cudagraph_runtime_mode": None})
    ((_, spec),) = worker.describe().specs
    hold = store.attach(spec).hold(keys)
    job = LoadJob("loader", {0: Blocks(keys, [6, 4, 5])}, 48, {spec.namespace: hold.places})
    worker.start_loads(Plan(loads=[job]), context)
    hold.release()
    assert len(tensors) == 6 and len(latents) == (3 if codec else 0)
    for name in latents:
        lossy = tensors.pop(name)[[6, 4, 5]]
        assert holds_within_bounds(codec, 576, expected[name].view(lossy.dtype), lossy)
    assert all(torch.equal(tensor[[6, 4, 5]].view(torch.uint8), expected[name]) for name, tensor in tensors.items())
