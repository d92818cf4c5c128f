"""Whatever changes the KV changes the keys."""

import json
import shutil

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from tests.engines.vllm.engine import BLOCK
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


def test_new_weights_behind_an_adapters_name_miss(start, tmp_path):
    def hits(number, **options):
        lora = LoRARequest("same", number, str(tmp_path), **options)
        return [engine.ask(PROMPT, lora=lora)[1] for _ in range(2)]

    engine = start(**LORA)
    write_adapter(tmp_path, seed=1)
    assert hits(1) == [0, HIT]
    write_adapter(tmp_path, seed=2)
    assert hits(1) == [0, 0]  # vLLM still has the first weights under this number, or may load the second
    engine = start(**LORA)
    assert hits(1) == [0, HIT]
    write_adapter(tmp_path, seed=3)
    assert hits(1, load_inplace=True) == [0, HIT]
    write_adapter(tmp_path, seed=1)
    assert hits(2) == [HIT, HIT]


def test_salts_share_nothing(start):
    engine = start()
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [engine.ask(PROMPT, **salt)[1] for salt in salts * 2] == [0] * 3 + [HIT] * 3


def test_a_hit_stops_before_other_media(start, monkeypatch):
    """vLLM's vision models need torchvision. So a text model's requests carry the media, which it does not encode."""
    engine = start()
    monkeypatch.setattr(Request, "has_encoder_inputs", False)

    def hit_with(identifier):
        name = engine.add(PROMPT)
        (request,) = engine.scheduler.requests.values()
        request.mm_features.append(MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(BLOCK + 3, 9)))
        engine.drain()
        return engine.answer(name)[1]

    assert [hit_with(digit * 60 + "beef") for digit in "112"] == [0, HIT, BLOCK]
    assert [hit_with("renderer-0-image-0") for _ in range(2)] == [BLOCK, BLOCK]  # a number, which a restart reuses


def test_the_checkpoint_and_its_settings_are_in_the_keys(start, checkpoint, tmp_path):
    shutil.copytree(checkpoint()[0], tmp_path, dirs_exist_ok=True)
    assert start(tmp_path).ask(PROMPT)[1] == 0
    assert start(tmp_path, max_num_seqs=2, max_model_len=256).ask(PROMPT)[1] == HIT
    for change in ({"dtype": "bfloat16"}, {"dtype": "float16"}, {"hf_overrides": {"rms_norm_eps": 0.1}}):
        assert start(tmp_path, **change).ask(PROMPT)[1] == 0
    folder, other = checkpoint(seed=1)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert start(tmp_path).ask(PROMPT) == (plain_greedy(other, PROMPT, 4), 0)
