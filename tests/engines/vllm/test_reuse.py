"""The option `reuse`."""

import random

import pytest
import torch
from vllm.lora.request import LoRARequest

import ucm
from tests.engines.vllm.documents import ask, last_log_probs, wishing
from tests.engines.vllm.engine import BLOCK
from tests.engines.vllm.test_keys import LORA, write_adapter
from tests.support.daemon import Daemon
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens
from ucm.attention.rope import frequencies_of
from ucm.connectors.vllm import weights
from ucm.connectors.vllm.documents import tapped, tasks

A, B, C = tokens(104, 1), tokens(72, 2), tokens(110, 3)
OPENING, QUESTION = tokens(40, 4), tokens(9, 5)
PROMPT = OPENING + C + A + B + QUESTION
END = len(PROMPT) - len(QUESTION) - 2  # of the last chunk
REUSED = 96 + 96 + 64
# It goes through the whole repair, and must give the exact answer.
EVERY_TOKEN = {"reuse": "adaptive,recompute=0.9999,threshold=0", "load_when": "always"}
ADAPTIVE, ROTATION = (EVERY_TOKEN | {"reuse": method} for method in ("adaptive", "rotation"))
DEEP = {"num_hidden_layers": 4}


@pytest.fixture
def model(checkpoint):
    return checkpoint(**DEEP)[1]


@pytest.fixture
def warm(start, checkpoint):
    def warmed(options=EVERY_TOKEN, folder=None, **arguments):
        engine = start(folder or checkpoint(**DEEP)[0], options, **arguments)
        for document in (A, B, C):
            ask(engine, document, 1, chunk=True)
        return engine

    return warmed


@pytest.fixture
def pass_sizes(monkeypatch):
    """The tokens of each reading in each pass."""
    sizes, run = [], tapped.TappedModel.run

    def counted(model, readings):
        sizes.append([len(each.token_ids) for each in readings])
        return run(model, readings)

    monkeypatch.setattr(tapped.TappedModel, "run", counted)
    return sizes


