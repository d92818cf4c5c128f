"""Compressed states and context parallelism. The worker fails the engine if it ever reads a wrong block."""

import pytest

from tests.engines.vllm.engine import MODES
from tests.support.faults import eventually
from tests.support.models import tokens

BLOCK = 256
PROMPT = tokens(3 * BLOCK + 5)


@pytest.fixture
def start_layout(start):
    def started(layout, options=(), **arguments):
        arguments |= {"worker_cls": "tests.engines.vllm.layout_worker.Worker", "additional_config": {"layout": layout}}
        arguments |= {"max_model_len": 1024, "max_num_batched_tokens": 600, "kv_cache_memory_bytes": 64 << 20}
        return start(options={"load_when": "always", **dict(options)}, **arguments)

    return started


def hits(engine):
    """Of a prompt, of the same again, of one that parts from it, and of one that brings a long answer back."""
    prompts = [PROMPT, PROMPT, PROMPT[: BLOCK + 9] + tokens(BLOCK, seed=1)]
    found = [engine.ask(prompt)[1] for prompt in prompts]
    answer, _ = engine.ask(question := tokens(BLOCK - 3, seed=2), 6)
    return [*found, engine.ask(question + answer)[1]]


def survives_aborts_and_preemptions(engine):
    for steps in range(6):
        for is_aborted in (True, False):
            engine.scramble()
            name = engine.add(PROMPT + tokens(9, seed=steps), 3)
            for _ in range(steps):
                engine.step()
            engine.abort(name) if is_aborted else engine.preempt_all()
            engine.drain()
            assert is_aborted or engine.answer(name) == ([1, 1, 1], 3 * BLOCK)


@pytest.mark.parametrize("mode", MODES)
def test_compressed_states_are_restored_and_only_what_a_hit_reads_is_stored(start_layout, store, lose_blocks, mode):
    engine = start_layout("compressed", {"load_mode": mode}, async_scheduling=True)
    engine.ask(PROMPT, cache_salt="counted")
    shards = engine.scheduler.connector._scheduler._shards
    assert set(shards.block_tokens.values()) == {4, 8, 64, 256}
    assert store.stats().blocks == 3 * sum(
        len(view.families) * (shards.window_blocks[n] or 1) for n, view in shards.views
    )
    assert hits(engine) == [0, 3 * BLOCK, BLOCK, BLOCK] and engine.counted(f"ucm_loads {mode}") == 3
    survives_aborts_and_preemptions(engine)
    lose_blocks(9, 1)
    engine.ask(PROMPT)
    assert engine.counted("ucm_failed_loads") == (mode == "async")
    eventually(lambda: store.stats().pinned_blocks == 0)


def test_a_group_that_vllm_shares_with_nobody_is_left_out(start_layout):
    engine = start_layout("with_a_ring")
    assert len(engine.scheduler.kv_cache_config.kv_cache_groups) == 2
    assert hits(engine) == [0, 3 * BLOCK, BLOCK, BLOCK]


@pytest.mark.server
def test_each_context_parallel_rank_gets_its_own_tokens_back(start_layout, start_daemon):
    daemon, ranks = start_daemon(host_size="16MiB"), {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    options = {"address": daemon.address, "network_timeout_s": 1}
    engine = start_layout(
        "latent", options, hf_overrides={"num_key_value_heads": 1}, load_format="dummy", block_size=128, **ranks
    )
    assert engine.scheduler.block_size == BLOCK
    assert hits(engine) == [0, 3 * BLOCK, BLOCK, BLOCK]
    survives_aborts_and_preemptions(engine)
    name = engine.add(PROMPT)
    eventually(lambda: engine.step() or engine.scheduler.connector._scheduler.loads.overlap.roll.kept_arena())
    daemon.kill()
    engine.drain()
    assert engine.answer(name)[0] == [1] * 4
