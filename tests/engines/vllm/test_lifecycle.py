"""Preemption, aborts, resets and loads that fail. `drain` checks each time that no block has leaked."""

import contextlib
import math
import random
from unittest import mock

import pytest

from tests.engines.vllm.engine import BLOCK, WINDOWED, greedy, stalled, stalled_loads
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens

PROMPT = tokens(4 * BLOCK + 5)


@pytest.mark.parametrize("arguments", [{}, {"enable_prefix_caching": True}, {"async_scheduling": True}], ids=str)
def test_requests_survive_repeated_preemption(start, model, arguments):
    engine = start(num_gpu_blocks_override=10, max_model_len=256, **arguments)
    prompts = [tokens(BLOCK + 5 * seed, seed) for seed in range(4)]
    names = [engine.add(prompt, 5 * BLOCK) for prompt in prompts]
    engine.drain()
    assert [engine.answer(name)[0] for name in names] == [plain_greedy(model, each, 5 * BLOCK) for each in prompts]
    assert engine.counted("num_preemptions") >= 3 and engine.counted("ucm_loaded_tokens host") > 0


def test_a_save_whose_blocks_are_taken_by_preemption_is_dropped(start, model):
    engine = start(num_gpu_blocks_override=8, max_model_len=224)
    first, second = tokens(2 * BLOCK - 2), tokens(5 * BLOCK - 9, seed=1)
    with stalled(engine.runtime.savers):
        names = engine.add(first, 3 * BLOCK), engine.add(second, BLOCK)
        eventually(lambda: engine.step() or (names[0] in engine.outputs and engine.outputs[names[0]].finished))
    engine.drain()
    assert engine.counted("num_preemptions") and engine.counted("ucm_dropped_saves")
    assert engine.answer(names[1])[0] == plain_greedy(model, second, BLOCK)
    assert engine.ask(second) == (plain_greedy(model, second, 4), 4 * BLOCK)


def test_a_finished_requests_save_keeps_its_blocks_while_others_run(start, model):
    engine = start()
    with stalled(engine.runtime.savers):
        for prompt in (PROMPT, tokens(200, seed=1), tokens(200, seed=2)):
            engine.llm.generate([{"prompt_token_ids": prompt}], greedy(1), use_tqdm=False)
    engine.drain()
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)


def test_a_stalled_save_gives_its_blocks_up_to_a_request_that_needs_them(start, model):
    engine = start(num_gpu_blocks_override=8, max_model_len=224)
    with stalled(engine.runtime.savers):
        for prompt in (PROMPT, tokens(200, seed=1)):
            engine.llm.generate([{"prompt_token_ids": prompt}], greedy(1), use_tqdm=False)
    engine.drain()
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 0)


def test_a_cancelled_save_keeps_its_blocks_from_a_runner_that_zeroes_them_first(start, model, store, monkeypatch):
    """vLLM's V2 runner, which needs a GPU, zeroes a step's new blocks before it calls the connector."""
    engine, stall = start(num_gpu_blocks_override=8, max_model_len=224), contextlib.ExitStack()
    execute = engine.core.model_executor.execute_model

    def zero_and_execute(output, *arguments, **keywords):
        for request in output.scheduled_new_reqs:
            for tensor in engine.tensors:
                tensor[request.block_ids[0]] = 0
        if output.kv_connector_metadata.cancelled_saves:
            stall.close()
            eventually(lambda: store.stats().blocks == 4)
        return execute(output, *arguments, **keywords)

    monkeypatch.setattr(engine.core.model_executor, "execute_model", zero_and_execute)
    with stall:
        stall.enter_context(stalled(engine.runtime.savers))
        engine.llm.generate([{"prompt_token_ids": PROMPT}], greedy(1), use_tqdm=False)
        engine.add(tokens(6 * BLOCK, seed=1), 1)
        with mock.patch("ucm.connectors.vllm.saves._PATIENCE_S", 0):
            engine.scheduler.connector.has_pending_block_frees()  # as for a running request with no room
        engine.step()
    monkeypatch.undo()
    engine.drain()
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)


def test_other_requests_run_during_a_load(start, model):
    engine = start()
    engine.ask(PROMPT)
    with stalled_loads(engine.runtime):
        loading, running = engine.add(PROMPT), engine.add([1, 2, 3], 8)
        eventually(lambda: engine.step() or (running in engine.outputs and engine.outputs[running].finished))
        assert loading not in engine.outputs
    engine.drain()
    assert engine.answer(loading) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)


