"""Models whose layers are not all plain attention. `make sweep` runs every family."""

import pytest
import torch

import ucm
from tests.support.families import check_compression, check_hits, tiny_family
from tests.support.faults import flip_bit, regions
from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.connectors.hf.model import cache_argument
from ucm.connectors.hf.traits import read_traits
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.speculation import PMRTree


@pytest.fixture
def store(open_store):
    return open_store(host_size="32MiB", load_when="always")


@pytest.fixture
def hybrid():
    return tiny_family("qwen3_5_text")


def reused_by(runner, model, *parts):
    result = runner.generate(list(parts), 3)
    assert result.tokens == plain_greedy(model, [token for part in parts for token in part], 3)
    return result.reused_tokens


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text", "qwen3_5_text", "nemotron_h", "lfm2"])
def test_hits_give_the_tokens_of_transformers(store, family):
    check_hits(Runner(model := tiny_family(family), store), model)


def test_a_hybrid_hits_at_a_contexts_end_and_where_prompts_have_parted(store, hybrid):
    runner, questions = Runner(hybrid, store), [tokens(40, seed) for seed in range(2, 5)]
    assert [reused_by(runner, hybrid, tokens(70), question) for question in questions[:2]] == [0, 64]
    assert [reused_by(runner, hybrid, tokens(70, seed=1) + question) for question in questions] == [0, 0, 64]


def test_a_hybrid_hits_within_a_long_prompt(store, hybrid):
    runner = Runner(hybrid, store)
    runner.generate(tokens(600), 1)
    assert reused_by(runner, hybrid, tokens(600)[:540]) == 512


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_hybrids_damaged_store_costs_only_time(open_store, folder, hybrid, share):
    with open_store(disk_size="32MiB") as store:
        Runner(hybrid, store).generate([tokens(32), tokens(38, seed=1)], 1)
    for path in regions(folder):
        flip_bit(path, int(path.stat().st_size * share))
    runner = Runner(hybrid, open_store(disk_size="32MiB", load_when="always"))
    assert reused_by(runner, hybrid, tokens(32), tokens(38, seed=1)) < 64


def test_a_hybrid_rates_tokens_behind_a_hit(store, hybrid):
    runner, text = Runner(hybrid, store), tokens(60)
    expected = hybrid(torch.tensor([text])).logits[0, 40:-1].log_softmax(-1)[range(19), text[41:]].tolist()
    for reused in (0, 32):
        result = runner.log_probs([text[:40], text[40:]])
        assert result.log_probs == pytest.approx(expected, abs=1e-2) and result.reused_tokens == reused


def test_a_hybrids_cache_forgets_what_the_model_read_before_it_changed(store, hybrid):
    ids = torch.tensor([tokens(40)])
    with Runner(hybrid, store).cache(ids) as cache:
        hybrid.model.embed_tokens.weight.data.neg_()
        answer = hybrid.generate(ids, max_new_tokens=6, **{cache_argument(hybrid): cache})[0, 40:].tolist()
    assert answer == plain_greedy(hybrid, tokens(40), 6)


def test_a_hybrids_cache_takes_a_row_that_is_shorter_than_a_block(store, hybrid):
    prompts = [tokens(40), tokens(5, seed=1)]
    ids = torch.tensor([[0] * (40 - len(prompt)) + prompt for prompt in prompts])
    with Runner(hybrid, store).cache(ids, ids != 0) as cache:
        output = hybrid.generate(ids, attention_mask=ids != 0, max_new_tokens=6, **{cache_argument(hybrid): cache})
    assert output[:, 40:].tolist() == [plain_greedy(hybrid, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hybrid_that_ignores_its_state_in_a_longer_pass_is_refused(store, hybrid, dtype):
    Runner(hybrid.to(dtype), store)
    with pytest.raises(ucm.UnsupportedModelError, match="cannot go on with a prompt"):
        Runner(tiny_family("jamba", initializer_range=0.02).to(dtype), store)


@pytest.mark.parametrize(
    ("family", "attention"),
    [("gpt2", "eager"), ("gpt_oss", "eager"), ("llama4_text", "sdpa"), ("llama4_text", "eager")],
)
def test_compression_runs_eager_attention_sinks_and_chunks(store, family, attention):
    model = tiny_family(family, attn_implementation=attention, floor_scale=8, attn_scale=2.0)
    check_compression(runner := Runner(model, store), model)
    halving, prompt = runner.with_options(compress=Compress("h2o", 0.5)), [tokens(60), tokens(5, seed=1)]
    first, again = halving.generate(prompt, 4), halving.generate(prompt, 4)
    assert (again.tokens, again.reused_tokens) == (first.tokens, 60)
    assert first.kv_bytes < 0.7 * runner.generate(prompt, 4).kv_bytes


@pytest.mark.parametrize(
    "feature",
    [
        {"compress": Compress("snapkv", 0.5)},
        {"sparse": Sparse(budget_tokens=64, dense_below=0)},
        {"reuse": ChunkReuse()},
    ],
)
def test_a_lossy_answer_is_the_same_under_eager_attention(store, feature):
    answers, chunks = [], [tokens(96, seed) for seed in range(3)]
    for attention in ("sdpa", "eager"):
        runner = Runner(model := tiny_model(attn_implementation=attention), store, **feature)
        runner.generate([*chunks[::-1], tokens(5)], 1, salt=attention)
        answers.append(runner.generate([*chunks, tokens(5)], 8, salt=attention).tokens)
    assert answers[0] == answers[1] != plain_greedy(model, [*chunks[0], *chunks[1], *chunks[2], *tokens(5)], 8)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "gemma4_text"])
def test_drafting_keeps_the_answer(store, family):
    model = tiny_family(family)
    runner, expected = Runner(model, store, draft=PMRTree()), plain_greedy(model, tokens(40), 20)
    results = [runner.generate(tokens(40), 20) for _ in range(2)]
    assert [result.tokens for result in results] == [expected] * 2 and results[1].draft.accepted_tokens


@pytest.mark.parametrize(
    ("family", "feature", "advice"),
    [
        ("gpt_oss", {"sparse": Sparse()}, "attention sinks.*give compress"),
        ("llama4_text", {"reuse": ChunkReuse()}, "chunked attention.*give compress"),
        ("gemma4_text", {"compress": Compress("keydiff")}, "no KV of their own; leave out compress"),
        ("qwen3_5_text", {"reuse": ChunkReuse()}, "recurrent layers; leave out"),
        ("qwen3_5_text", {"draft": PMRTree()}, "leave out `draft`"),
    ],
)
def test_a_feature_that_cannot_run_says_what_can(store, family, feature, advice):
    with pytest.raises(ucm.UnsupportedModelError, match=advice):
        Runner(tiny_family(family), store, **feature)


@pytest.mark.parametrize(("family", "advised"), [("llama", "sdpa"), ("gpt_oss", "eager")])
def test_the_advised_attention_is_one_that_the_model_has(store, family, advised):
    runner = Runner(model := tiny_family(family), store)
    model.config._attn_implementation = "flex_attention"
    with pytest.raises(ucm.UnsupportedModelError, match=f"attn_implementation='{advised}'"):
        read_traits(runner.wrapped, runner.wrapped.latest_layout)  # a pass would compile a kernel
    model.set_attn_implementation(advised)
    check_compression(runner, model)
