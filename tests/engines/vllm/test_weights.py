"""New weights in a running engine never meet old KV, there or elsewhere. The same weights keep their hits."""

import copy

import pytest
import torch

from tests.engines.vllm.engine import BLOCK, MODES
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens
from ucm.connectors.vllm import weights
from ucm.connectors.vllm.messages import Plan, Question, Report

PROMPT = tokens(3 * BLOCK + 5)
HIT = 3 * BLOCK


@pytest.fixture
def updated(model):
    """What `negate_values` makes of the model."""
    changed = copy.deepcopy(model)
    changed.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert plain_greedy(changed, PROMPT, 4) != plain_greedy(model, PROMPT, 4)
    return changed


def update(engine):
    engine.llm.collective_rpc("negate_values")


@pytest.mark.parametrize("arguments", [{"enable_prefix_caching": True}, {"async_scheduling": True}], ids=str)
def test_a_plain_reset_hits_the_blocks_of_the_weights_that_are_there(start, model, updated, arguments):
    old, new = plain_greedy(model, PROMPT, 4), plain_greedy(updated, PROMPT, 4)
    engine = start(**arguments)
    engine.ask(PROMPT)
    engine.reset()
    assert engine.ask(PROMPT) == (old, HIT)
    update(engine)
    engine.reset()
    assert engine.ask(PROMPT) == (new, 0)
    engine.reset()  # as a sleep does, before the update
    update(engine)
    assert engine.ask(PROMPT) == (old, HIT)
    update(engine)
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    assert engine.ask(PROMPT) == (new, HIT)
    engine.llm.collective_rpc("reload_weights")
    engine.reset()
    assert engine.ask(PROMPT) == (old, HIT)


def test_a_reset_finds_a_change_of_one_number(start):
    engine = start()
    engine.ask(PROMPT)
    engine.llm.apply_model(lambda model: model.model.layers[1].mlp.down_proj.weight.data[0, 1].add_(1))
    engine.reset()
    assert engine.ask(PROMPT)[1] == 0


@pytest.mark.parametrize("mode", MODES)
def test_an_update_with_no_reset_meets_no_old_block_and_spoils_none(start, model, updated, mode):
    engine, longer = start(options={"load_mode": mode}), PROMPT + tokens(BLOCK, seed=1)
    engine.ask(PROMPT)
    update(engine)
    assert [engine.ask(longer)[0] for _ in range(2)] == [plain_greedy(updated, longer, 4)] * 2
    assert engine.ask(longer) == (plain_greedy(updated, longer, 4), 4 * BLOCK)
    assert start().ask(longer) == (plain_greedy(model, longer, 4), HIT)


def test_kv_of_two_sets_of_weights_is_saved_under_neither(start, store, updated):
    engine = start(enable_prefix_caching=True)
    engine.add(PROMPT, 2 * BLOCK)
    eventually(lambda: engine.step() or engine.counted("ucm_saved_tokens"))
    update(engine)
    engine.drain()
    engine.ask(PROMPT)  # on the old blocks in vLLM's own cache
    assert (store.stats().blocks, engine.counted("ucm_bypassed_requests weights")) == (3, 2)
    engine.reset()
    assert engine.ask(PROMPT) == (plain_greedy(updated, PROMPT, 4), 0)
    assert store.stats().blocks == 6


def test_a_request_that_a_reset_preempts_goes_on_with_the_new_weights(start, updated):
    engine = start()
    name = engine.add(PROMPT, 8)
    eventually(lambda: engine.step() or engine.counted("ucm_saved_tokens"))
    made = next(iter(engine.scheduler.requests.values())).num_output_tokens
    update(engine)
    assert made < 8 and engine.llm.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    answer = engine.answer(name)[0]
    assert answer[made:] == plain_greedy(updated, PROMPT + answer[:made], 8 - made)
    assert engine.ask(PROMPT) == (plain_greedy(updated, PROMPT, 4), HIT)


def test_weights_that_a_kernel_hides_are_shared_only_under_the_users_name(start, monkeypatch):
    def hits(engine):
        return [engine.ask(PROMPT)[1] for _ in range(2)]

    emptied = torch.nn.Linear(1, 1)
    emptied.weight = torch.nn.Parameter(torch.empty(0))
    monkeypatch.setattr(weights.Weights, "_modules", lambda _: iter([emptied]))
    assert [hits(start()) for _ in range(2)] == [[0, HIT]] * 2
    assert hits(start(options={"weights": "first"})) == [0, HIT]
    assert hits(engine := start(options={"weights": "first"})) == [HIT, HIT]
    engine.reset()
    assert hits(engine) == [0, HIT]


def test_an_engine_with_a_share_of_the_experts_has_a_common_name_only_until_a_reset(start, monkeypatch):
    """vLLM's CPU backend needs a NUMA node for each data-parallel engine, so this one is alone in its group."""
    engine = start()
    config, worker = engine.core.vllm_config, engine.core.model_executor.driver_worker.worker

    def names():
        held, report = weights.Weights(config, worker, is_named_by_user=False), Report()
        held.review(Plan(questions=[Question(0, None, False, rereads) for rereads in (False, True)]), report)
        return [answer.base for answer in report.answers]

    with monkeypatch.context() as patched:
        patched.setattr(config.parallel_config, "data_parallel_size", 2)
        patched.setattr(type(config.model_config), "is_moe", True)
        (first, first_after_reset), (second, second_after_reset) = names(), names()
        update(engine)
        assert first == second != names()[0]
        assert len({first, first_after_reset, second_after_reset}) == 3
