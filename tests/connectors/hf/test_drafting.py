"""Drafting changes how many passes an answer takes, and nothing else."""

import math
import random
from collections import Counter

import pytest
import torch

import ucm
from tests.support.models import ARCHITECTURES, plain_greedy, tiny_model, tokens
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.sparse import Sparse
from ucm.speculation import PMRTree


@pytest.fixture
def store(open_store):
    return open_store(host_size="32MiB")


def misleading_tree(answers, shape="tree"):
    """It knows several versions of each answer, all with mistakes, so drafts branch and fail half way."""
    tree, rng = PMRTree(shape, adaptive=False), random.Random(0)
    versions = [[rng.randrange(300) if rng.random() < 0.15 else token for token in each] for each in answers * 4]
    tree.add({str(number): version for number, version in enumerate(versions)})
    return tree


@pytest.mark.parametrize(("architecture", "shape"), [*((name, "tree") for name in ARCHITECTURES), ("llama", "chain")])
def test_greedy_answers_are_the_models_own_and_only_their_kv_is_stored(store, architecture, shape):
    model, prompt = tiny_model(architecture, tie_word_embeddings=False), tokens(40)  # or Gemma repeats one token
    answer = plain_greedy(model, prompt, 70)
    runner = Runner(model, store, draft=misleading_tree([answer], shape))

    result = runner.generate(prompt, 60)

    stats = result.draft
    assert result.tokens == answer[:60]
    assert stats.passes + stats.accepted_tokens == 59 and stats.drafted_tokens > stats.accepted_tokens > 30
    later = runner.with_options().generate(prompt + answer[:60], 10)
    assert (later.tokens, later.reused_tokens, later.draft) == (answer[60:], 96, None)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
