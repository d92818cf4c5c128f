import concurrent.futures
import errno
import functools
import time

import pytest
import torch
import transformers

import ucm
from tests.support.faults import failing_with, flip_bit, regions
from tests.support.models import ARCHITECTURES, SMOL, plain_greedy, tiny_model, tokens
from ucm.connectors.hf import Runner
from ucm.connectors.hf.cache import PrefixCache
from ucm.reuse import ChunkReuse


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def runner(model, open_store):
    return Runner(model, open_store(host_size="32MiB"))


def reused_by(runner, model, prompt, count=6, **options):
    """Fails the test unless the answer is the one that transformers gives alone."""
    result = runner.generate(prompt, count, **options)
    assert result.tokens == plain_greedy(model, prompt, count)
    return result.reused_tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_hit_gives_the_answer_of_no_cache(open_store, architecture):
    model = tiny_model(architecture)
    runner = Runner(model, open_store(disk_size="32MiB"))
    assert reused_by(runner, model, tokens(70)) == 0
    assert reused_by(runner, model, tokens(70)[:66] + tokens(20, seed=1)) == 64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 32])
def test_a_repeated_prompt_always_computes_its_last_token(store, length, device):
    runner = Runner(model := tiny_model().to(device), store)
    reused_by(runner, model, tokens(length), count=1)
    assert reused_by(runner, model, tokens(length)) == min(length - 1, length // 16 * 16)


def test_a_real_model_answers_from_disk_after_a_restart(open_store):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    context = tokenizer.encode("The vault's code is 7319. " + "Nothing else in this note matters much. " * 20)
    with open_store(disk_size="256MiB") as store:
        Runner(model, store).generate(context, 1)
    prompt = context + tokenizer.encode("\nThe vault's code is")
    result = Runner(model, open_store(disk_size="256MiB")).generate(prompt, 6)
    assert result.tokens == plain_greedy(model, prompt, 6) and "7319" in tokenizer.decode(result.tokens)
    assert result.reused_tokens == len(context) // 16 * 16
    assert result.kv_bytes == (len(prompt) + 5) * 30 * 3 * 128 * 4


def test_the_next_turn_hits_the_generated_tokens(runner, model):
    answer = runner.generate(tokens(20), 300).tokens  # long enough to outgrow the first buffers
    assert answer == plain_greedy(model, tokens(20), 300)
    assert reused_by(runner, model, tokens(20) + answer + tokens(5)) == 304


def test_a_prompt_may_come_in_parts_or_as_a_tensor(runner):
    expected = runner.generate(prompt := tokens(40), 4).tokens
    for form in ([prompt[:25], prompt[25:]], torch.tensor(prompt), torch.tensor([prompt])):
        assert runner.generate(form, 4).tokens == expected


def test_generation_stops_with_the_end_token(runner, model):
    answer = runner.generate(tokens(20), 10).tokens
    model.generation_config.eos_token_id = [answer[3]]
    assert runner.generate(tokens(20), 10).tokens == answer[: answer.index(answer[3]) + 1]


def test_a_batch_shares_its_prefix_and_matches_single_runs(runner, model):
    prompts = [tokens(50), tokens(3, seed=1), tokens(50)[:37] + tokens(30, seed=2)]
    results = runner.generate_batch(prompts, 20)
    assert [result.tokens for result in results] == [plain_greedy(model, prompt, 20) for prompt in prompts]
    assert [result.reused_tokens for result in results] == [0, 0, 32]
    assert reused_by(runner, model, prompts[1] + results[1].tokens) == 16


def test_streaming_may_stop_early(runner, model):
    stream = runner.stream(tokens(40), 100)
    assert [next(stream) for _ in range(10)] == (answer := plain_greedy(model, tokens(40), 10))
    stream.close()
    assert reused_by(runner, model, tokens(40) + answer) == 48


def test_sampling_follows_the_seed_and_the_models_distribution(runner, model):
    def sample(seed, count):
        return runner.generate(tokens(33), count, temperature=2.0, top_k=3, seed=seed).tokens

    assert sample(1, 12) == sample(1, 12) != sample(2, 12)
    logits, best = model(torch.tensor([tokens(33)])).logits[0, -1].topk(3)
    drawn = [sample(seed, 1)[0] for seed in range(300)]
    assert [drawn.count(token) / 300 for token in best] == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.08)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9], ids=["first layer", "middle layer", "last layer"])
def test_a_damaged_block_is_recomputed_and_stored_again(open_store, folder, model, share):
    with open_store(disk_size="32MiB") as store:
        Runner(model, store).generate(tokens(128), 1)
    flip_bit(path := regions(folder)[0], int(path.stat().st_size * share))
    runner = Runner(model, store := open_store(disk_size="32MiB"))
    prompt = tokens(128) + tokens(40, seed=1)
    assert reused_by(runner, model, prompt) < 128
    assert store.stats().counters["damaged_blocks"] == 1
    assert reused_by(runner, model, [*prompt, 7]) == 160


@pytest.mark.parametrize("fault", ["error", "stall"])
def test_a_dead_drive_costs_only_time(open_store, drive, model, fault):
    runner = Runner(model, open_store(disk_size="32MiB", load_timeout_s=0.1))
    runner.generate(tokens(64), 1)
    drive.before_read = drive.stall if fault == "stall" else failing_with(errno.EIO)
    assert reused_by(runner, model, tokens(70)) == 0


