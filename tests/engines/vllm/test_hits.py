"""What is loaded and saved. Every answer is compared with that of transformers alone."""

import contextlib
import itertools
import time

import pytest

from tests.engines.vllm.engine import BLOCK, MLA, MODES, WINDOWED, Engine, greedy, transfer_config
from tests.support import seams
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens


@pytest.mark.parametrize("mode", MODES)
def test_a_repeated_prompt_computes_only_its_last_block(start, model, mode):
    engine = start(options={"load_mode": mode})
    for length in (1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 5 * BLOCK + 7):
        prompt = tokens(length, seed=length)
        assert engine.ask(prompt, 1) == (plain_greedy(model, prompt, 1), 0)
        assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), (length - 1) // BLOCK * BLOCK)
    assert engine.counted("ucm_loaded_tokens host") == 7 * BLOCK
    assert engine.counted("prompt_tokens_cached_by_source host") == 7 * BLOCK


@pytest.mark.parametrize("mode", MODES)
def test_a_chunked_prefill_goes_on_from_vllms_own_hit_and_the_stores(start, model, store, mode):
    engine = start(options={"load_mode": mode}, enable_prefix_caching=True, max_num_batched_tokens=48)
    prompt = tokens(7 * BLOCK + 5)
    expected = plain_greedy(model, prompt, 4)
    engine.ask(prompt[: 5 * BLOCK + 1], 1)
    assert engine.llm.reset_prefix_cache()
    engine.scramble()
    assert engine.ask(prompt[: 2 * BLOCK + 1], 1)[1] == 2 * BLOCK
    assert engine.ask(prompt) == (expected, 5 * BLOCK)
    assert engine.counted("ucm_loaded_tokens host") == 5 * BLOCK

    store.clear()  # vLLM's own hit is now the longer one, and is saved again
    assert engine.ask(prompt) == (expected, 7 * BLOCK)
    assert engine.llm.reset_prefix_cache()
    engine.scramble()
    assert engine.ask(prompt) == (expected, 7 * BLOCK)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_turn_hits_the_generated_tokens_at_once(start, model, overlap):
    engine = start(async_scheduling=overlap)
    assert engine.core.batch_queue_size == 1 + overlap
    prompts = [tokens(20 + seed, seed) for seed in range(3)]
    firsts = engine.llm.generate([{"prompt_token_ids": each} for each in prompts], greedy(4 * BLOCK), use_tqdm=False)
    turns = [[*prompt, *first.outputs[0].token_ids, 7, 8] for prompt, first in zip(prompts, firsts, strict=True)]
    names = [engine.add(turn) for turn in turns]
    engine.drain()
    assert [engine.answer(name) for name in names] == [(plain_greedy(model, turn, 4), 4 * BLOCK) for turn in turns]


def test_each_layout_round_trips_under_keys_of_its_own(start, model, monkeypatch):
    prompt, strides = tokens(3 * BLOCK + 5), set()
    for layout in ("LBHNC", "LBNHC", "BLHNC", "BLNHC", "BHLNC", "LHBNC"):
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
        engine = start()
        strides.add(engine.tensors[0].stride())
        assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), 0)
        engine.ask(tokens(2 * BLOCK + 9, seed=1), 1)  # so that other blocks are next
        assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), 3 * BLOCK)
    assert len(strides) == 6


@pytest.mark.parametrize(("architecture", "changes", "groups"), WINDOWED)
def test_sliding_windows_are_restored(start, checkpoint, architecture, changes, groups):
    folder, model = checkpoint(architecture, **changes)
    engine = start(folder, max_num_batched_tokens=64)
    assert len(engine.scheduler.kv_cache_config.kv_cache_groups) == groups
    prompt = tokens(8 * BLOCK + 3)
    answer = plain_greedy(model, prompt, 2 * BLOCK)
    assert engine.ask(prompt, 2 * BLOCK) == (answer, 0)
    for turn, blocks in ((prompt, 8), (prompt[: 4 * BLOCK] + tokens(9, seed=1), 4), (prompt + answer + [7], 10)):
        assert engine.ask(turn) == (plain_greedy(model, turn, 4), blocks * BLOCK)


