"""A worker for models whose kernels need a GPU. It builds one with no weights, for the caches that it asks for."""

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.engines.vllm import layout_worker

INDEX_ENTRY_BYTES = 132  # as vLLM's indexer asks for 128 channels


class Worker(layout_worker.Worker):
    def load_model(self, **_):
        config = self.vllm_config
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            self.model_runner.model = initialize_model(config)
            for layer in range(config.additional_config.get("indexers", 0)):
                name = f"model.layers.{layer}.indexer.k_cache"
                DeepseekV32IndexerCache(INDEX_ENTRY_BYTES, torch.uint8, name, config.cache_config)

    def get_kv_cache_spec(self):
        layers = self.vllm_config.compilation_config.static_forward_context
        caching = {name: layer for name, layer in layers.items() if hasattr(layer, "get_kv_cache_spec")}
        return {name: spec for name, layer in caching.items() if (spec := layer.get_kv_cache_spec(self.vllm_config))}