def test_rows_of_a_batch_go_at_their_own_pace(store, architecture):
    model, prompts = tiny_model(architecture), [tokens(count, count) for count in (50, 3, 33, 17)]
    answers = [plain_greedy(model, prompt, 50) for prompt in prompts]
    runner = Runner(model, store, draft=misleading_tree(answers[::2]))
    for buffer in runner._allocator.allocate(runner.wrapped.layout(), 4, 200):
        buffer.fill_(math.nan)
    del buffer

    results = runner.generate_batch(prompts, 40)

    assert [result.tokens for result in results] == [answer[:40] for answer in answers]
    assert results[0].draft.passes < results[1].draft.passes
    for prompt, answer, result in zip(prompts, answers, results, strict=True):
        later = runner.with_options().generate(prompt + answer[:40], 10)
        assert (later.tokens, later.reused_tokens) == (answer[40:], (len(prompt) + 39) // 16 * 16)
        assert result.kv_bytes * (len(prompt) + 49) == later.kv_bytes * (len(prompt) + 39)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_rows_of_unequal_progress_go_on_with_no_drafts(store, architecture):
    model, prompts = tiny_model(architecture), [tokens(20), tokens(9, 1)]
    answers = [plain_greedy(model, prompt, 40) for prompt in prompts]
    (tree := PMRTree(adaptive=False)).add({"start": prompts[0] + answers[0][:12]})
    results = Runner(model, store, draft=tree).generate_batch(prompts, 40)
    assert [result.tokens for result in results] == answers and results[0].draft.accepted_tokens >= 11


@pytest.mark.parametrize("rows", [1, 2])
def test_a_long_answer_outgrows_its_buffers(store, rows):
    model, prompts = tiny_model(), [tokens(9 + row, row) for row in range(rows)]
    runner = Runner(model, store)
    answers = [result.tokens for result in runner.generate_batch(prompts, 330)]
    results = runner.with_options(draft=misleading_tree(answers[:1])).generate_batch(prompts, 330)
    assert [result.tokens for result in results] == answers


def test_the_answer_ends_inside_a_draft(store):
    model, prompt = tiny_model(), tokens(20)
    answer = plain_greedy(model, prompt, 40)
    (tree := PMRTree(adaptive=False)).add({"all": prompt + answer})
    runner = Runner(model, store, draft=tree)

    assert [runner.generate(prompt, count).tokens for count in (0, 1, 2, 7)] == [[], answer[:1], answer[:2], answer[:7]]
    stream = runner.stream(prompt, 40)
    assert [next(stream) for _ in range(5)] == answer[:5]
    stream.close()
    assert runner.generate(prompt + answer[:20], 1).reused_tokens == 16
    model.generation_config.eos_token_id = answer[9]
    ended, other = runner.generate_batch([prompt, tokens(5, 1)], 20)
    assert ended.tokens == answer[: answer.index(answer[9]) + 1] and other.tokens == plain_greedy(
        model, tokens(5, 1), 20
    )


def test_a_seed_gives_the_samples_of_plain_decoding(store):
    runner, options = Runner(tiny_model(), store), {"temperature": 0.8, "top_k": 20, "seed": 5}
    sample = runner.generate(tokens(20), 50, **options).tokens
    result = runner.with_options(draft=misleading_tree([sample])).generate(tokens(20), 50, **options)
    assert result.tokens == sample and result.draft.accepted_tokens > 20


def test_a_seeded_batch_does_not_depend_on_the_drafts(store):
    runner, prompts = Runner(tiny_model(), store, draft=PMRTree(max_tokens=0)), [tokens(20), tokens(20), tokens(9, 1)]
    samples = [result.tokens for result in runner.generate_batch(prompts, 30, top_k=20, seed=1)]
    again = runner.with_options(draft=misleading_tree(samples)).generate_batch(prompts, 30, top_k=20, seed=1)
    assert [result.tokens for result in again] == samples and samples[0] != samples[1]
    assert all(result.draft.accepted_tokens > 10 for result in again)


def test_samples_have_the_models_own_distribution(store):
    """A chi-squared test of whole answers against their exact probabilities."""
    model, prompt, count = tiny_model(num_hidden_layers=1), tokens(6), 1200
    exact = {(): 1.0}
    for _ in range(4):
        with torch.no_grad():
            likeliest = model(torch.tensor([[*prompt, *start] for start in exact])).logits[:, -1].topk(2)
        exact = {
            (*start, token): probability * share
            for (start, probability), ids, logits in zip(exact.items(), *likeliest[::-1], strict=True)
            for token, share in zip(ids.tolist(), (logits / 3).softmax(0).tolist(), strict=True)
        }
    (tree := PMRTree(adaptive=False, remember=False)).add({str(one): [*prompt, *one] for one in list(exact)[::3]})

    results = Runner(model, store, draft=tree).generate_batch([prompt] * count, 4, temperature=3, top_k=2, seed=0)

    seen = Counter(tuple(result.tokens) for result in results)
    chi_squared = sum((seen[one] - count * share) ** 2 / (count * share) for one, share in exact.items())
    assert seen.keys() <= exact.keys() and chi_squared < 37.7  # the 99.9th percentile at 15 degrees of freedom
    accepted, drafted = (
        sum(getattr(each.draft, name) for each in results) for name in ("accepted_tokens", "drafted_tokens")
    )
    assert count / 2 < accepted < drafted - count / 2


def test_answers_are_remembered_for_their_tenant_and_model_alone(store):
    tree, prompt = PMRTree(), tokens(30)
    runner = Runner(tiny_model(), store, draft=tree)
    renamed = tiny_model()
    renamed.config.name_or_path = "another"

    def accepted(runner, salt):
        return runner.generate(prompt, 40, salt=salt).draft.accepted_tokens

    assert accepted(runner, "a") < 5 < 20 < accepted(runner, "a")
    assert accepted(runner, "b") < 5 and accepted(Runner(renamed, store, draft=tree), "a") < 5


def test_past_a_change_of_rotation_nothing_is_drafted(store):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model(max_position_embeddings=48, rope_parameters=rope)
    runner = Runner(model, store, draft=PMRTree())
    assert runner.generate(tokens(20), 20).draft
    result = runner.generate(tokens(20), 40)
    assert result.draft is None and result.tokens == plain_greedy(model, tokens(20), 40)


def test_what_does_not_combine_is_refused(store):
    runner = Runner(tiny_model(), store, draft=PMRTree())
    for option in ({"sparse": Sparse()}, {"compress": Compress("keydiff", ratio=0.5)}):
        with pytest.raises(ucm.InvalidArgumentError, match="does not combine"):
            runner.with_options(draft=PMRTree(), **option)
    with pytest.raises(ucm.InvalidArgumentError, match=r"must be a ucm\.speculation\.PMRTree"):
        runner.with_options(draft=True)
    with pytest.raises(ucm.InvalidArgumentError, match="runner's own loop"):
        runner.cache([tokens(5)])
