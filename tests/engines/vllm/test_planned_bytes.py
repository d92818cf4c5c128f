"""The planner works out from a config alone what the connector then stores, and what a hit reads."""

import json
import math

import pytest
from vllm import ModelRegistry
from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM
from vllm.v1.kv_cache_interface import MambaSpec

import ucm
from tests.engines.vllm.engine import BLOCK, MLA, WINDOWED
from tests.engines.vllm.test_eagle import start_eagle, start_mtp  # noqa: F401
from tests.engines.vllm.test_recurrent import FAMILIES
from tests.support.models import tokens
from ucm.planner.models.source import shape_of
from ucm.planner.models.stored import stored_for

OPTIONS = {"load_when": "always", "load_mode": "async"}
ANSWER_TOKENS = BLOCK + 3
WITHOUT_KERNELS = {"worker_cls": "tests.engines.vllm.planned_worker.Worker", "dtype": "bfloat16"}
POOLING = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "vocab_size": 300,
    # vLLM 0.32 has no defaults for the rest.
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "compress_rope_theta": 160_000,
    "rope_parameters": {"rope_type": "default"},
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-6,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "norm_topk_prob": True,
}


def planned(folder, changes=(), **settings):
    model = shape_of(json.loads((folder / "config.json").read_text()) | dict(changes), "")
    return stored_for(model, **{"kv_dtype": "fp32", "block_tokens": BLOCK} | settings)


@pytest.fixture
def check(store, monkeypatch):
    """Runs one prompt with an answer that fills a block, and then a hit on that prompt."""
    loaded_bytes, load = [], ucm.KV.load

    def counted_load(kv, keys, page_ids):
        window_blocks = kv.spec.page_groups[0].window_blocks
        loaded_bytes.append(kv.spec.block_bytes * len(keys[-window_blocks:]))
        return load(kv, keys, page_ids)

    monkeypatch.setattr(ucm.KV, "load", counted_load)

    def checked(engine, stored, ranks_are_here=True):
        hit_tokens = 3 * stored.block_tokens
        prompt = tokens(hit_tokens + 5)
        engine.ask(prompt, ANSWER_TOKENS)
        saved_bytes = sum(store.stats().bytes_by_model.values())
        assert stored.saved_bytes(len(prompt), ANSWER_TOKENS) == pytest.approx(saved_bytes, rel=0.02)
        if engine.scheduler.cache_config.enable_prefix_caching:
            engine.reset()
        assert engine.ask(prompt, 1)[1] == hit_tokens
        if ranks_are_here:
            assert stored.read_bytes(hit_tokens) == pytest.approx(sum(loaded_bytes), rel=0.02)

    return checked


@pytest.mark.parametrize(
    ("architecture", "changes"), [("llama", {}), ("deepseek_v3", MLA), *(each[:2] for each in WINDOWED)], ids=str
)
def test_attention(start, checkpoint, check, architecture, changes):
    folder, _ = checkpoint(architecture, **changes)
    check(start(folder, OPTIONS), planned(folder))


@pytest.mark.parametrize("codec", ["fp8", "kivi4"])
def test_codecs(start, checkpoint, check, plain_cpu_cache, codec):
    folder, _ = checkpoint()
    check(start(folder, OPTIONS | {"codec": codec}, dtype="bfloat16"), planned(folder, kv_dtype="bf16", codec=codec))


@pytest.mark.parametrize("family", FAMILIES)
def test_recurrent_states(start, checkpoint, check, family):
    folder, _ = checkpoint(family, **FAMILIES[family])
    worker = "tests.engines.vllm.recurrent_kernels.Worker"
    engine = start(folder, OPTIONS, enable_prefix_caching=True, worker_cls=worker)
    check(engine, planned(folder))


@pytest.mark.parametrize("family", ["nemotron_h", "jamba"])
def test_a_state_in_16_bits_sets_the_block_size(start, checkpoint, monkeypatch, family):
    """Nemotron-H keeps its recurrent part in float32 all the same. On some CPUs, unlike a GPU, every model would."""
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    folder, _ = checkpoint(family, **FAMILIES[family])
    engine = start(folder, OPTIONS, enable_prefix_caching=True, **WITHOUT_KERNELS)
    stored, groups = planned(folder, kv_dtype="bf16"), engine.scheduler.kv_cache_config.kv_cache_groups
    state_bytes = 0
    for group in groups:
        if isinstance(spec := group.kv_cache_spec, MambaSpec):
            for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
                state_bytes += len(group.layer_names) * math.prod(shape) * dtype.itemsize
    assert (stored.block_tokens, stored.bytes_per_prompt_end) == (engine.scheduler.block_size, state_bytes)


def test_two_ranks_each_store_the_only_kv_head(start, checkpoint, check):
    folder, _ = checkpoint(num_key_value_heads=1)
    check(start(folder, OPTIONS, tensor_parallel_size=2), planned(folder, tp=2), ranks_are_here=False)


def test_an_eagle_head(start_eagle, checkpoint, check):  # noqa: F811
    check(start_eagle(options=OPTIONS), planned(checkpoint()[0], draft_layers=1))


def test_an_mtp_layer(start_mtp, tmp_path, check):  # noqa: F811
    check(start_mtp(options=OPTIONS)[0], planned(tmp_path, draft_layers=1))


def test_indexers(start, checkpoint, check):
    folder, _ = checkpoint("deepseek_v3", **MLA)
    engine = start(folder, OPTIONS, additional_config={"indexers": 3}, **WITHOUT_KERNELS)
    check(engine, planned(folder, {"index_head_dim": 128}, kv_dtype="bf16"))


def test_pooled_entries(start, tmp_path, check):
    ModelRegistry.register_model("DeepseekV4ForCausalLM", DeepseekV4ForCausalLM)
    (tmp_path / "config.json").write_text(json.dumps(POOLING))
    sizes = {"block_size": 256, "max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
    engine = start(tmp_path, OPTIONS | {"weights": "none"}, kv_cache_dtype="fp8", **sizes, **WITHOUT_KERNELS)
    check(engine, planned(tmp_path, kv_dtype="fp8"))
