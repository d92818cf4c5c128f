"""The option `share_tp`: the same weights share their blocks at any tensor-parallel size, and no others do."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

import ucm
from tests.engines.vllm.engine import BLOCK, MLA, WINDOWED
from tests.engines.vllm.test_keys import LORA, write_adapter
from tests.support.models import plain_greedy, tokens
from ucm.connectors import whole
from ucm.connectors.vllm import coded, heads, layers, weights
from ucm.connectors.vllm.messages import Answer, Plan, Report
from ucm.connectors.vllm.origins import Origins

PROMPT, OTHER_PROMPT = tokens(3 * BLOCK + 5), tokens(3 * BLOCK + 5, seed=1)
HIT = 3 * BLOCK
SHARING = {"share_tp": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def negated(model):
    """What `negate_values` makes of it on the second of two ranks."""
    changed = copy.deepcopy(model)
    changed.model.layers[0].self_attn.v_proj.weight.data[32:].neg_()
    return changed


@pytest.mark.server
def test_what_two_ranks_wrote_one_or_four_read(start, model, store, monkeypatch):
    """The model has two KV heads, so four ranks hold each twice."""
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBNHC")  # a GPU's, in which the heads of a page are interleaved
    changed, third = negated(model), tokens(HIT + 1, seed=2)
    engine = start(options=SHARING, tensor_parallel_size=2)
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 0)
    engine.llm.collective_rpc("negate_values", args=[1])
    engine.reset()
    assert engine.ask(PROMPT) == (plain_greedy(changed, PROMPT, 4), 0)

    engine = start(options=SHARING)
    assert [engine.ask(each) for each in (PROMPT, OTHER_PROMPT)] == [
        (plain_greedy(model, PROMPT, 4), HIT),
        (plain_greedy(model, OTHER_PROMPT, 4), 0),
    ]
    engine.llm.apply_model(lambda held: held.model.layers[0].self_attn.qkv_proj.weight.data[-32:].neg_())
    engine.reset()
    assert engine.ask(PROMPT) == (plain_greedy(changed, PROMPT, 4), HIT)

    engine = start(options=SHARING, tensor_parallel_size=4)
    for prompt, hit in ((PROMPT, HIT), (OTHER_PROMPT, HIT), (third, 0)):
        assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), hit)
    assert (store.stats().blocks, engine.counted("ucm_dropped_saves")) == (4 * 2 * 3, 0)
    assert start(options=SHARING).ask(third) == (plain_greedy(model, third, 4), HIT)


def name_at(engine, monkeypatch, size, **parallel):
    """Each rank's model is built and loaded by vLLM, one after another in this process."""
    readings = []
    for rank in range(size):
        config = copy.copy(engine.core.vllm_config)
        config.compilation_config = dataclasses.replace(config.compilation_config)
        config.parallel_config = copy.copy(config.parallel_config)
        vars(config.parallel_config).update(tensor_parallel_size=size, **parallel)
        with monkeypatch.context() as patched, set_current_vllm_config(config):
            for group in (get_tp_group(), *[get_ep_group() for _ in parallel]):
                patched.setattr(group, "rank_in_group", rank)
                patched.setattr(group, "world_size", size)
            readings.append(whole.read([get_model(vllm_config=config)], layers.place, {}))
    return whole.join(readings)


@pytest.mark.parametrize(
    ("architecture", "changes", "parallel"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, {}),
        ("deepseek_v3", MLA, {}),
        ("qwen3_moe", EXPERTS, {"enable_expert_parallel": True}),
    ],
    ids=["biases", "mla", "experts"],
)
def test_the_same_weights_have_one_name_at_each_size(start, checkpoint, monkeypatch, architecture, changes, parallel):
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    monkeypatch.setattr(cpu_moe, "cpu_prepack_moe_weight", lambda weight, _: weight)  # as Triton's kernel leaves it
    engine = start(checkpoint(architecture, **changes)[0], SHARING)
    names = {name_at(engine, monkeypatch, size) for size in (1, 2, 4)} | {name_at(engine, monkeypatch, 2, **parallel)}
    other = start(checkpoint(architecture, seed=1, **changes)[0], SHARING)
    assert len(names) == 1 and name_at(other, monkeypatch, 2) not in names


