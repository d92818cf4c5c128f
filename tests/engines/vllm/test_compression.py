"""The options `compress` and `guard`. The Runner, with the same even budgets, is the reference."""

import pytest

import ucm
from tests.engines.vllm.documents import ask, wishing
from tests.engines.vllm.engine import BLOCK, MODES
from tests.support.models import plain_greedy, tokens
from ucm.compression import Compress
from ucm.connectors.hf import Runner

CONTEXT, QUESTION, OTHER_QUESTION = tokens(384, 1), tokens(9, 2), tokens(11, 3)
PROMPT, KEPT = CONTEXT + QUESTION, 96
KEYDIFF = {"compress": "keydiff,ratio=0.75"}


def runners_answer(model, setting, question, count=8, context=CONTEXT):
    with ucm.open(host_size="8MiB") as store:
        runner = Runner(model, store, compress=Compress.parse(f"{setting},heads=uniform,layers=uniform"))
        return runner.generate([context, question], count, eos_token_id=[]).tokens


def exact_share(prompt, answer):
    return float(answer[0] == exact_share.first_token)


@pytest.mark.parametrize("method", ["kvzip,consensus=true", "expected-attention", "snapkv", "h2o", "streaming"])
def test_a_context_is_compressed_once_and_answers_as_in_the_runner(start, model, method):
    engine = start(options={"compress": (setting := f"{method},ratio=0.75")})
    assert ask(engine, PROMPT, 8, compress=len(CONTEXT)) == (runners_answer(model, setting, QUESTION), KEPT)
    assert ask(engine, CONTEXT + OTHER_QUESTION, 8) == (runners_answer(model, setting, OTHER_QUESTION), KEPT)
    assert engine.counted("ucm_stored_documents compressed") == 1
    assert (engine.counted("ucm_compressed_requests"), engine.counted("ucm_evicted_tokens")) == (2, 2 * (384 - KEPT))


@pytest.mark.parametrize("mode", MODES)
def test_another_engine_with_short_steps_loads_it_and_exact_requests_never_do(start, model, mode):
    small = {"max_num_batched_tokens": 50, "enable_prefix_caching": True}
    ask(start(options=KEYDIFF, **small), CONTEXT + QUESTION[:2], compress=True)
    engine = start(options=KEYDIFF | {"load_mode": mode}, **small)
    lossy = runners_answer(model, KEYDIFF["compress"], QUESTION, 2 * BLOCK)
    assert [ask(engine, PROMPT, 2 * BLOCK) for _ in range(2)] == [(lossy, KEPT)] * 2
    assert ask(engine, PROMPT, cache_salt="other") == (plain_greedy(model, PROMPT, 4), 0)
    assert ask(engine, PROMPT, reuse=False) == (plain_greedy(model, PROMPT, 4), 0)
    placeholders = CONTEXT[:BLOCK] + [*dict.fromkeys(CONTEXT[BLOCK:])][: KEPT - BLOCK] + QUESTION
    assert ask(engine, placeholders)[0] == plain_greedy(model, placeholders, 4)


def test_over_three_times_as_many_requests_run_at_once(start):
    engine = start(options=KEYDIFF, num_gpu_blocks_override=1 + 2 * 13, max_model_len=416)
    contexts, most_running = [tokens(384, seed) for seed in range(8)], []
    for context in contexts:
        ask(engine, context + QUESTION, 1, compress=len(context))
    for may_reuse in (False, True):
        for context in contexts:
            engine.add(context + QUESTION, sampling=wishing(20, reuse=may_reuse))
        most_running.append(0)
        while engine.scheduler.has_requests():
            engine.step()
            most_running[-1] = max(most_running[-1], len(engine.scheduler.running))
    assert most_running == [2, 6]


@pytest.mark.parametrize("place", [0, 2])
def test_a_context_that_does_not_arrive_is_computed_in_full(start, model, lose_blocks, place):
    engine = start(options=KEYDIFF | {"load_mode": "async"})
    ask(engine, PROMPT, compress=len(CONTEXT))
    lose_blocks(place)
    assert ask(engine, PROMPT)[0] == plain_greedy(model, PROMPT, 4) and engine.counted("ucm_lost_documents") == 1


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_preempted_request_loads_it_again_or_gets_its_prompt_back(start, model, store, is_lost):
    engine, lossy = start(options=KEYDIFF), runners_answer(model, KEYDIFF["compress"], QUESTION)
    name = engine.add(PROMPT, sampling=wishing(8, compress=len(CONTEXT)))
    while name not in engine.outputs or len(engine.outputs[name].outputs[0].token_ids) < 3:
        engine.step()
    engine.preempt_all()
    if is_lost:
        store.clear()
    engine.drain()
    assert engine.answer(name)[0] == (lossy[:3] + plain_greedy(model, PROMPT + lossy[:3], 5) if is_lost else lossy)


def test_new_weights_never_meet_an_old_context(start):
    engine = start(options=KEYDIFF)
    ask(engine, PROMPT, compress=len(CONTEXT))
    engine.llm.collective_rpc("negate_values")
    engine.reset()
    assert ask(engine, PROMPT)[1] == 0


@pytest.mark.usefixtures("plain_cpu_cache")
def test_a_codec_shrinks_what_stays(start, store):
    sizes = []
    for codec in ({}, {"codec": "int8"}):
        store.clear()
        assert ask(start(options=KEYDIFF | codec), PROMPT, compress=len(CONTEXT))[1] == KEPT
        sizes.append(store.stats().tiers["host"].used_bytes)
    assert sizes[1] < sizes[0] / 2


@pytest.mark.parametrize("score", [{}, {"score": f"{__name__}:exact_share"}], ids=["agreement", "score"])
def test_the_guard_rolls_back_and_the_context_is_compressed_again(start, model, score):
    exact_share.first_token = plain_greedy(model, PROMPT, 1)[0]
    engine = start(options=KEYDIFF | {"guard": {"sample": 1, "window": 2, **score}})
    assert ask(engine, PROMPT, 8, compress=len(CONTEXT))[0][0] != exact_share.first_token
    gauges = {each.name: each.value for each in engine.llm.get_metrics() if each.name.startswith("vllm:ucm_guard_")}
    assert gauges["vllm:ucm_guard_score"] < gauges["vllm:ucm_guard_control_score"] == 1
    assert gauges["vllm:ucm_guard_error"] > 0 and 0 < gauges["vllm:ucm_guard_evicted_attention"] < 1
    assert [ask(engine, PROMPT, 8)[1] for _ in range(2)] == [KEPT, 8 * BLOCK]
    assert [engine.counted(f"ucm_guard_{name}") for name in ("samples", "rollbacks")] == [3, 1]
    assert engine.counted("ucm_compression_ratio") == 0.375
