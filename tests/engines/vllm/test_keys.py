"""Whatever changes the KV changes the keys."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig
from vllm import SamplingParams
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest

from tests.engines.vllm.engine import BLOCK, word_tokenizer
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens

PROMPT = tokens(3 * BLOCK + 5)
HIT = 3 * BLOCK
LORA = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{layer}.lora_A.weight": torch.randn(8, 128), f"{layer}.lora_B.weight": torch.randn(64, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def test_each_adapter_hits_only_its_own_blocks(start, tmp_path):
    engine = start(**LORA)
    adapters = [None, *(LoRARequest(f"a{n}", n, write_adapter(tmp_path / str(n), n)) for n in (1, 2))]
    cold = [engine.ask(PROMPT, lora=each) for each in adapters]
    assert len({tuple(answer) for answer, _ in cold}) == 3 and {hit for _, hit in cold} == {0}
    assert [engine.ask(PROMPT, 1, lora=each) for each in adapters] == [(answer[:1], HIT) for answer, _ in cold]


def test_the_modules_that_an_adapter_may_change_are_in_the_keys(start, tmp_path):
    lora = LoRARequest("same", 1, write_adapter(tmp_path, seed=1))
    choices = (["v_proj"], ["v_proj", "o_proj"], ["o_proj", "v_proj"])
    assert [start(**LORA, lora_target_modules=each).ask(PROMPT, lora=lora)[1] for each in choices] == [0, 0, HIT]


def test_an_adapter_goes_by_the_weights_that_vllm_has_loaded(start, tmp_path):
    def ask(number, folder=tmp_path / "a", **options):
        return engine.ask(PROMPT, lora=LoRARequest("same", number, str(folder), **options))

    engine = start(**LORA)
    write_adapter(tmp_path / "a", seed=1)
    engine.llm.llm_engine.add_lora(LoRARequest("same", 1, str(tmp_path / "a")))
    write_adapter(tmp_path / "a", seed=2)
    (first, first_hit), (second, second_hit) = ask(1), ask(2)
    assert first != second and first_hit == second_hit == 0
    assert ask(3, write_adapter(tmp_path / "b", seed=1)) == (first, HIT)
    assert ask(3, load_inplace=True) == (second, HIT)
    engine.llm.llm_engine.remove_lora(3)
    assert ask(3, tmp_path / "b") == (first, HIT)


def test_an_adapter_that_is_replaced_under_a_request_or_in_vllms_cache_is_not_saved(start, store, tmp_path):
    engine = start(**LORA, enable_prefix_caching=True)
    lora = LoRARequest("same", 1, write_adapter(tmp_path, seed=1))
    engine.add(PROMPT, BLOCK, lora=lora)
    eventually(lambda: engine.step() or engine.counted("ucm_saved_tokens"))
    write_adapter(tmp_path, seed=2)
    engine.llm.llm_engine.add_lora(LoRARequest("same", 1, str(tmp_path), load_inplace=True))
    engine.drain()
    engine.ask(PROMPT, lora=lora)  # on the first weights' blocks, which vLLM keeps by the adapter's name
    assert (store.stats().blocks, engine.counted("ucm_bypassed_requests weights")) == (3, 2)
    engine.reset()
    assert engine.ask(PROMPT, lora=lora)[1] == 0 and store.stats().blocks == 6


def test_asking_about_an_adapter_takes_no_slot_from_a_running_one(start, tmp_path):
    engine = start(**LORA, max_loras=1)
    adapters = [LoRARequest(f"a{n}", n, write_adapter(tmp_path / str(n), n)) for n in (1, 2, 3)]
    alone = [engine.ask(PROMPT, lora=each)[0] for each in adapters]
    names = [engine.add(PROMPT, lora=each) for each in adapters]
    engine.drain()
    assert [engine.answer(name) for name in names] == [(answer, HIT) for answer in alone]


def test_salts_share_nothing(start):
    engine = start()
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [engine.ask(PROMPT, **salt)[1] for salt in salts * 2] == [0] * 3 + [HIT] * 3


def test_embeddings_that_need_every_token_are_computed_whole(start, checkpoint, store, tmp_path):
    shutil.copytree(checkpoint()[0], tmp_path, dirs_exist_ok=True)
    word_tokenizer().save_pretrained(tmp_path)
    for pooling, hit in (("MEAN", 0), ("LAST", HIT)):
        config = PoolerConfig(seq_pooling_type=pooling)
        engine = start(tmp_path, runner="pooling", convert="embed", pooler_config=config, skip_tokenizer_init=False)
        outputs = []
        for _ in range(2):
            outputs += engine.llm.embed([{"prompt_token_ids": PROMPT}], use_tqdm=False)
            engine.drain()
        assert outputs[1].outputs.embedding == pytest.approx(outputs[0].outputs.embedding, abs=1e-4)
        assert (outputs[1].num_cached_tokens, store.stats().blocks) == (hit, hit // BLOCK)
        assert engine.counted("ucm_bypassed_requests uncacheable") == (0 if hit else 2)


def test_a_request_for_its_prompts_logprobs_loads_nothing(start):
    engine, sampling = start(), SamplingParams(max_tokens=2, prompt_logprobs=0, detokenize=False)
    assert [engine.ask(PROMPT, sampling=each)[1] for each in (sampling, sampling, None)] == [0, 0, HIT]


def test_the_same_weights_hit_from_another_folder_and_with_a_newer_config_class(
    start, checkpoint, tmp_path, monkeypatch
):
    answer, _ = start().ask(PROMPT)
    checkpoint()[1].save_pretrained(tmp_path, max_shard_size="200KB")
    initialize = LlamaConfig.__init__

    def with_new_field(config, *arguments, **keywords):
        config.added_by_a_release = 7
        initialize(config, *arguments, **keywords)

    monkeypatch.setattr(LlamaConfig, "__init__", with_new_field)
    engine = start(tmp_path)
    assert engine.core.vllm_config.model_config.hf_config.to_dict()["added_by_a_release"] == 7
    assert engine.ask(PROMPT) == (answer, HIT)


def test_the_checkpoint_and_its_settings_are_in_the_keys(start, checkpoint, tmp_path):
    shutil.copytree(checkpoint()[0], tmp_path, dirs_exist_ok=True)
    assert start(tmp_path).ask(PROMPT)[1] == 0
    assert start(tmp_path, max_num_seqs=2, max_model_len=256).ask(PROMPT)[1] == HIT
    for change in ({"dtype": "bfloat16"}, {"dtype": "float16"}, {"hf_overrides": {"rms_norm_eps": 0.1}}):
        assert start(tmp_path, **change).ask(PROMPT)[1] == 0
    folder, other = checkpoint(seed=1)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert start(tmp_path).ask(PROMPT) == (plain_greedy(other, PROMPT, 4), 0)