def test_a_hybrid_model_keeps_its_capacity(start, checkpoint):
    folder, _ = checkpoint("gemma2", **WINDOWED[0][1])
    plain = Engine(folder, None)
    expected = plain.scheduler.kv_cache_config.num_blocks, plain.scheduler.kv_cache_config.kv_cache_groups
    plain.close()
    cache = start(folder).scheduler.kv_cache_config
    assert (cache.num_blocks, cache.kv_cache_groups) == expected


def test_mla_is_restored(start, checkpoint):
    folder, model = checkpoint("deepseek_v3", **MLA)
    engine, prompt = start(folder), tokens(65)
    assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), 0)
    assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), 64)
    longer = prompt + tokens(9, seed=1)
    assert engine.ask(longer)[0] == plain_greedy(model, longer, 4)


def test_a_producer_only_saves_and_a_consumer_only_loads(start, lasting_daemon):
    def engine_as(role):
        config = transfer_config(address=lasting_daemon.address) | {"kv_role": role}
        return start(kv_transfer_config=config | {"kv_connector_module_path": "ucm.connectors.vllm"})

    saved, unsaved = tokens(BLOCK + 1), tokens(BLOCK + 1, seed=1)
    producer = engine_as("kv_producer")
    assert [producer.ask(saved)[1] for _ in range(2)] == [0, 0]
    consumer = engine_as("kv_consumer")
    assert [consumer.ask(prompt)[1] for prompt in (saved, unsaved, unsaved)] == [BLOCK, 0, 0]


def test_a_slow_tier_is_passed_over_and_that_is_counted(start, model, monkeypatch):
    engine, prompt = start(), tokens(8 * BLOCK + 1)
    engine.ask(prompt)
    seams.before_copies(monkeypatch, lambda _: time.sleep(3))
    assert engine.ask(prompt)[1] == 8 * BLOCK
    assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), 0)
    assert engine.counted("ucm_declined_tokens") == 8 * BLOCK


@pytest.mark.parametrize(("conversations", "turns", "is_spared"), [(6, 1, False), (2, 3, False), (6, 3, True)])
def test_the_connector_adds_no_work_to_plain_prefix_caching(start, checkpoint, conversations, turns, is_spared):
    """With no reuse, with reuse that fits in vLLM's pool, and with more. `make bench-vllm` times the same."""

    def computed_tokens(engine):
        for turn, seed in itertools.product(range(turns), range(conversations)):
            engine.ask(tokens(200, seed)[: (2 + turn) * BLOCK + 5])
        return engine.counted("prompt_tokens_by_source local_compute")

    arguments = {"enable_prefix_caching": True, "num_gpu_blocks_override": 12, "max_model_len": 256}
    with contextlib.closing(Engine(checkpoint()[0], None, **arguments)) as plain:
        plain_tokens = computed_tokens(plain)
    spared_tokens = plain_tokens - computed_tokens(engine := start(**arguments))
    assert plain_tokens > 0 and spared_tokens == engine.counted("ucm_loaded_tokens host")
    assert (spared_tokens > 0) == is_spared
    assert engine.counted("ucm_saved_tokens") == conversations * (1 + turns) * BLOCK


def test_a_requests_hint_reaches_its_blocks_and_a_wrong_one_does_no_harm(start, store):
    engine = start()
    for seed, hint in enumerate([{"ttl_s": "soon"}, ["ended"], {"other": 1}, {"ttl_s": 0.01}]):
        sampling = greedy(1)
        sampling.extra_args = {"kv_transfer_params": {"ucm": hint}}
        engine.llm.generate([{"prompt_token_ids": tokens(2 * BLOCK + 1, seed)}], sampling, use_tqdm=False)
    engine.drain()
    eventually(lambda: store.stats().blocks == 3 * 2)
    assert [engine.ask(tokens(2 * BLOCK + 1, seed))[1] for seed in range(4)] == [2 * BLOCK] * 3 + [0]


def test_waiting_prompts_are_looked_up_while_the_model_runs(start, model):
    engine, prompts = start(max_num_seqs=1), [tokens(2 * BLOCK + 5, seed) for seed in (11, 12)]
    engine.ask(prompts[1])
    first, second = (engine.add(prompt, 8) for prompt in prompts)
    eventually(lambda: engine.step() or first in engine.outputs)
    (waiting,) = engine.scheduler.connector._scheduler._requests.unasked.values()
    assert waiting.lookup.future.result().match.blocks == 2
    engine.drain()
    assert engine.answer(second) == (plain_greedy(model, prompts[1], 8), 2 * BLOCK)