def test_a_pass_that_fails_half_way_publishes_nothing(open_store, model, monkeypatch):
    runner, update = Runner(model, store := open_store(host_size="32MiB")), PrefixCache.update
    monkeypatch.setattr(PrefixCache, "update", lambda *given, **_: 1 / 0 if given[3] == 2 else update(*given))
    with pytest.raises(ZeroDivisionError):
        runner.generate(tokens(70), 4)
    assert store.stats().blocks == store.stats().pinned_blocks == 0


def test_other_weights_salts_and_dtypes_miss(open_store, model):
    runner = Runner(model, store := open_store(host_size="32MiB"))
    assert [reused_by(runner, model, tokens(40), salt=salt) for salt in ("a", "b", None, "a")] == [
        0,
        0,
        0,
        32,
    ]
    assert reused_by(Runner(twin := tiny_model(), store), twin, tokens(40)) == 32
    assert reused_by(Runner(other := tiny_model(seed=1), store), other, tokens(40)) == 0
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[3, 3] += 1
    assert reused_by(runner, model, tokens(40)) == 0
    model.model.layers[1].self_attn.v_proj.weight.data *= 2
    assert reused_by(runner, model, tokens(40)) == 0
    model.to(torch.bfloat16)
    assert [runner.generate(tokens(40), 1).reused_tokens for _ in range(2)] == [0, 32]


def test_rotation_that_depends_on_the_length_is_not_shared(open_store):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    new_model = functools.partial(tiny_model, rope_parameters=rope, max_position_embeddings=64)
    runner = Runner(new_model(), open_store(host_size="32MiB"))
    reused = [reused_by(runner, new_model(), tokens(100)[:length]) for length in (40, 100, 100, 50)]
    assert reused == [0, 0, 0, 32]


def test_a_model_that_starts_again_past_its_original_length(open_store):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"original_max_position_embeddings": 48, "max_position_embeddings": 256}
    model = tiny_model("phi3", rope_parameters=rope, **lengths)
    runner = Runner(model, open_store(host_size="32MiB"))
    assert [reused_by(runner, model, tokens(40), count=20) for _ in range(2)] == [0, 32]
    prompts = [tokens(10), tokens(60)]
    assert [each.tokens for each in runner.generate_batch(prompts, 8)] == [plain_greedy(model, p, 8) for p in prompts]


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("bart", {"decoder_layers": 3, "decoder_attention_heads": 4, "init_std": 0.3}), ("roberta", {"is_decoder": True})],
)
def test_models_that_count_positions_their_own_way(open_store, architecture, changes):
    model = tiny_model(architecture, forced_eos_token_id=None, **changes)
    prompts = [tokens(40), tokens(9, seed=1)]
    results = Runner(model, open_store(host_size="32MiB")).generate_batch(prompts, 12)
    assert [result.tokens for result in results] == [plain_greedy(model, prompt, 12) for prompt in prompts]


def test_threads_may_share_a_runner(runner, model):
    prompts = [tokens(48) + tokens(20, seed) for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda prompt: runner.generate(prompt, 8).tokens, prompts))
    assert answers == [plain_greedy(model, prompt, 8) for prompt in prompts]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "empty"),
        ([300], {}, "vocabulary"),
        ("text", {}, "token ids"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_a_bad_request_is_named(runner, prompt, options, cause):
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        runner.generate(prompt, **options)


def test_a_prompt_far_past_the_models_positions_is_refused_unread(runner):
    endless = torch.ones(1, dtype=torch.long).expand(1 << 40)  # no copy of it could be made
    calls = [runner.generate, runner.stream, runner.log_probs, runner.cache]
    calls += [lambda prompt: runner.generate_batch([prompt]), runner.with_options(reuse=ChunkReuse()).store_chunks]
    for call in calls:
        for prompt in (endless, endless[None], [range(1 << 40), [1]], [1] * 10_000):
            with pytest.raises(ucm.InvalidArgumentError, match="far past the model's positions"):
                call(prompt)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny_model("mamba"), "MambaForCausalLM"),
        (lambda: tiny_model("gemma3_text", head_dim=16, use_bidirectional_attention=True), "see later ones"),
        (lambda: tiny_model().model, "not a decoder-only causal"),
        (lambda: tiny_model("gpt2").train(), r"model\.eval"),
    ],
)
def test_a_model_that_cannot_be_restored_is_refused(open_store, make, cause):
    with pytest.raises(ucm.UnsupportedModelError, match=cause):
        Runner(make(), open_store(host_size="32MiB"))


@pytest.mark.parametrize(("load_when", "reused"), [("faster", 0), ("always", 256)])
def test_a_slow_tier_is_passed_over_and_that_is_counted(model, open_store, drive, load_when, reused):
    runner, prompt = Runner(model, store := open_store(disk_size="32MiB", load_when=load_when)), tokens(257)
    reused_by(runner, model, prompt)
    drive.before_read = lambda: time.sleep(1.1)
    assert reused_by(runner, model, prompt) == 256
    drive.heal()
    assert reused_by(runner, model, prompt) == reused
    assert store.stats().counters["declined_blocks"] == (256 - reused) // 16
