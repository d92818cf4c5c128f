"""Configs of each structure, with sizes that can be worked out on paper."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.planner.models import read_model
from ucm.planner.models.source import shape_of

PUBLIC = Path(__file__).parents[3] / "shared" / "data"
BASE = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA = BASE | {"model_type": "llama", "intermediate_size": 100, "vocab_size": 1000}
GQA = 2 * (8 + 8)  # elements for each token and layer
TOKENS = 100


def nas_block(**attention):
    return {"attention": attention, "ffn": {"ffn_mult": 1.5}}


@pytest.mark.parametrize(
    ("fields", "elements"),
    [
        ({}, 400 * GQA),
        ({"num_key_value_heads": None}, 400 * 8 * 16),
        ({"head_dim": 32, "v_head_dim": 16}, 400 * 2 * 48),
        ({"kv_lora_rank": 20, "qk_rope_head_dim": 4}, 400 * 24),
        ({"sliding_window": 10}, 40 * GQA),
        ({"sliding_window": 10, "use_sliding_window": "false"}, 400 * GQA),
        ({"sliding_window": 10, "use_sliding_window": True, "max_window_layers": 3}, 310 * GQA),
        ({"sliding_window": 10, "sliding_window_pattern": "LLLG"}, 130 * GQA),
        ({"sliding_window": [None, 10]}, 220 * GQA),
        ({"sliding_window": 10, "model_type": "gemma2", "head_dim": 8}, 220 * GQA),
        ({"sliding_window": 10, "hybrid_layer_pattern": [0, 1, 1, 1], "swa_num_key_value_heads": 4}, 160 * GQA),
        ({"attention_chunk_size": 10, "no_rope_layers": [1, 1, 1, 0]}, 130 * GQA),
        ({"per_layer_config": {"01": {"head_dim": 16}, "2": {"sliding_window": 10}}}, 410 * GQA),
        ({"num_key_value_heads": [1, 2, 4, 8]}, 100 * 15 * 16),
        ({"num_kv_shared_layers": 1}, 300 * GQA),
        ({"use_cla": True, "cla_share_factor": 2}, 200 * GQA),
        ({"total_ut_steps": 3}, 1200 * GQA),
        ({"hybrid_override_pattern": "M*-E"}, 100 * GQA),
        ({"attn_type_list": [0, 0, 0, 1]}, 100 * GQA),
        ({"linear_attn_config": {"full_attn_layers": [2, 4]}}, 200 * GQA),
        ({"cross_attention_layers": [1]}, 300 * GQA),
        ({"model_type": "mamba2"}, 0),
        ({"model_type": "gpt_neo", "num_key_value_heads": None, "window_size": 10}, 220 * 8 * 16),
        ({"num_key_value_heads": None, "model_type": "falcon", "num_kv_heads": 8}, 400 * 16),
        ({"num_key_value_heads": None, "multi_query": True, "n_head_kv": 2}, 400 * GQA),
        ({"num_key_value_heads": None, "model_type": "mpt", "attn_config": {"kv_n_heads": 2}}, 400 * GQA),
        ({"block_configs": [nas_block(n_heads_in_group=8), nas_block(no_op=True)] * 2}, 200 * 16),
    ],
)
def test_structure(fields, elements):
    assert shape_of(BASE | fields, "").live_bytes(TOKENS) == 2 * elements


@pytest.mark.parametrize("nest", ["text_config", "llm_config", "language_config"])
def test_the_nested_text_model_counts_and_the_vision_tower_does_not(nest):
    fields = {"model_type": "new_vl", "hidden_size": 7, nest: LLAMA, "vision_config": BASE | {"head_dim": 99}}
    assert shape_of(fields, "").live_bytes(TOKENS) == 2 * 400 * GQA


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "num_hidden_layers is missing"),
        ({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64}, "num_attention_heads is missing"),
        (BASE | {"model_type": "bert"}, "encoder"),
        (BASE | {"model_type": "vit"}, "not a causal"),
        (BASE | {"is_encoder_decoder": True}, "encoder-decoder"),
        (BASE | {"model_type": "deepseek_v4", "compress_ratios": [0, 4, 7, 4]}, "0, 4 or 128"),
        (BASE | {"layer_types": ["novel_attention"] * 4}, "novel_attention"),
        (BASE | {"layer_types": ["full_attention"]}, "1 entries for 4 layers"),
        (BASE | {"layer_types": ["sliding_attention"] * 4}, "sliding_window is missing"),
        (BASE | {"kv_reuse_every_i_layer": 2}, "kv_reuse_every_i_layer"),
        (BASE | {"attention_chunk_size": 16}, "which layers"),
        ({"model_type": "new_vl", "text_config": {"model_type": "llama"}}, "num_hidden_layers is missing"),
        (BASE | {"mamba_d_state": 16}, "mamba_d_state"),
        (BASE | {"kv_lora_rank": 8}, "qk_rope_head_dim"),
        (BASE | {"num_key_value_heads": 0}, "num_key_value_heads"),
        (BASE | {"num_key_value_heads": 3}, "evenly"),
        (BASE | {"num_hidden_layers": 10**9}, "4,096"),
        (BASE | {"hidden_size": "wide"}, "hidden_size"),
        (BASE | {"head_dim": -8}, "head_dim"),
    ],
)
def test_what_cannot_be_worked_out_is_an_error(fields, message):
    with pytest.raises(InvalidArgumentError, match=message):
        shape_of(fields, "")


def test_latents_and_scarce_heads_are_replicated():
    gqa, mla = shape_of(BASE, ""), shape_of(BASE | {"kv_lora_rank": 20, "qk_rope_head_dim": 4}, "")
    assert [gqa.live_bytes(9, tp=tp) / gqa.live_bytes(9) for tp in (2, 4, 8)] == [1, 2, 4]
    assert mla.stored_bytes_per_token("fp8", tp=8) == 8 * 4 * 24
    with pytest.raises(InvalidArgumentError, match="tp=3"):
        gqa.live_bytes(9, tp=3)


@pytest.mark.parametrize(
    ("fields", "attended"),
    [
        ({}, lambda i: i + 1),
        ({"sliding_window": 7}, lambda i: min(i + 1, 7)),
        ({"attention_chunk_size": 7, "no_rope_layers": [1] * 4}, lambda i: i % 7 + 1),
    ],
)
def test_prefill_flops_equal_a_count_token_by_token(fields, attended):
    model = shape_of(LLAMA | fields, "")
    weights = 64 * (64 + 64 + GQA) + 3 * 64 * 100
    expected = [sum(4 * (2 * weights + 4 * 64 * attended(i)) for i in range(start, 30)) for start in (0, 5, 30)]
    assert model.prefill_flops(np.array([0, 5, 30]), 30).tolist() == expected
    assert model.prefill_flops(5, 30) == expected[1]


def test_only_the_chosen_experts_are_active_and_quantization_spares_the_embeddings():
    fields = LLAMA | {"num_experts": 8, "num_experts_per_tok": 2, "quantization_config": {"quant_method": "fp8"}}
    model = shape_of(fields, "")
    assert model.parameters - model.active_parameters == 4 * 6 * 3 * 64 * 100
    assert model.weight_bytes == model.parameters + 2 * 1000 * 64


ATTENTION, MLP = 64 * (64 + 64 + GQA), 3 * 64 * 100  # parameters of one layer


@pytest.mark.parametrize(
    ("rule", "left_alone"),
    [
        ({"ignore": ["lm_head", "model.layers.1.self_attn*", "model.visual*"]}, ATTENTION),
        ({"ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"]}, 4 * ATTENTION),
        ({"ignore": ["model.language_model.layers.0.mlp.down_proj"]}, MLP // 3),
        ({"ignore": ["model.vision_tower.encoder.layers.0.self_attn.q_proj", "mtp.layers.0.mlp"]}, 0),
        ({"exclude_modules": ["*.mlp.*"]}, 4 * MLP),
        ({"modules_to_not_convert": ["model.layers.*.self_attn", "mlp.gate"]}, 4 * ATTENTION),
        ({"modules_to_not_convert": ["model.layers.0.", "o_proj"]}, ATTENTION + MLP + 3 * 64 * 64),
        ({"dynamic": {"-:.*attn.*": {}}}, 4 * ATTENTION),
        ({"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]}, 4 * ATTENTION),
        ({"config_groups": {"one": {"targets": ["re:.*mlp.*"]}}}, 4 * ATTENTION),
        ({"config_groups": {"one": {"targets": ["Linear"]}}}, 0),
    ],
    ids=str,
)
def test_modules_that_are_left_alone_keep_16_bits(rule, left_alone):
    model = shape_of(LLAMA | {"quantization_config": {"quant_method": "fp8"} | rule}, "")
    assert model.weight_bytes == model.parameters + 2 * 1000 * 64 + left_alone


@pytest.mark.parametrize("pattern", ["re:(.*)*x", "re:[", "re:" + ".*" * 20 + "x"])
def test_a_pattern_that_cannot_be_tried_leaves_the_weights_unknown(pattern):
    assert (
        shape_of(LLAMA | {"quantization_config": {"quant_method": "fp8", "ignore": [pattern]}}, "").weight_bytes is None
    )


@pytest.mark.parametrize(
    "layers",
    [
        {"compress_ratios": [0, 4, 128, 4, 0]},  # the last is the draft layer's
        {
            "layer_types": [
                f"{name}_attention"
                for name in ("sliding", "compressed_sparse", "heavily_compressed", "compressed_sparse")
            ]
        },
    ],
    ids=["ratios", "types"],
)
def test_pooled_entries_come_on_top_of_a_window(layers):
    model = shape_of(BASE | {"model_type": "deepseek_v4", "head_dim": 32, "sliding_window": 16} | layers, "")
    assert model.live_bytes(1000) == (4 * 16 + 2 * 250 + 7) * 32 * 2
    assert model.live_bytes(3) == 4 * 3 * 32 * 2


def test_weights_are_unknown_where_the_config_is_silent():
    model = shape_of(BASE, "")
    assert (model.parameters, model.weight_bytes) == (None, None)
    with pytest.raises(UnsupportedModelError):
        model.prefill_flops(0, 1)


def test_a_folder_gives_the_real_size_of_its_weights(tmp_path):
    def weights():
        model = read_model(str(tmp_path))
        return model.weight_bytes, model.weight_source

    def write_shard(name, size_bytes):
        header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, size_bytes]}}).encode()
        (tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header + bytes(size_bytes))

    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    index = {"metadata": {"total_size": 999}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    write_shard("1.safetensors", 100)
    assert weights() == (999, "index")
    write_shard("2.safetensors", 20)
    write_shard("consolidated.safetensors", 120)
    assert weights() == (120, "safetensors")
    (tmp_path / "2.safetensors").write_text("a pointer left by Git LFS")
    assert weights()[1] == "estimate"


def test_a_hub_name_fetches_only_the_config(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    files = {("maker/model", "config.json"): tmp_path / "config.json"}
    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=lambda *at: files[at]))
    assert read_model("maker/model").name == "maker/model"
    with pytest.raises(InvalidArgumentError, match="hub did not give"):
        read_model("maker/other")
    with pytest.raises(InvalidArgumentError, match="cannot read"):
        read_model("absent/config.json")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InvalidArgumentError, match="pip install huggingface_hub"):
        read_model("maker/model")


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public configs are not beside the repository")
def test_public_configs():
    references = json.loads((PUBLIC / "kv-sizes.json").read_text())["models"]
    assert references
    for name, reference in references.items():
        model = read_model(str(PUBLIC / "configs" / reference["file"]))
        assert {n: model.live_bytes(int(n)) for n in reference["kv_bytes"]} == reference["kv_bytes"], name
        assert model.stored_bytes_per_token() == reference["bytes_per_token_if_every_block_is_kept"], name
        apart = reference.get("excluded", {})
        assert sum(layer.state_bytes for layer in model.layers) == apart.get("bytes_conv_2B_recurrent_fp32", 0), name
        assert 2048 * sum(layer.index_elements for layer in model.layers) == apart.get("bytes_2B", {}).get("1024", 0)