@pytest.mark.parametrize("intact", [0, 2])
def test_a_failed_load_is_recomputed_and_saved_again_right(start, model, lose_blocks, intact):
    engine, longer = start(options={"load_mode": "async"}), PROMPT + tokens(2 * BLOCK, seed=1)
    engine.ask(PROMPT)
    lose_blocks(intact)
    assert engine.ask(longer)[0] == plain_greedy(model, longer, 4)
    assert (engine.counted("ucm_failed_loads"), engine.counted("ucm_loaded_tokens host")) == (1, intact * BLOCK)
    assert engine.ask(longer) == (plain_greedy(model, longer, 4), 6 * BLOCK)


@pytest.mark.parametrize(("architecture", "changes", "_"), WINDOWED)
def test_a_failed_load_of_a_window_starts_the_request_again(start, checkpoint, lose_blocks, architecture, changes, _):
    folder, model = checkpoint(architecture, **changes)
    engine = start(folder, {"load_mode": "async"})
    engine.ask(PROMPT)
    lose_blocks(1)
    assert engine.ask(PROMPT)[0] == plain_greedy(model, PROMPT, 4)
    assert engine.counted("ucm_failed_loads") == 1


@pytest.mark.parametrize("is_aborted", [False, True])
def test_vllms_own_cache_does_not_spread_a_failed_load(start, model, lose_blocks, is_aborted):
    engine = start(options={"load_mode": "async"}, enable_prefix_caching=True)
    engine.ask(PROMPT)
    assert engine.llm.reset_prefix_cache()
    engine.ask([1], 1)  # so that the weights are read, and the next step loads
    engine.scramble()
    lose_blocks(1)
    longer = PROMPT + tokens(2 * BLOCK, seed=1)
    first, second = engine.add(PROMPT), engine.add(longer)
    engine.step()
    if is_aborted:
        engine.abort(first)
    engine.drain()
    assert engine.answer(second)[0] == plain_greedy(model, longer, 4)
    assert engine.llm.reset_prefix_cache()
    assert engine.ask(longer) == (plain_greedy(model, longer, 4), 6 * BLOCK)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_abort_in_any_state_frees_the_blocks(start, model, overlap):
    engine = start(options={"load_mode": "async"}, max_num_batched_tokens=48, async_scheduling=overlap)
    engine.ask(PROMPT)
    for stall in (lambda: stalled_loads(engine.runtime), lambda: stalled(engine.runtime.savers)):
        for steps in range(7):
            with stall():
                name = engine.add(PROMPT + tokens(3 * BLOCK, seed=1 + steps), 40)
                for _ in range(steps):
                    engine.step()
                engine.abort(name)
                engine.step()
            engine.drain()
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)


def test_a_pause_deletes_nothing_and_saves_nothing_from_discarded_memory(start, model, store):
    engine, prompt = start(), tokens(2 * BLOCK - 1, seed=1)
    engine.ask(PROMPT)
    with mock.patch("ucm.connectors.vllm.keeping._DECODE_SAVE_EVERY_S", math.inf):
        engine.ask(prompt, 3, cache_salt="the first save of a generated block does not wait")
        name = engine.add(prompt, 3)
        eventually(lambda: engine.step() or (name in engine.outputs and engine.outputs[name].finished))
    engine.llm.sleep(level=1)  # before the workers have heard of the last block
    engine.scramble()
    engine.llm.wake_up()
    engine.drain()
    turn = [*prompt, *engine.answer(name)[0]]
    assert engine.ask(turn) == (plain_greedy(model, turn, 4), BLOCK)
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)


@pytest.mark.parametrize("arguments", [{"enable_prefix_caching": True}, {"async_scheduling": True}], ids=str)
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_random_traffic_with_faults_gives_no_wrong_answer(start, checkpoint, store, lose_blocks, arguments, is_hybrid):
    folder, model = checkpoint(WINDOWED[0][0], **WINDOWED[0][1]) if is_hybrid else checkpoint()
    sizes = {"num_gpu_blocks_override": 14 + 8 * is_hybrid, "max_model_len": 256, "max_num_batched_tokens": 80}
    engine, dice, expected = start(folder, {"load_when": "always"}, **sizes, **arguments), random.Random(0), {}
    overlap = engine.scheduler.connector._scheduler.loads.overlap
    overlap.is_wanted = lambda _, __, step_tokens, is_alone: step_tokens % 2  # its own choice rests on timings
    for _ in range(40):
        prompt, count = tokens(200, seed=dice.randrange(3))[: dice.randrange(1, 200)], dice.choice([1, 3, 40])
        expected[name := engine.add(prompt, count)] = plain_greedy(model, prompt, count)
        lose_blocks(*[dice.randrange(2)] * (dice.random() < 0.2))
        for _ in range(dice.randrange(12)):
            engine.step()
        if dice.random() < 0.2:
            engine.abort(name)
            del expected[name]
    engine.drain()
    assert {name: engine.answer(name)[0] for name in expected} == expected
    assert engine.counted("ucm_failed_loads") and engine.counted("ucm_loads layerwise")
    eventually(lambda: store.stats().pinned_blocks == 0)
