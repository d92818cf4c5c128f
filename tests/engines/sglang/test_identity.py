"""What names the weights, on SGLang's own layers and adapters."""

from types import SimpleNamespace

import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_registry import LoRARef

from tests.support.models import tiny_model
from ucm.connectors.sglang import identity
from ucm.connectors.sglang.ranks import Board


def name_of(config):
    return identity.digest_of_config(SimpleNamespace(model=None, model_config=SimpleNamespace(hf_config=config)))


def test_a_config_counts_by_what_differs_from_its_defaults(monkeypatch):
    before = name_of(transformers.LlamaConfig(num_hidden_layers=2))
    initialize = transformers.LlamaConfig.__init__

    def in_the_next_release(self, *, novelty=3, **fields):
        initialize(self, **fields)
        self.novelty = novelty

    monkeypatch.setattr(transformers.LlamaConfig, "__init__", in_the_next_release)
    assert name_of(transformers.LlamaConfig(num_hidden_layers=2, name_or_path="/elsewhere")) == before
    for change in ({"novelty": 4}, {"rms_norm_eps": 0.1}, {"rope_theta": 5.0}):
        assert name_of(transformers.LlamaConfig(num_hidden_layers=2, **change)) != before


def test_the_kv_scales_in_use_count_as_weights():
    layer, names = RadixAttention(4, 32, 0.2, 2, 0), []
    for scale in (0.5, 0.25, 0.5):
        layer.k_scale = layer.v_scale = scale
        names.append(identity.digest_of_weights(layer))
    assert names[0] == names[2] != names[1]


def test_an_adapter_of_the_command_line_counts_by_the_weights_in_memory(monkeypatch):
    monkeypatch.setattr(runtime_context, "get_lora", lambda: SimpleNamespace(lora_paths=[LoRARef("id", "name", "/a")]))
    names = []
    for value, alpha in ((1.0, 8), (2.0, 8), (1.0, 16), (1.0, 8)):
        config = LoRAConfig.from_dict({"peft_type": "LORA", "r": 4, "lora_alpha": alpha, "target_modules": ["o_proj"]})
        adapter = LoRAAdapter("id", config, tiny_model().config, None, None)
        adapter.initialize_weights_from_tensors(
            {"model.layers.1.self_attn.o_proj.lora_A.weight": torch.tensor([value])}
        )
        names.append(identity.digest_of_adapters(SimpleNamespace(lora_manager=SimpleNamespace(loras={"id": adapter}))))
    assert len(set(names)) == 3 and names[0] == names[3]


def test_ranks_have_a_name_only_when_all_have_read_the_same_update():
    store = torch.distributed.HashStore()
    first, second = (Board(store, rank, 2) for rank in range(2))
    first.post(0, b"a")
    assert first.read(0) is None
    second.post(0, b"b")
    before = first.read(0)
    assert before == second.read(0) is not None and first.run_id == second.run_id
    second.withdraw()
    assert first.read(0) is None
    second.post(1, b"c")
    assert first.read(0) is second.read(1) is None
    first.post(1, b"a")
    assert first.read(1) not in (None, before)
