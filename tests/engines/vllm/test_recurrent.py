"""Models with recurrent layers. vLLM's own cache is emptied and scrambled, so that every hit is the connector's."""

import random

import pytest
from vllm.v1.core.kv_cache_utils import get_group_id

import ucm
from tests.engines.vllm.engine import stalled, stalled_loads
from tests.support.faults import damage_page, eventually
from tests.support.models import plain_greedy, tokens

_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ("linear_attention", "full_attention", "linear_attention")}
FAMILIES = {
    "lfm2": {"full_attn_idxs": range(1, 2), "conv_dim": 128, "block_dim": 128},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    | {"mamba_d_state": 8, "use_mamba_kernels": False},
    "nemotron_h": {"hybrid_override_pattern": "M*M", "mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1}
    | {"ssm_state_size": 8, "chunk_size": 16, "use_mamba_kernels": False, "time_step_min": 1e-9},
    "qwen3_next": _DELTA | {"mlp_only_layers": range(3), "num_experts": 2, "num_experts_per_tok": 1},
}


@pytest.fixture
def start_hybrid(start, checkpoint):
    """Gives the engine, the model, and the block size that vLLM chose to fit a state."""

    def started(family, options=(), **arguments):
        folder, model = checkpoint(family, **FAMILIES[family])
        worker = "tests.engines.vllm.recurrent_kernels.Worker"
        engine = start(
            folder, {"load_when": "always", **dict(options)}, enable_prefix_caching=True, worker_cls=worker, **arguments
        )
        return engine, model, engine.scheduler.block_size

    return started


def hit_of(engine, model, prompt):
    engine.reset(), engine.scramble()
    answer, hit = engine.ask(prompt)
    assert answer == plain_greedy(model, prompt, 4)
    return hit


def kept_state(engine):
    """A copy of one that vLLM has in its own cache."""
    groups = engine.scheduler.kv_cache_config.kv_cache_groups
    layers = engine.core.vllm_config.compilation_config.static_forward_context
    for page in filter(lambda page: page.block_hash, engine.pool.blocks):
        if "conv" in (name := groups[get_group_id(page.block_hash)].layer_names[0]):
            return layers[name].kv_cache[0][page.block_id].clone()
    raise AssertionError("vLLM keeps no state")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hit_reaches_an_earlier_prompts_end_and_then_where_two_part(start_hybrid, store, family):
    engine, model, block = start_hybrid(family)
    first = tokens(4 * block + 5)
    assert hit_of(engine, model, first) == 0
    state_groups = len(engine.scheduler.kv_cache_config.kv_cache_groups) - 1
    assert store.stats().blocks == 4 + state_groups
    assert hit_of(engine, model, first) == 4 * block
    assert hit_of(engine, model, turn := first + tokens(block, seed=1)) == 4 * block
    assert hit_of(engine, model, [*turn, 7]) == 5 * block

    siblings = [first[: 2 * block + 3] + tokens(block, seed) for seed in (2, 3)]
    assert [hit_of(engine, model, sibling) for sibling in siblings] == [0, 2 * block]


@pytest.mark.parametrize(
    "arguments", [{"prefix_match_unit": 8}, {"async_scheduling": True, "max_num_batched_tokens": 48}], ids=str
)
def test_other_ways_of_scheduling_reach_as_far(start_hybrid, arguments):
    engine, model, block = start_hybrid("nemotron_h", **arguments)
    for prompt, hit in ((tokens(3 * block + 20), 3 * block), (tokens(3 * block, seed=1), 2 * block)):
        assert [hit_of(engine, model, prompt) for _ in range(2)] == [0, hit]


def test_faults_cost_only_a_recompute(start_hybrid, start_daemon, lose_blocks):
    daemon = start_daemon(host_size="16MiB", disk_size="64MiB")
    engine, model, block = start_hybrid("lfm2", {"address": daemon.address, "network_timeout_s": 0.5})
    prompt = tokens(3 * block + 5)
    hit_of(engine, model, prompt)
    for group in range(3):
        lose_blocks(*[3] * group, 0)
        hit_of(engine, model, prompt)
    assert engine.counted("ucm_failed_loads") == 3 and hit_of(engine, model, prompt) == 3 * block

    with ucm.connect(daemon.address) as other:
        other.flush()
    state = kept_state(engine)
    engine.reset()
    with stalled_loads(engine.runtime):
        name = engine.add(prompt)
        eventually(lambda: engine.step() or engine.scheduler.connector._scheduler.loads.running)
        daemon.kill()
    engine.drain()
    assert engine.answer(name)[0] == plain_greedy(model, prompt, 4)

    damage_page(daemon.folder, state)
    daemon.start()
    eventually(lambda: hit_of(engine, model, prompt) == 3 * block)
    with ucm.connect(daemon.address) as other:
        assert other.stats().counters["damaged_blocks"]
        eventually(lambda: other.stats().pinned_blocks == 0)


@pytest.mark.parametrize("overlap", [False, True])
def test_random_traffic_with_faults_gives_no_wrong_answer(start_hybrid, store, lose_blocks, overlap):
    sizes = {"num_gpu_blocks_override": 20, "max_model_len": 256, "max_num_batched_tokens": 80}
    engine, model, _ = start_hybrid("lfm2", async_scheduling=overlap, **sizes)
    dice, expected = random.Random(0), {}
    for _ in range(40):
        prompt = tokens(200, seed=dice.randrange(5))[: dice.choice([40, 64, 100, 135, 199])]
        count = dice.choice([1, 3, 40])
        expected[name := engine.add(prompt, count)] = plain_greedy(model, prompt, count)
        lose_blocks(*[0] * (dice.random() < 0.1))
        with dice.choice([stalled_loads(engine.runtime), stalled(engine.runtime.savers)]):
            for _ in range(dice.randrange(4)):
                engine.step()
            if dice.random() < 0.2:
                engine.abort(name)
                del expected[name]
            elif dice.random() < 0.2:
                engine.preempt_all()
        for _ in range(dice.randrange(12)):
            engine.step()
    engine.drain()
    assert {name: engine.answer(name)[0] for name in expected} == expected
    assert all(map(engine.counted, ["ucm_failed_loads", "ucm_loaded_tokens host", "num_preemptions"]))
    eventually(lambda: store.stats().pinned_blocks == 0)
