"""From a prefill server to a decode server, through the store alone."""

import time
from unittest import mock

import pytest

import ucm
from tests.engines.vllm.engine import BLOCK, greedy, transfer_config
from tests.support import seams
from tests.support.models import plain_greedy, tokens
from tests.support.servers import shared_folder

PROMPTS = [tokens(4 * BLOCK + 1 + seed, seed) for seed in range(20)]


def prefill(engine, prompt, **parameters):
    """Returns as soon as the engine has answered, with the prompt's keys."""
    shards, sampling = engine.scheduler.connector._scheduler._shards, greedy(1)
    sampling.extra_args = {"kv_transfer_params": parameters}
    with mock.patch.object(shards, "look_up", wraps=shards.look_up) as look_up:
        (output,) = engine.llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
    assert output.outputs[0].finish_reason == "length"
    return shards.specs[0], look_up.call_args.args[0][0]


@pytest.mark.parametrize(
    ("role", "parameters", "is_remote"), [("kv_producer", {}, True), ("kv_both", {"do_remote_decode": True}, False)]
)
def test_the_whole_prompt_is_there_once_prefill_has_answered(
    start, start_daemon, model, tmp_path, monkeypatch, role, parameters, is_remote
):
    remote = {"remote": shared_folder(tmp_path)[0]} if is_remote else {}
    near = start_daemon(host_size="16MiB", **remote)
    far = start_daemon(host_size="16MiB", **remote) if is_remote else near
    config = transfer_config(address=near.address, network_timeout_s=2) | {"kv_role": role}
    engine = start(kv_transfer_config=config, async_scheduling=True, max_num_batched_tokens=3 * BLOCK)
    with ucm.connect(far.address) as store, monkeypatch.context() as slowly:
        seams.before_copies(slowly, lambda _: time.sleep(0.02))
        for prompt in PROMPTS:
            spec, keys = prefill(engine, prompt, **parameters)
            assert store.attach(spec).lookup(keys) == 4
    near.freeze()
    prefill(engine, unsaved := tokens(2 * BLOCK + 1, seed=99), **parameters)
    near.thaw()

    config = transfer_config(address=far.address, load_when="always") | {"kv_role": "kv_consumer"}
    engine = start(kv_transfer_config=config)
    for prompt in PROMPTS[-3:]:
        assert engine.ask(prompt) == (plain_greedy(model, prompt, 4), 4 * BLOCK)
    far.kill()
    assert engine.ask(unsaved) == (plain_greedy(model, unsaved, 4), 0)
