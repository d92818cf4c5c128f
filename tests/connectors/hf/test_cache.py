"""The cache object, inside transformers' own generate()."""

import pytest
import torch

import ucm
from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.connectors.hf.model import cache_argument


@pytest.fixture(params=["llama", "gemma2"])
def model(request):
    return tiny_model(request.param)


@pytest.fixture
def runner(model, open_store):
    return Runner(model, open_store(disk_size="32MiB"))


def generate(model, cache, input_ids, **options):
    options = {"attention_mask": (input_ids != 0).long(), "max_new_tokens": 20, "do_sample": False} | options
    return model.generate(input_ids, **{cache_argument(model): cache}, **options)[:, input_ids.shape[1] :].tolist()


def test_turns_of_a_chat_hit(runner, model):
    prompt, reused = tokens(48), []
    for _ in range(2):
        for _ in range(2):
            with runner.cache(input_ids := torch.tensor([prompt])) as cache:
                assert generate(model, cache, input_ids) == [answer := plain_greedy(model, prompt, 20)]
            reused.append(cache.reused_tokens)
        prompt = prompt + answer + tokens(5)
    assert reused == [0, 47, 64, 64]


def test_a_batch_padded_on_the_left(runner, model):
    prompts = [tokens(60), tokens(41, seed=1)]
    input_ids = torch.tensor([[0] * (60 - len(prompt)) + prompt for prompt in prompts])
    for expected_reuse in (0, 48 + 29):  # all rows start at the first column that one of them lacks
        with runner.cache(input_ids, input_ids != 0) as cache:
            assert generate(model, cache, input_ids) == [plain_greedy(model, prompt, 20) for prompt in prompts]
        assert cache.reused_tokens == expected_reuse


def test_other_inputs_are_refused_and_never_stored(runner, model):
    with (
        runner.cache(torch.tensor([tokens(40)])) as cache,
        pytest.raises(ucm.InvalidArgumentError, match="input_ids differ"),
    ):
        generate(model, cache, torch.tensor([tokens(40, seed=1)]))
    assert runner.generate(tokens(40), 1).reused_tokens == 0


@pytest.mark.parametrize("compress", [None, Compress("keydiff", 0.5)], ids=["exact", "compressed"])
def test_other_inputs_are_refused_also_where_the_model_never_sees_them(open_store, compress):
    runner = Runner(model := tiny_model(), open_store(host_size="32MiB"), compress=compress)
    runner.generate(tokens(40), 1)
    with runner.cache([tokens(40)]) as cache, pytest.raises(ucm.InvalidArgumentError, match="input_ids differ"):
        generate(model, cache, torch.tensor([tokens(8, seed=1) + tokens(40)[8:]]))


def test_a_closed_cache_is_refused(runner, model):
    (cache := runner.cache(input_ids := torch.tensor([tokens(40)]))).close()
    with pytest.raises(ucm.InvalidArgumentError, match="closed"):
        generate(model, cache, input_ids)


def test_a_cache_that_was_never_used_stores_nothing(open_store, model):
    runner = Runner(model, store := open_store(host_size="32MiB"))
    runner.generate(tokens(40), 1)
    runner.cache(torch.tensor([tokens(40) + tokens(40)])).close()
    assert store.stats().blocks == 2


def test_prompt_lookup_decoding_works_on_a_miss_and_on_a_hit(open_store):
    runner = Runner(model := tiny_model(), open_store(host_size="32MiB"))
    input_ids = torch.tensor([prompt := tokens(20) * 2])
    for _ in range(2):
        with runner.cache(input_ids) as cache:
            assert generate(model, cache, input_ids, prompt_lookup_num_tokens=3) == [plain_greedy(model, prompt, 20)]