@pytest.mark.parametrize(
    "arguments",
    [{}, {"max_num_batched_tokens": 24, "enable_chunked_prefill": True}, {"async_scheduling": True}],
    ids=str,
)
def test_a_whole_repair_of_reordered_documents_gives_the_exact_answer(warm, model, pass_sizes, arguments):
    engine = warm(**arguments)
    assert ask(engine, PROMPT, 8) == (plain_greedy(model, PROMPT, 8), END)
    assert (engine.counted("ucm_reused_tokens"), engine.counted("ucm_stored_documents chunk")) == (REUSED, 3)
    assert max(map(sum, pass_sizes)) <= engine.scheduler.max_num_scheduled_tokens


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
def test_turned_keys_are_exact_in_a_model_of_one_layer(warm, checkpoint, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
    model = checkpoint(num_hidden_layers=1)[1]
    model.config.rope_parameters = rope | {"original_max_position_embeddings": 64}
    model.save_pretrained(folder := checkpoint(num_hidden_layers=1)[0] / layout)
    engine = warm(ROTATION, folder)
    assert ask(engine, PROMPT)[1] == END
    rotated = last_log_probs(engine)
    ask(engine, PROMPT, reuse=False)
    assert rotated == pytest.approx(last_log_probs(engine), abs=1e-4)


def test_the_repair_computes_a_share_of_the_documents(warm, pass_sizes):
    engine = warm(ADAPTIVE)
    pass_sizes.clear()
    assert ask(engine, PROMPT)[1] == END
    (scout,), (repair,) = pass_sizes
    assert scout < 64 and REUSED / 5 < repair < REUSED / 2


def test_repaired_kv_reaches_neither_vllms_cache_nor_the_store(warm, model, store):
    engine, blocks = warm(ROTATION, enable_prefix_caching=True), store.stats().blocks
    lossy, _ = ask(engine, PROMPT, 2 * BLOCK)
    assert lossy != plain_greedy(model, PROMPT, 2 * BLOCK) and store.stats().blocks == blocks + 1
    assert ask(engine, PROMPT + lossy, reuse=False) == (plain_greedy(model, PROMPT + lossy, 4), BLOCK)
    assert ask(engine, PROMPT, 8) == (plain_greedy(model, PROMPT, 8), len(PROMPT) // BLOCK * BLOCK)


def test_an_exact_prefix_in_the_store_is_loaded_first(warm, model):
    engine = warm()
    ask(engine, PROMPT[:100], reuse=False)
    assert ask(engine, PROMPT) == (plain_greedy(model, PROMPT, 4), END)
    assert engine.counted("ucm_loaded_tokens host") == 96 and engine.counted("ucm_reused_tokens") == REUSED - 48


def test_documents_stay_within_their_salt_and_weights(warm):
    engine = warm()
    assert ask(engine, PROMPT, cache_salt="other")[1] == 0
    engine.llm.collective_rpc("negate_values")
    engine.reset()
    assert ask(engine, PROMPT)[1] == 0


def test_a_document_is_not_stored_from_two_sets_of_weights(start, monkeypatch, pass_sizes):
    monkeypatch.setattr(weights.Weights, "_take_sample", lambda _: b"")  # as with an update of a few numbers
    engine = start(options=EVERY_TOKEN, max_num_batched_tokens=32, max_num_seqs=1)
    pass_sizes.clear()
    engine.add(A, sampling=wishing(1, chunk=True))
    eventually(lambda: engine.step() or pass_sizes)
    engine.llm.collective_rpc("negate_values")
    engine.reset()
    engine.drain()
    assert ask(engine, OPENING + A + QUESTION)[1] == len(OPENING + A) - 2
    engine.llm.collective_rpc("negate_values")
    engine.reset()
    assert ask(engine, OPENING + A + QUESTION)[1] == 0


def test_documents_are_computed_and_repaired_with_their_adapter(start, tmp_path):
    engine = start(options=EVERY_TOKEN, **LORA | {"max_loras": 1, "max_cpu_loras": 2})
    first, second = (LoRARequest(f"a{n}", n, write_adapter(tmp_path / str(n), n)) for n in (1, 2))
    for document in (A, B, C):
        ask(engine, document, 1, first, chunk=True)
    assert [ask(engine, PROMPT, 1, lora)[1] for lora in (None, second, first)] == [0, 0, END]
    repaired, expected = last_log_probs(engine), ask(engine, QUESTION, 12, second)
    other = engine.add(QUESTION, 12, second)  # it has the only slot
    engine.step(), engine.step()
    own = engine.add(PROMPT, lora=first, sampling=wishing(1))
    engine.drain()
    assert (engine.answer(other), engine.answer(own)[1]) == (expected, END)
    ask(engine, PROMPT, 1, first, reuse=False)
    assert repaired == pytest.approx(last_log_probs(engine), abs=0.1)


def test_a_document_that_keeps_coming_back_is_learned(start, checkpoint, model):
    engine, document = start(checkpoint(**DEEP)[0], EVERY_TOKEN), tokens(250, 9)
    for _ in range(4):  # a prefix that comes back is an exact hit
        ask(engine, OPENING + document + QUESTION)
    assert engine.counted("ucm_stored_documents chunk") == 0
    prompts = [tokens(20 + seed, 20 + seed) + document + tokens(9, 30 + seed) for seed in range(3)]
    answers = [ask(engine, prompt) for prompt in prompts]
    assert [tokens for tokens, _ in answers] == [plain_greedy(model, prompt, 4) for prompt in prompts]
    assert answers[0][1] == 0 and answers[2][1] > 230 and engine.counted("ucm_stored_documents chunk") == 1


@pytest.mark.parametrize("lost", [[0], [0, 1, 2]])
def test_a_document_that_does_not_arrive_is_computed(warm, model, lose_blocks, lost):
    engine = warm()
    lose_blocks(*[2] * len(lost))
    assert ask(engine, PROMPT)[0] == plain_greedy(model, PROMPT, 4)
    assert engine.counted("ucm_lost_documents") == len(lost)


def test_a_repair_that_finds_no_memory_is_computed_by_vllm_and_stored(warm, model, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    engine = warm(ROTATION)
    monkeypatch.setattr(tasks, "place_in_pages", no_memory)
    assert ask(engine, PROMPT)[0] == plain_greedy(model, PROMPT, 4)
    assert ask(engine, PROMPT, reuse=False)[1] == len(PROMPT) // BLOCK * BLOCK


def test_requests_share_passes_and_get_what_they_get_alone(warm, pass_sizes):
    engine, prompts = warm(ADAPTIVE), [tokens(9, seed) + B + C + A + tokens(5 + seed, seed) for seed in range(3)]
    alone = [ask(engine, prompt, 8) for prompt in prompts]
    names = [engine.add(prompt, 8) for prompt in prompts]
    engine.drain()
    assert list(map(engine.answer, names)) == alone and max(map(len, pass_sizes)) > 1


@pytest.mark.parametrize("arguments", [{"enable_prefix_caching": True}, {"async_scheduling": True}], ids=str)
def test_random_traffic_with_aborts_and_preemption_gives_no_wrong_answer(warm, model, store, arguments):
    engine, dice, asked = warm(max_num_batched_tokens=96, num_gpu_blocks_override=28, **arguments), random.Random(0), {}
    for step in range(240):
        if step % 16 == 0:
            prompt = [*tokens(dice.randint(1, 40), step), *sum(dice.sample([A, B, C], 2), []), *QUESTION]  # noqa: RUF017
            asked[engine.add(prompt, sampling=wishing(12, chunk=dice.random() < 0.2))] = prompt
        if dice.random() < 0.02 and asked:
            engine.abort(asked.popitem()[0])
        if dice.random() < 0.05 and not engine.core.batch_queue:
            engine.preempt_all()
        if step == 200:
            store.clear()
        engine.step()
    engine.drain()
    assert {name: engine.answer(name)[0] for name in asked} == {
        name: plain_greedy(model, prompt, 12) for name, prompt in asked.items()
    }
    assert engine.counted("ucm_reused_tokens") > 500


@pytest.mark.server
def test_two_ranks_choose_the_same_tokens_and_compress_their_own_heads(warm, store):
    answers, options = [], ADAPTIVE | {"compress": "keydiff,ratio=0.5"}
    for ranks in (1, 2):
        store.clear()
        engine = warm(options, tensor_parallel_size=ranks)
        answers.append([ask(engine, PROMPT, 8), ask(engine, B + C + A, 8, compress=256)])
    assert answers[0] == answers[1] and [cached for _, cached in answers[1]] == [END, 128]


@pytest.mark.usefixtures("no_half_started_engine")
@pytest.mark.parametrize(
    ("architecture", "changes", "options", "problem"),
    [
        ("mistral", {"sliding_window": 64}, ADAPTIVE, "it has windows"),
        ("gemma2", {"layer_types": ("full_attention",) * 3, "attn_logit_softcapping": 5.0}, ADAPTIVE, "it caps"),
        ("llama", {}, {"reuse": "adaptve"}, "did you mean"),
        ("llama", {}, {"guard": {}}, "give `compress` too"),
        ("llama", {}, {"compress": "document-qa"}, "that as `codec`"),
        ("llama", {}, {"compress": "h2o,max_tokens=64"}, "no cap"),
        ("llama", {}, {"compress": "kvzip", "guard": {"score": "nowhere:score"}}, "must name a function"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start(start, checkpoint, architecture, changes, options, problem):
    with pytest.raises(ucm.UCMError, match=problem):
        start(checkpoint(architecture, **changes)[0], options)


def test_frequencies_are_read_from_a_table_of_16_bits():
    frequencies = 5e5 ** -torch.arange(0, 1, 1 / 64, dtype=torch.float64)
    angles = torch.arange(1 << 15)[:, None] * frequencies
    read = frequencies_of(torch.cat([angles.cos(), angles.sin()], 1).bfloat16())
    assert ((read - frequencies) * len(angles)).abs().max() < 0.01


def test_with_a_dead_daemon_documents_are_computed(start, checkpoint, model, tmp_path):
    with Daemon(tmp_path, host_size="64MiB") as daemon:
        options = ROTATION | {"address": daemon.address, "compress": "keydiff"}
        ask(engine := start(checkpoint(**DEEP)[0], options), A, chunk=True)
        daemon.kill()
        for wishes in ({}, {"chunk": True}, {"compress": True}, {"reuse": "no"}):
            assert ask(engine, PROMPT, **wishes) == (plain_greedy(model, PROMPT, 4), 0)
        assert engine.counted("ucm_dropped_documents") == 2