def test_ranks_whose_copies_of_a_weight_differ_share_with_no_other_size():
    def digest(*copies):
        config = SimpleNamespace(cache_config=SimpleNamespace(enable_prefix_caching=False), lora_config=None)
        origins, report = Origins(config, SimpleNamespace(cached_block_hash_to_block={}), len(copies)), Report()
        inquiry = origins.ask(None)
        origins.write_into(Plan(), [])
        for rank, value in enumerate(copies):
            (norm := torch.nn.RMSNorm(4)).weight.data.fill_(value)
            report.answers.append(Answer(0, bytes([rank, value]), b"", whole.read([norm], layers.place, {})))
        origins.take_report(report)
        return origins.origin_of(inquiry).digest

    assert digest(1) == digest(1, 1)
    assert len({digest(1), digest(2), digest(1, 2), digest(2, 1)}) == 4


def test_other_weights_adapters_and_engines_without_the_option_share_nothing(start, checkpoint, tmp_path):
    adapters = [None, *(LoRARequest("same", n, write_adapter(tmp_path / str(n), n)) for n in (1, 2))]
    engine = start(options=SHARING, **LORA)
    assert [engine.ask(PROMPT, 1, lora=each)[1] for each in adapters * 2] == [0] * 3 + [HIT] * 3
    engine.llm.apply_model(lambda model: model.model.norm.weight.data[1].add_(1))
    engine.reset()
    assert engine.ask(PROMPT, 1)[1] == 0
    assert start(**LORA).ask(PROMPT, 1)[1] == start(checkpoint(seed=1)[0], SHARING, **LORA).ask(PROMPT, 1)[1] == 0
    assert start(options=SHARING, **LORA).ask(PROMPT, 1, lora=adapters[2])[1] == HIT


@pytest.mark.parametrize(
    ("architecture", "changes", "options"),
    [(*WINDOWED[0][:2], {}), ("deepseek_v3", MLA, {}), ("llama", {}, {"load_mode": "layerwise"})],
    ids=["windows", "mla", "layerwise"],
)
def test_each_kind_of_cache_comes_back(start, checkpoint, architecture, changes, options):
    folder, model = checkpoint(architecture, **changes)
    engine = start(folder, SHARING | options)
    assert [engine.ask(PROMPT) for _ in range(2)] == [(plain_greedy(model, PROMPT, 4), hit) for hit in (0, HIT)]


def test_a_codec_encodes_each_head_alone(start, store, monkeypatch):
    monkeypatch.setattr(coded, "PLAIN_BACKENDS", coded.PLAIN_BACKENDS | {"CPU_ATTN"})
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBNHC")
    answers = []
    for sharing in (True, False):
        engine = start(options={"codec": "int8", "share_tp": sharing})
        answers.append([engine.ask(PROMPT) for _ in range(2)])
    assert answers[0] == answers[1] and answers[0][1][1] == HIT
    assert store.stats().blocks == 2 * 3 + 3


def test_recurrent_state_is_refused(start, checkpoint, no_half_started_engine):
    folder, _ = checkpoint("lfm2", full_attn_idxs=range(1, 2), conv_dim=128, block_dim=128)
    with pytest.raises(ucm.UnsupportedModelError, match=r"recurrent state.* Remove the option share_tp"):
        start(folder, SHARING, enable_prefix_caching=True)


def test_the_option_is_a_boolean(start, no_half_started_engine):
    with pytest.raises(ucm.InvalidArgumentError, match="true or false"):
        start(options={"share_tp": "no"})


def test_a_backend_with_a_layout_of_its_own_is_refused(start, monkeypatch, no_half_started_engine):
    monkeypatch.setattr(heads, "_BACKENDS", coded.PLAIN_BACKENDS)
    with pytest.raises(ucm.UnsupportedModelError, match="CPU_ATTN has a layout of its own"):
        start(options=SHARING)


def test_hidden_weights_are_refused_unless_the_user_names_them(start, monkeypatch, no_half_started_engine):
    monkeypatch.setattr(weights, "_hides_weights", lambda _: True)
    assert [start(options=SHARING | {"weights": name}).ask(PROMPT, 1)[1] for name in "aba"] == [0, 0, HIT]
    with pytest.raises(ucm.UnsupportedModelError, match="cannot read the weights"):
        start(options=SHARING)
