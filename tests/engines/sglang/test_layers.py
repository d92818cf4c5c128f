"""SGLang's own layers, filled by its own loaders for each rank in turn, have one name at any size."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.models.llama import LlamaAttention, LlamaMLP

import ucm
from tests.engines.sglang.test_backend import published_settings  # noqa: F401
from ucm.connectors import whole
from ucm.connectors.sglang import identity, layers
from ucm.connectors.sglang.ranks import Board
from ucm.connectors.sglang.sharing import SharedName

WIDTH, HEAD, INNER, EXPERTS = 128, 32, 96, 4


def as_rank(rank, size, expert_size=1):
    inner_size = size // expert_size
    return runtime_context.get_parallel().override(
        **{"tp_size": size, "tp_rank": rank, "attn_tp_size": size, "attn_tp_rank": rank},
        **{"moe_tp_size": inner_size, "moe_tp_rank": rank % inner_size},
        **{"ep_size": expert_size, "moe_ep_size": expert_size, "moe_ep_rank": rank // inner_size},
    )


def loaded(seed=0):
    """Two KV heads, and a vocabulary that needs padding."""
    attention = LlamaAttention(transformers.LlamaConfig(head_dim=HEAD), WIDTH, 4, 2, bias=True)
    mlp, words = LlamaMLP(WIDTH, INNER, "silu"), VocabParallelEmbedding(150, WIDTH)
    experts = FusedMoE(EXPERTS, WIDTH, INNER, 0, top_k=2)
    generator = torch.Generator().manual_seed(seed)

    def load(parameter, shape, *place):
        parameter.weight_loader(parameter, torch.randn(shape, generator=generator), *place)

    for part, rows in {"q": 4 * HEAD, "k": 2 * HEAD, "v": 2 * HEAD}.items():
        load(attention.qkv_proj.weight, [rows, WIDTH], part)
        load(attention.qkv_proj.bias, [rows], part)
    load(attention.o_proj.weight, [WIDTH, WIDTH])
    load(attention.o_proj.bias, [WIDTH])
    for part in range(2):
        load(mlp.gate_up_proj.weight, [INNER, WIDTH], part)
    load(mlp.down_proj.weight, [WIDTH, INNER])
    load(words.weight, [150, WIDTH])
    for expert in range(EXPERTS):
        load(experts.w13_weight, [INNER, WIDTH], "weight", "w1", expert)
        load(experts.w13_weight, [INNER, WIDTH], "weight", "w3", expert)
        load(experts.w2_weight, [WIDTH, INNER], "weight", "w2", expert)
    return torch.nn.ModuleList([attention, mlp, words, experts])


def name_at(size, expert_size=1, seed=0, config=b"config", scaling=0.5):
    readings = []
    for rank in range(size):
        with as_rank(rank, size, expert_size):
            model = loaded(seed)
            model[0].attn.scaling = scaling
            readings.append(identity.reading_of_weights([model], [config]))
    return whole.join(readings)


def test_the_same_weights_have_one_name_and_no_others_have_it():
    (name,) = {name_at(*sizes) for sizes in ([1], [2], [4], [2, 2], [4, 2])}
    assert name not in (name_at(2, seed=1), name_at(2, config=b"other"), name_at(2, scaling=0.25))


def test_ranks_beyond_the_heads_are_known_to_hold_copies():
    for size in (2, 4):
        with as_rank(0, size):
            assert layers.ranks_with_one_head([model := loaded()]) == size // 2
    del model[0].qkv_proj
    with pytest.raises(ucm.UnsupportedModelError, match="cannot tell which"):
        layers.ranks_with_one_head([model])


def test_ranks_whose_copies_of_a_weight_differ_are_refused_at_first_and_share_nothing_later(monkeypatch):
    store, models, names = torch.distributed.HashStore(), [], []
    for rank in range(2):
        monkeypatch.setattr(Board, "of_world", lambda topic, rank=rank: Board(store, rank, 2, topic))
        with as_rank(rank, 2):
            models.append(loaded())
        names.append(SharedName([models[-1]], [b"config"]))
        names[-1].check(0, timeout_s=0)
    assert names[0].of(0, b"split") == names[1].of(0, b"split") != b"split"

    models[1][0].o_proj.bias.data += 1
    names[0].post(1)
    assert names[0].of(1, b"split") is None
    with pytest.raises(ucm.UnsupportedModelError, match=r"differ in 0\.o_proj\.bias"):
        names[1].check(1, timeout_s=0)
    assert names[0].of(1, b"split") == b"split"


def test_what_is_split_in_an_unknown_way_is_refused():
    class Interleaved(QKVParallelLinear):
        def weight_loader(self, *_):
            pass

    with as_rank(0, 1):
        with pytest.raises(ucm.UnsupportedModelError, match="how Interleaved is split"):
            layers.place(Interleaved(WIDTH, HEAD, 4))
        model = loaded()
        with (
            runtime_context.get_exec().moe.override(enable_eplb=True),
            pytest.raises(ucm.UnsupportedModelError, match="load balancing"),
        ):
            identity.reading_of_weights([model], [])
    with pytest.raises(ucm.UnsupportedModelError, match="from 96 to 128"):
        layers.check_unpadded(SimpleNamespace(intermediate_size=128, original_intermediate_size=96))
