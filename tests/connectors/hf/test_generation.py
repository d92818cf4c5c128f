"""The generation config, its options, beams, several sequences and token types, against transformers alone."""

import pytest
import torch
import transformers

import ucm
from tests.support.families import tiny_family
from tests.support.models import SMOL, plain_greedy, tiny_model, tokens
from ucm.compression import Compress, Guard
from ucm.connectors.hf import Runner
from ucm.connectors.hf.model import cache_argument
from ucm.speculation import PMRTree

PROMPT = tokens(40)


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def store(open_store):
    return open_store(host_size="32MiB", load_when="always")


def generated(model, prompts, cache=None, count=10, **options):
    """Each row's new tokens. The prompts are padded on the left."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    options |= {cache_argument(model): cache} if cache is not None else {}
    torch.manual_seed(3)
    return model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=count, **options)[:, width:].tolist()


@pytest.mark.parametrize(
    "settings_for",
    [
        lambda usual: {"repetition_penalty": 0.5},
        lambda usual: {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        lambda usual: {"bad_words_ids": [usual[2:4]]},
        lambda usual: {"begin_suppress_tokens": usual[:1], "forced_eos_token_id": 7},
        lambda usual: {"eos_token_id": usual[1], "min_new_tokens": 4},
        lambda usual: {"guidance_scale": 3.0},
        lambda usual: {"do_sample": True, "temperature": 3.0, "min_p": 0.1},
        lambda usual: {"num_beams": 3},
    ],
)
def test_settings_hold_from_the_models_config_a_given_one_and_a_call(store, model, settings_for):
    runner, usual = Runner(model, store), plain_greedy(model, PROMPT, 10)
    (expected,) = generated(model, [PROMPT], **(settings := settings_for(usual)))
    assert expected != usual

    def answer(**options):
        torch.manual_seed(3)
        return runner.generate(PROMPT, 10, **options).tokens

    assert answer(**settings) == answer(generation_config=transformers.GenerationConfig(**settings)) == expected
    model.generation_config.update(**settings)
    assert answer() == expected


def test_a_call_overrides_the_config(store, model):
    runner, usual = Runner(model, store), plain_greedy(model, PROMPT, 5)
    model.generation_config.update(do_sample=True, temperature=9.0, max_new_tokens=5, suppress_tokens=usual[:1])
    for greedy in ({"do_sample": False}, {"temperature": 0}, {"top_k": 1}):
        assert runner.generate(PROMPT, suppress_tokens=None, **greedy).tokens == usual


@pytest.mark.parametrize("features", [{}, {"draft": PMRTree()}, {"compress": Compress("keydiff", max_tokens=512)}])
def test_each_row_is_processed_by_its_own_tokens(store, model, features):
    model.generation_config.repetition_penalty = 0.5
    prompts = [tokens(12) * 3, tokens(7, seed=1)]
    results = Runner(model, store, **features).generate_batch(prompts, 12)
    assert [result.tokens for result in results] == [plain_greedy(model, prompt, 12) for prompt in prompts]


def test_the_guards_control_answers_by_the_same_rules(store, model):
    answers = []
    guard = Guard(sample=1, score=lambda _, answer: answers.append(answer) or 1)
    runner = Runner(model, store, compress=Compress("keydiff", 0.5), guard=guard)
    runner.generate([PROMPT[:30], PROMPT[30:]], 10, repetition_penalty=0.5)
    assert answers[1:] == generated(model, [PROMPT], repetition_penalty=0.5)


def test_stop_strings_end_an_answer(store):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    runner = Runner(tiny_model(vocab_size=len(tokenizer)), store)
    usual = runner.generate(PROMPT, 8).tokens
    assert (
        runner.generate(PROMPT, 8, stop_strings=tokenizer.decode(usual[2:4]), tokenizer=tokenizer).tokens == usual[:4]
    )


def test_the_callers_processors_and_criteria_run(store, model):
    options = {
        "logits_processor": [transformers.SuppressTokensLogitsProcessor(range(150))],
        "stopping_criteria": [transformers.MaxLengthCriteria(len(PROMPT) + 4)],
    }
    answer = list(Runner(model, store).stream(PROMPT, 10, **options))
    assert [answer] == generated(model, [PROMPT], **options) and len(answer) == 4


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text", "falcon_h1"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}], ids=["beams", "samples"])
def test_a_cache_serves_several_rows_of_each_prompt(store, family, options):
    runner, prompts = Runner(model := tiny_family(family), store), [tokens(45), tokens(39, seed=1)]
    expected = generated(model, prompts, count=12, num_return_sequences=2, **options)
    ids = torch.tensor([[0] * (45 - len(prompt)) + prompt for prompt in prompts])
    for is_hit in (False, True):
        with runner.cache(ids, ids != 0) as cache:
            assert generated(model, prompts, cache, count=12, num_return_sequences=2, **options) == expected
        assert bool(cache.reused_tokens) == is_hit
    following = prompts[1] + expected[2]
    result = runner.generate(following, 4)
    assert (result.tokens, result.reused_tokens) == (
        plain_greedy(model, following, 4),
        32 if "num_beams" in options else 48,
    )


def test_beams_that_end_early_come_without_padding(store, model):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.5}
    end = options["eos_token_id"] = generated(model, [PROMPT], **options)[0][3]
    expected = [row[: row.index(end) + 1] if end in row else row for row in generated(model, [PROMPT], **options)]
    result = Runner(model, store).generate(PROMPT, 10, **options)
    assert result.sequences == expected and result.tokens == expected[0] and len(set(map(len, expected))) > 1


def test_several_samples_differ_and_follow_the_seed(store, model):
    runner, options = Runner(model, store), {"temperature": 2, "num_return_sequences": 3, "seed": 1}
    first, again = (runner.generate_batch([PROMPT, tokens(9)], 8, **options) for _ in range(2))
    assert [result.sequences for result in first] == [result.sequences for result in again]
    assert [len(set(map(tuple, result.sequences))) for result in first] == [3, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_return_sequences": 2}, "need as many beams"),
        ({"num_beams": 0}, "num_beams"),
        ({"repetition_penalty": -1.0}, "penalty"),
        ({"stop_strings": ["."]}, "tokenizer"),
        ({"num_beams": 2, "on_token": print}, "not streamed"),
        ({"num_beams": 2, "do_sample": True, "seed": 1}, "manual_seed"),
        ({"generation_config": transformers.GenerationConfig(penalty_alpha=0.5, top_k=4)}, "contrastive"),
        ({"output_scores": True}, "unknown option"),
    ],
)
def test_settings_that_cannot_hold_are_named(store, model, options, cause):
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        Runner(model, store).generate(PROMPT, 4, **options)


def test_beams_need_exact_kv(store, model):
    runner = Runner(model, store, compress=Compress("keydiff", 0.5))
    with pytest.raises(ucm.InvalidArgumentError, match=r"with_options\(\)"):
        runner.generate(PROMPT, 10, num_beams=2)
    assert [runner.with_options().generate(PROMPT, 10, num_beams=2).tokens] == generated(model, [PROMPT], num_beams=2)


def with_vision(family):
    config = tiny_family(family).config
    if not hasattr(config, "vision_config"):
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    ("make", "name", "reused"),
    [
        (lambda: with_vision("gemma3"), "token_type_ids", 32),
        (lambda: with_vision("qwen3_5"), "mm_token_type_ids", 32),
        (lambda: tiny_model("gpt2"), "token_type_ids", 0),  # it adds an embedding for type 0
    ],
    ids=["gemma3", "qwen3_5", "gpt2"],
)
def test_token_types_of_plain_text_hit_only_where_they_change_nothing(store, make, name, reused):
    runner, types = Runner(model := make(), store), torch.zeros(1, len(PROMPT), dtype=torch.long)
    runner.generate(PROMPT, 1)
    with runner.cache([PROMPT]) as cache:
        assert generated(model, [PROMPT], cache, **{name: types}) == generated(model, [PROMPT], **{name: types})
    assert cache.reused_tokens == reused
    types[0, 3] = 1  # within the hit, which the model is not shown
    with runner.cache([PROMPT]) as cache, pytest.raises(ucm.InvalidArgumentError, match="must be all zeros"):
        generated(model, [PROMPT], cache, **{name: types})
