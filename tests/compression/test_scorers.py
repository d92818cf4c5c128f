"""One matrix for all scorers: what is kept, what that frees, and that attention over it is right."""

import gc
import itertools
from types import SimpleNamespace

import pytest
import torch

import ucm
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.attention.prompt_kv import one_rank
from ucm.attention.scorers import SCORERS
from ucm.attention.scorers.kvzip import KVzip
from ucm.compression import Compress
from ucm.connectors.hf import Runner

CONTEXT, QUESTION = tokens(200), tokens(6, seed=1)
REPEATING = [name for name, scorer in SCORERS.items() if scorer.repeats]
LAYERS = 3


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def lasting_runner(model):
    with ucm.open(host_size="64MiB") as store:
        yield Runner(model, store), store


@pytest.fixture
def compressing(lasting_runner):
    runner, store = lasting_runner
    store.clear()
    return lambda *given, **named: runner.with_options(compress=Compress(*given, **named))


def kept_by(runner, context=CONTEXT):
    cache = runner.cache([*context, 1])
    return [cache.positions(layer) for layer in range(LAYERS)]


def masked_log_probs(model, kept, context, scored):
    """By transformers alone: each head of each layer sees only what it kept of the context."""
    total, hooks = len(context) + len(scored), []
    for layer, heads in zip(model.model.layers, kept, strict=True):
        visible = torch.ones(len(heads), total, total, dtype=torch.bool).tril()
        if window := getattr(model.config, "sliding_window", None):
            visible = visible.triu(1 - window)
        for head, positions in zip(visible, heads, strict=True):
            head[len(context) :, sorted(set(range(len(context))) - set(positions))] = False
        mask = {"attention_mask": visible.repeat_interleave(model.config.num_attention_heads // len(heads), 0)[None]}
        hook = lambda _, given, named, mask=mask: (given, named | mask)  # noqa: E731
        hooks.append(layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
    with torch.no_grad():
        logits = model(torch.tensor([context + scored])).logits[0, len(context) : -1]
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(-1)[range(len(logits)), scored[1:]].tolist()


def live_storages():
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor)
    return {storage.data_ptr(): storage for storage in storages}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral"])
def test_attention_over_what_is_kept_equals_a_mask_over_everything(open_store, architecture):
    model = tiny_model(architecture, **{"sliding_window": 150} if architecture == "mistral" else {})
    runner = Runner(model, open_store(host_size="64MiB"))
    for method in SCORERS:
        own = runner.with_options(
            compress=Compress(method, 0.6, heads="uniform" if method == "sage-kv" else "adaptive")
        )
        kept = kept_by(own)
        assert sum(len(head) for layer in kept for head in layer) == 80 * 2 * LAYERS, method
        expected = masked_log_probs(model, kept, CONTEXT, QUESTION)
        assert own.log_probs([CONTEXT, QUESTION]).log_probs == pytest.approx(expected, abs=1e-3), method


@pytest.mark.parametrize("method", SCORERS)
class TestEachScorer:
    def test_the_bytes_are_freed_and_the_first_token_is_unchanged(self, compressing, model, method):
        exact, result = (compressing(method, ratio).generate(CONTEXT, 1) for ratio in (0, 0.75))
        assert result.tokens == exact.tokens == plain_greedy(model, CONTEXT, 1)
        assert 0.25 < result.kv_bytes / exact.kv_bytes < 0.3

    def test_cold_an_exact_hit_and_a_stored_context_give_the_same(self, compressing, method):
        runner, prompt = compressing(method, 0.5), [CONTEXT, QUESTION]
        cold, stored = (runner.generate(prompt, 8, salt="a") for _ in range(2))
        runner.with_options().generate(CONTEXT, 1, salt="b")
        warm = runner.generate(prompt, 8, salt="b")
        assert (cold.tokens, cold.kv_bytes) == (stored.tokens, stored.kv_bytes) == (warm.tokens, warm.kv_bytes)
        assert (cold.reused_tokens, stored.reused_tokens) == (0, 200)
        assert warm.reused_tokens == max(0, min(192, 200 - SCORERS[method]().queries_needed))

    def test_nothing_lossy_is_served_as_exact(self, compressing, model, method):
        answer = compressing(method, 0.9, quantize="kivi2").generate([CONTEXT, QUESTION], 40).tokens
        result = compressing().generate(prompt := CONTEXT + QUESTION + answer, 6)
        assert (result.reused_tokens, result.tokens) == (192, plain_greedy(model, prompt, 6))

    def test_short_and_empty_parts_work(self, compressing, method):
        for prompt, ratio in itertools.product(
            ([[5], [6]], [5], [[], [5, 6, 7], []], [CONTEXT[:9], [], [6]]), (0.01, 0.99)
        ):
            assert len(compressing(method, ratio).generate(prompt, 3).tokens) == 3


@pytest.mark.parametrize("method", REPEATING)
class TestEachRepeatingScorer:
    def test_a_blockwise_prefill_never_holds_more_than_its_budget_and_a_block(self, compressing, method, monkeypatch):
        widths, attention = [], torch.nn.functional.scaled_dot_product_attention
        runner = compressing(method, 0.6, heads="uniform", prefill_block=16)
        monkeypatch.setattr(
            "ucm.compression.kv.scaled_dot_product_attention",
            lambda queries, keys, *given, **named: (
                widths.append(keys.shape[2]) or attention(queries, keys, *given, **named)
            ),
        )
        assert {len(head) for layer in kept_by(runner) for head in layer} == {80} and max(widths) == 80 + 16

    @pytest.mark.parametrize(
        "cap",
        [
            {"max_tokens": 100, "heads": "uniform"},
            {"max_bytes": 200_000, "heads": "adaptive"},
            {"max_bytes": 120_000, "quantize": "kivi4", "interval": 8},
        ],
        ids=str,
    )
    def test_a_cap_holds_at_every_step(self, compressing, model, method, cap):
        cache, held = compressing(method, **{"interval": 20} | cap).cache(CONTEXT), []
        for token in tokens(70, seed=2):
            with torch.no_grad():
                model(torch.tensor([[token]]), cache=cache)
            held.append(cache.kv_bytes if "max_bytes" in cap else len(cache.positions(0)[0]))
        assert 0.5 * (limit := next(iter(cap.values()))) < max(held) <= limit
        assert cache.get_seq_length() == 199 + 70

    def test_a_chat_goes_on_from_its_stored_turns_as_if_read_anew(self, compressing, method):
        runner, turns = compressing(method, max_tokens=100, interval=24), [tokens(45, seed) for seed in range(6)]
        runner.generate(turns[:4], 2)
        warm, cold = (runner.generate(turns, 8, salt=salt) for salt in (None, "other"))
        assert (warm.reused_tokens, cold.reused_tokens) == (3 * 45, 0) and warm.tokens == cold.tokens


def test_kv_bytes_is_what_the_process_really_holds(compressing):
    runner = compressing("keydiff", 0.75, heads="adaptive", quantize="int8")
    before = live_storages()  # kept alive, so that no address is used again
    cache = runner.cache(CONTEXT)
    assert cache.kv_bytes < 199 * 768 / 4 / 3
    held_bytes = cache.kv_bytes + 199 * 8  # with the tokens that it stands for
    eventually(lambda: sum(each.nbytes() for at, each in live_storages().items() if at not in before) == held_bytes)


def test_streaming_keeps_the_sinks_and_the_latest(compressing):
    assert kept_by(compressing("streaming", 0.9))[0] == [[*range(4), *range(184, 200)]] * 2


def test_h2o_keeps_the_largest_sums_of_the_models_own_attention(compressing):
    eager = tiny_model(attn_implementation="eager")
    sums = eager(torch.tensor([CONTEXT]), output_attentions=True).attentions[1][0].sum(1).view(2, 2, -1).mean(1)
    expected = [sorted(head[:150].topk(50).indices.tolist()) + list(range(150, 200)) for head in sums]
    assert kept_by(compressing("h2o", 0.5))[1] == expected
    assert kept_by(compressing("fd-kvc", 0.5, options={"alpha": 1, "sinks": 0, "recent": 50}))[1] == expected


def test_fd_kvc_lets_an_old_topic_go_sooner_than_its_sum_alone(compressing):
    def old_entries(alpha):
        runner = compressing("fd-kvc", max_tokens=100, interval=16, options={"alpha": alpha, "half_life": 32})
        return sum(
            position < 200 for layer in kept_by(runner, CONTEXT + tokens(150, 1)) for head in layer for position in head
        )

    assert old_entries(0) < 0.75 * old_entries(1)


def test_sage_kv_keeps_its_size_and_its_choice_while_decoding(compressing, model):
    cache = compressing("sage-kv", 0.6).cache(prompt := [*CONTEXT, 1])
    before = cache.positions(1)
    model.generate(torch.tensor([prompt]), cache=cache, max_new_tokens=30, do_sample=False)
    assert cache.positions(1) == [[*head[:60], *range(210, 230)] for head in before]
    assert before[0][:20] == list(range(20))


def test_the_cache_object_gives_the_runners_answer(compressing, model):
    runner, inputs = compressing("expected-attention", 0.5, quantize="fp8"), torch.tensor([CONTEXT + QUESTION])
    with runner.cache(inputs, question_tokens=len(QUESTION)) as cache:
        output = model.generate(inputs, cache=cache, max_new_tokens=8, do_sample=False)
    results = runner.generate_batch([[CONTEXT, QUESTION], [QUESTION, QUESTION]], 8)
    assert (results[0].tokens, results[0].reused_tokens) == (output[0, -8:].tolist(), 200)
    with pytest.raises(ucm.InvalidArgumentError, match="one row"):
        model.generate(inputs, cache=runner.cache(inputs), max_new_tokens=2, num_beams=2)


def test_a_context_is_stored_for_other_processes_under_its_own_setting(model, open_store):
    def reused(text):
        with open_store(disk_size="32MiB") as store:
            return Runner(model, store, compress=Compress.parse(text)).generate([CONTEXT, QUESTION], 2).reused_tokens

    texts = ["h2o,ratio=0.5", "h2o,ratio=0.6", "h2o,sinks=1", "h2o,quantize=int8", "h2o,sinks=0"]
    assert [reused(text) for text in texts] == [0, 0, 0, 0, 200]


@pytest.mark.parametrize(
    ("architecture", "changes", "method", "hint"),
    [
        ("gemma2", {"attn_implementation": "eager"}, "keydiff", "caps the attention's logits"),
        ("gpt2", {}, "expected-attention", "rotary"),
        ("deepseek_v3", {}, "keydiff", "latent attention"),
        ("falcon", {"alibi": True, "multi_query": False}, "keydiff", "cannot run the attention"),
    ],
)
def test_a_model_that_a_method_cannot_handle_is_refused_at_once(open_store, architecture, changes, method, hint):
    with pytest.raises(ucm.UnsupportedModelError, match=hint):
        Runner(tiny_model(architecture, **changes), open_store(host_size="8MiB"), compress=Compress(method))


@pytest.mark.parametrize("architecture", ["gpt_neox", "cohere", "gemma3_text"])
def test_partial_interleaved_and_windowed_models_work(open_store, architecture):
    runner = Runner(
        model := tiny_model(architecture, sliding_window=24 if "gemma" in architecture else None),
        open_store(host_size="8MiB"),
    )
    capped = runner.with_options(compress=Compress("expected-attention", max_tokens=1000))
    assert capped.generate([CONTEXT, QUESTION], 6).tokens == plain_greedy(model, CONTEXT + QUESTION, 6)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_the_window_is_the_one_that_the_model_applies(open_store, architecture, monkeypatch):
    """Llama ignores this field. What a compressing runner computes before its first loss is saved as exact."""
    monkeypatch.setattr("ucm.compression.kv._MASK_CELLS", 1)
    runner = Runner(model := tiny_model(architecture, sliding_window=24), open_store(host_size="8MiB"))
    runner.with_options(compress=Compress("keydiff")).generate(CONTEXT, 1)
    result = runner.log_probs([CONTEXT, QUESTION])
    logits = model(torch.tensor([CONTEXT + QUESTION]), use_cache=False).logits[0, 200:-1].log_softmax(-1)
    assert result.reused_tokens == 192
    assert result.log_probs == pytest.approx(logits[range(5), QUESTION[1:]].tolist(), abs=1e-3)


def test_decoding_past_a_window_that_only_the_cache_has_is_refused(open_store):
    runner = Runner(tiny_model(sliding_window=24), open_store(host_size="8MiB"))
    with pytest.raises(ucm.UnsupportedModelError, match="set sliding_window=None"):
        runner.generate(CONTEXT, 2)


def test_positions_that_the_model_lacks_are_refused_before_any_work(open_store):
    store, dynamic = open_store(host_size="8MiB"), {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ucm.InvalidArgumentError, match="128 positions"):
        Runner(tiny_model("gpt2", n_positions=128), store, compress=Compress("kvzip")).generate(CONTEXT[:80], 1)
    runner = Runner(model := tiny_model(rope_parameters=dynamic, max_position_embeddings=64), store)
    with pytest.raises(ucm.UnsupportedModelError, match="take 100 positions"):
        runner.with_options(compress=Compress("kvzip")).generate(CONTEXT[:50], 1)
    with pytest.raises(ucm.UnsupportedModelError, match="take 64 positions"):
        cache = runner.with_options(compress=Compress("keydiff")).cache(CONTEXT[:50])
        model.generate(torch.tensor([CONTEXT[:50]]), cache=cache, max_new_tokens=30)
    assert runner.log_probs([CONTEXT[:100], QUESTION]).reused_tokens == 0


def test_a_context_that_cannot_fit_pushes_nothing_out(model, open_store):
    runner = Runner(model, open_store(host_size="64KiB"))
    runner.generate(CONTEXT[:33], 1)
    runner.with_options(compress=Compress("keydiff", max_tokens=300)).generate([CONTEXT, QUESTION], 1)
    assert runner.generate(CONTEXT[:33], 1).reused_tokens == 32


@pytest.mark.gpu
@pytest.mark.parametrize("method", SCORERS)
def test_a_gpu_keeps_what_a_cpu_keeps_and_stores_it(compressing, open_store, method):
    runner = Runner(tiny_model().cuda(), open_store(host_size="64MiB"), compress=Compress(method, quantize="int8"))
    here, there = (itertools.chain(*kept_by(each)) for each in (compressing(method), runner))
    assert all(len({*one} ^ {*other}) <= 4 for one, other in zip(here, there, strict=True))
    assert runner.generate([CONTEXT, QUESTION], 4).reused_tokens == 200


def test_with_consensus_a_head_that_looks_everywhere_keeps_what_the_others_look_at():
    copying, picky = torch.linspace(0.9, 1, 40)[None], torch.full((1, 40), 0.01)
    picky[0, 10:15] = 0.9
    for consensus, best in ((False, range(35, 40)), (True, range(10, 15))):
        layers = [SimpleNamespace(notes={"most": each}) for each in (copying, picky)]
        KVzip(consensus=consensus).end_replays(layers, one_rank)
        assert sorted(layers[0].notes["most"][0].topk(5).indices.tolist()) == list(best)
