"""Loads that run under their own forward pass, which must be unable to fail."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import CUDAGraphMode
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.forward_context import override_forward_context
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

import ucm
from tests.engines.vllm.engine import BLOCK, WINDOWED, stalled
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens
from ucm.store.load import Load
from ucm.store.view import KV

PROMPT = tokens(4 * BLOCK + 5)
LAYER_BY_LAYER = ["wait 0", "done 0", "wait 1", "done 1", "wait 2", "done 2"]
ALL_FIRST = ["wait 2", "done 0", "done 1", "done 2"]


def watch_layers(engine, monkeypatch):
    """Gives a list that takes each wait for a layer's KV, and each layer's end."""
    order, order_after = [], Load.order_after
    monkeypatch.setattr(Load, "order_after", lambda load, n: (order.append(f"wait {n}"), order_after(load, n))[1])
    for n, layer in enumerate(engine.llm.apply_model(lambda model: model.model.layers)[0]):
        layer.register_forward_hook(lambda *_, n=n: order.append(f"done {n}"))
    return order


def call_connector_as_v2(engine, monkeypatch, replays_graph):
    """The V2 runner needs a GPU. So its own class for a connector's calls goes around the CPU runner's pass."""
    runner = engine.core.model_executor.driver_worker.model_runner
    with mock.patch.object(type(get_kv_transfer_group()), "register_kv_caches"):
        calls = ActiveKVConnector(engine.core.vllm_config, {})

    @contextlib.contextmanager
    def around_pass(scheduler_output, **_):
        with contextlib.ExitStack() as replay:
            with override_forward_context(None) if replays_graph else contextlib.nullcontext():
                calls.pre_forward(scheduler_output)
            if replays_graph:  # no Python runs in it
                replay.enter_context(mock.patch.object(calls.kv_connector, "wait_for_layer_load"))
            yield (output := SimpleNamespace())
        calls.finish_forward()
        vars(output).update(vars(calls.post_forward(scheduler_output.finished_req_ids)))

    monkeypatch.setattr(runner, "maybe_get_kv_connector_output", around_pass)
    monkeypatch.setattr(runner, "kv_connector_no_forward", lambda output, _: calls.no_forward(output))


@pytest.mark.parametrize(("replays_graph", "expected"), [(False, LAYER_BY_LAYER), (True, ALL_FIRST)])
def test_layers_overlap_their_load_at_vllms_gpu_defaults(start, model, store, monkeypatch, replays_graph, expected):
    engine = start(async_scheduling=True, enable_prefix_caching=True)
    call_connector_as_v2(engine, monkeypatch, replays_graph=False)
    engine.ask(PROMPT)
    engine.reset(), engine.scramble()
    call_connector_as_v2(engine, monkeypatch, replays_graph)
    order = watch_layers(engine, monkeypatch)
    assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)
    assert order[: len(expected)] == expected
    assert (engine.counted("ucm_loads layerwise"), engine.counted("ucm_loads async")) == (1, 0)
    eventually(lambda: store.stats().pinned_blocks == 0)


def test_hooks_are_trusted_only_in_a_graph_mode_that_has_called_them(start, model, monkeypatch):
    engine = start()
    engine.ask(PROMPT)
    order, runner = watch_layers(engine, monkeypatch), engine.core.model_executor.driver_worker.model_runner
    dispatch = runner._determine_batch_execution_and_padding
    piecewise = lambda *given, **named: (CUDAGraphMode.PIECEWISE, *dispatch(*given, **named)[1:])  # noqa: E731
    monkeypatch.setattr(runner, "_determine_batch_execution_and_padding", piecewise)
    for expected in (ALL_FIRST, LAYER_BY_LAYER):
        order.clear()
        assert engine.ask(PROMPT) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)
        assert order[: len(expected)] == expected


def test_a_model_that_skips_the_layer_hook_waits_for_the_whole_load(start, model, monkeypatch):
    engine = start()
    monkeypatch.setattr(type(engine.scheduler.connector), "wait_for_layer_load", lambda *_: None)
    order = watch_layers(engine, monkeypatch)
    assert [engine.ask(PROMPT, 1) for _ in range(2)] == [(plain_greedy(model, PROMPT, 1), hit) for hit in (0, 128)]
    assert order[3:] == ALL_FIRST


@pytest.mark.parametrize("is_windowed", [False, True])
def test_no_fault_reaches_a_load_once_it_is_promised(start, start_daemon, checkpoint, monkeypatch, is_windowed):
    folder, model = checkpoint(WINDOWED[0][0], **WINDOWED[0][1]) if is_windowed else checkpoint()
    daemon, load_held, faults = start_daemon(host_size="16MiB", disk_size="64MiB"), KV.load_held, []
    options = {"address": daemon.address, "network_timeout_s": 1, "load_when": "always"}
    engine = start(folder, options, async_scheduling=True)

    def load_after_fault(kv, *arguments):
        while faults:
            faults.pop()()
        return load_held(kv, *arguments)

    def clear():
        with ucm.connect(daemon.address) as other:
            other.clear()

    def until_noticed(fault):
        return lambda: (fault(), eventually(lambda: not engine.runtime.daemon.arena()))

    def is_layerwise():
        """An asynchronous load may fail: the scheduler can find a new daemon before the worker does."""
        names = ["ucm_loads layerwise", "ucm_loads async", "ucm_failed_loads"]
        before = list(map(engine.counted, names))
        assert engine.ask(PROMPT)[0] == plain_greedy(model, PROMPT, 4)
        layerwise, asynchronous, failed = (engine.counted(name) - old for name, old in zip(names, before, strict=True))
        assert failed <= asynchronous
        return layerwise > 0

    monkeypatch.setattr(KV, "load_held", load_after_fault)
    cases = [(clear, None), (until_noticed(daemon.freeze), daemon.thaw), (until_noticed(daemon.kill), daemon.start)]
    for fault, repair in cases:
        eventually(is_layerwise)
        faults.append(fault)
        eventually(is_layerwise)
        assert not faults
        if repair:
            repair()
    eventually(is_layerwise)
    assert len(engine.runtime.arenas) <= 1
    with ucm.connect(daemon.address) as other:
        eventually(lambda: other.stats().pinned_blocks == 0)


@pytest.mark.parametrize(("mode", "taken"), [("auto", "async"), ("layerwise", "layerwise")])
def test_other_requests_run_while_a_disk_hit_is_brought_up(start, start_daemon, model, mode, taken):
    daemon = start_daemon(host_size="1MiB", disk_size="64MiB")
    engine = start(options={"address": daemon.address, "load_mode": mode, "load_when": "always"})
    engine.ask(PROMPT, 1)
    with ucm.connect(daemon.address) as other:
        for seed in range(1, 5):
            other.flush()
            engine.ask(tokens(12 * BLOCK, seed), 1)
        other.flush()
    engine.scramble()
    with stalled(engine.scheduler.connector._scheduler._overlap.threads):
        loading, running = engine.add(PROMPT), engine.add([1, 2, 3], 8)
        engine.run_until_answered(running)
        assert (loading in engine.outputs) == (taken == "async")
    engine.drain()
    assert engine.answer(loading) == (plain_greedy(model, PROMPT, 4), 4 * BLOCK)
    assert engine.counted(f"ucm_loads {taken}") == 1 and engine.counted("ucm_loaded_tokens disk") == 4 * BLOCK


def test_beside_running_requests_a_load_is_layerwise_only_if_its_prefill_hides_it(start, monkeypatch):
    engine = start(options={"load_when": "always"})
    engine.ask(PROMPT, 1)

    def mode_beside_another(seed):
        before = engine.counted("ucm_loads layerwise")
        engine.add([1, 2, 3], 8), engine.add(PROMPT + tokens(2 * BLOCK, seed), 1)
        engine.drain()
        return "layerwise" if engine.counted("ucm_loads layerwise") > before else "async"

    cost = engine.scheduler.connector._scheduler.loads.cost
    assert mode_beside_another(1) == "async"  # no load has been timed yet
    monkeypatch.setattr(cost, "prefill_s", lambda start, count: count * 1.0)
    assert mode_beside_another(2) == "layerwise"
    monkeypatch.setattr(cost, "prefill_s", lambda start, count: count * 1e-9)
    assert mode_beside_another(3) == "async"


def test_a_daemon_that_shares_no_memory_gets_asynchronous_loads(start, model):
    engine = start(options={"transport": "stream", "load_mode": "layerwise"})
    assert [engine.ask(PROMPT) for _ in range(2)] == [(plain_greedy(model, PROMPT, 4), hit) for hit in (0, 128)]
    assert engine.counted("ucm_loads async") == 1


def test_an_abort_or_a_preemption_at_any_step_lets_the_hold_go(start, model, store):
    engine = start(options={"load_mode": "layerwise"}, async_scheduling=True, max_num_batched_tokens=48)
    engine.ask(PROMPT)
    for steps in range(6):
        for is_aborted in (True, False):
            name = engine.add(prompt := PROMPT + tokens(2 * BLOCK, seed=1 + 2 * steps + is_aborted), 3)
            for _ in range(steps):
                engine.step()
            engine.abort(name) if is_aborted else engine.preempt_all()
            engine.drain()
            assert is_aborted or engine.answer(name)[0] == plain_greedy(model, prompt, 3)
            eventually(lambda: store.stats().pinned_blocks == 0)
