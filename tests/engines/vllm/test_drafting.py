"""The proposer beside the connector."""

import json
import subprocess
import sys

import pytest
from vllm import SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import ucm
from tests.engines.servers import SMOL, EngineServer
from tests.engines.vllm.engine import BLOCK, serve_command
from tests.support.models import plain_greedy, tokens
from ucm.speculation import PMRTree

PROPOSER = {"method": "custom_class", "model": "ucm.connectors.vllm.UCMProposer", "num_speculative_tokens": 8}
ACCEPTED = "spec_decode_num_accepted_tokens"


@pytest.fixture
def start_drafting(start):
    """The budget is off unless asked for, since it follows the clock."""

    def started(draft=(), **arguments):
        return start(options={"draft": {"adaptive": False} | dict(draft)}, speculative_config=PROPOSER, **arguments)

    return started


def accepted_in(engine, prompt, expected, **request):
    before = engine.counted(ACCEPTED)
    assert engine.ask(prompt, len(expected), **request)[0] == expected
    return engine.counted(ACCEPTED) - before


def test_answers_are_drafted_only_for_their_own_tenant_and_saved_right(start_drafting, model):
    engine, prompt = start_drafting(), tokens(70)
    answer = plain_greedy(model, prompt, 80)

    unaided = accepted_in(engine, prompt, answer[:60], cache_salt="a")
    assert unaided < 10
    assert accepted_in(engine, prompt, answer[:60], cache_salt="a") > 45
    assert accepted_in(engine, prompt, answer[:60], cache_salt="b") == unaided
    assert accepted_in(engine, prompt, answer[:60]) == unaided
    assert engine.counted("spec_decode_num_draft_tokens") > engine.counted(ACCEPTED)
    assert engine.ask(prompt + answer[:60], 20, cache_salt="b") == (answer[60:], 4 * BLOCK)


def test_equal_requests_of_two_tenants_in_one_batch_are_not_mistaken(start_drafting, model):
    engine, prompt = start_drafting(), tokens(20)
    answer = plain_greedy(model, prompt, 40)
    accepted_in(engine, prompt, answer, cache_salt="a")

    for salts, drafts in ((["b", "a"], False), (["a", "a"], True)):
        before = engine.counted(ACCEPTED)
        names = [engine.add(prompt, 40, cache_salt=salt) for salt in salts]
        engine.drain()
        assert [engine.answer(name)[0] for name in names] == [answer] * 2
        assert engine.counted(ACCEPTED) - before > 60 if drafts else engine.counted(ACCEPTED) == before


def test_documents_are_added_and_forgotten_under_a_running_engine(start_drafting, model, tmp_path):
    where = {"path": str(tmp_path), "tokenizer": "tiny"}
    engine, prompt = start_drafting(where), tokens(30)
    answer = plain_greedy(model, prompt, 50)

    PMRTree(**where).add({"notes": answer}, salt="a")
    assert accepted_in(engine, prompt, answer, cache_salt="a") > 35
    PMRTree(**where).forget("notes", salt="a")
    assert accepted_in(engine, prompt, answer, cache_salt="a") < 10
    assert accepted_in(start_drafting(where), prompt, answer, cache_salt="a") > 35


def test_a_crowd_that_is_preempted_and_sampled_keeps_its_answers(start_drafting, model):
    engine = start_drafting(
        {"adaptive": True}, num_gpu_blocks_override=14, max_model_len=256, max_num_batched_tokens=48
    )
    prompts = [tokens(40 + 7 * seed, seed) for seed in range(5)]
    answers = [plain_greedy(model, prompt, 70) for prompt in prompts]
    likeliest = SamplingParams(temperature=1, top_p=1e-6, max_tokens=70, ignore_eos=True, detokenize=False)

    for sampling in (None, likeliest):
        names = [engine.add(prompt, 70, sampling=sampling if row % 2 else None) for row, prompt in enumerate(prompts)]
        engine.drain()
        assert [engine.answer(name)[0] for name in names] == answers
    assert engine.counted("num_preemptions") > 0 and engine.counted(ACCEPTED) > 100


@pytest.mark.server
def test_a_server_drafts_from_a_document_that_the_command_added(tmp_path):
    options = {"host_size": "64MiB", "draft": {"path": str(tmp_path / "drafts"), "adaptive": False}}

    def ask(salt):
        before = server.metric(f"vllm:{ACCEPTED}_total")
        body = {"prompt": "A lighthouse is", "max_tokens": 24, "temperature": 0, "cache_salt": salt}
        text = json.loads(server.post("/v1/completions", **body))["choices"][0]["text"]
        return text, server.metric(f"vllm:{ACCEPTED}_total") - before

    with EngineServer(tmp_path, serve_command(SMOL, options, speculative_config=PROPOSER)) as server:
        text, unaided = ask("a")
        (notes := tmp_path / "notes.txt").write_text(text)
        add = ["draft", "add", notes, "--model", SMOL, "--salt", "b", "--path", tmp_path / "drafts"]
        subprocess.run([sys.executable, "-m", "ucm", *add], check=True)
        again, aided = ask("b")
    assert again == text and unaided < 8 and aided > 15


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"speculative_config": PROPOSER, "kv_transfer_config": None}, "needs UCMConnector"),
        ({"speculative_config": PROPOSER, "options": {"draft": {"pth": "x"}}}, "did you mean 'path'"),
        ({"options": {"draft": {"max_bytes": "1GiB"}}}, "needs UCMProposer"),
    ],
)
def test_half_a_setup_is_refused(start, arguments, hint):
    with pytest.raises((ucm.UCMError, RuntimeError), match=hint):
        start(**arguments)
    cleanup_dist_env_and_memory()
