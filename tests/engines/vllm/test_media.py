"""Images go by what they show, whatever vLLM or a client calls them. The model is a small LLaVA."""

import shutil
import sys
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm import ModelRegistry

from tests.engines.vllm.engine import BLOCK, word_tokenizer
from tests.support.models import tokens

IMAGE_TOKEN = 200
TEXT = [token % IMAGE_TOKEN for token in tokens(2 * BLOCK + 8)]
PROMPT = [*TEXT[: BLOCK + 3], IMAGE_TOKEN, *TEXT[BLOCK + 3 :]]  # the image takes 36 tokens
HIT = 3 * BLOCK
RED, BLUE = (Image.new("RGB", (48, 48), color) for color in ("red", "blue"))


@pytest.fixture(scope="module")
def llava(checkpoint, tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("llava"), checkpoint()[1].config
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=48, patch_size=8, hidden_act="relu")
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN, projector_hidden_act="relu"
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    saved = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in saved if "vision_tower" in name and "vision_model" not in name]:
        saved[name.replace("vision_tower", "vision_tower.vision_model")] = saved.pop(name)  # as vLLM expects
    save_file(saved, folder / "model.safetensors")
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48)
    words = word_tokenizer(extra_special_tokens={"image_token": "<image>"})
    patches = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pixels, words, **patches).save_pretrained(folder)

    # vLLM's LLaVA imports Pixtral's processor, which needs torchvision.
    sys.modules.setdefault("transformers.models.pixtral.image_processing_pixtral", mock.Mock())
    from vllm.model_executor.models.llava import LlavaForConditionalGeneration

    ModelRegistry.register_model("LlavaForConditionalGeneration", LlavaForConditionalGeneration)
    return folder


@pytest.fixture
def start_llava(start, llava):
    def started(folder=llava, **arguments):
        return start(folder, skip_tokenizer_init=False, skip_mm_profiling=True, **arguments)

    return started


def ask(engine, image, name=None, **prompt):
    if name:
        prompt["multi_modal_uuids"] = {"image": [name]}
    return engine.ask(PROMPT, multi_modal_data={"image": image}, **prompt)


def test_an_image_hits_under_any_id_and_another_under_none(start_llava, llava, tmp_path):
    cropped = {"mm_processor_kwargs": {"do_center_crop": True}}  # vLLM then hashes its counter into a likely id
    red, _ = ask(start_llava(mm_processor_cache_gb=0), RED, **cropped)
    engine = start_llava(mm_processor_cache_gb=0)
    blue, hit = ask(engine, BLUE, **cropped)
    assert blue != red and hit == BLOCK
    assert ask(engine, RED) == (red, HIT)

    engine = start_llava(shutil.copytree(llava, tmp_path / "moved"))
    assert [ask(engine, BLUE, "f" * 64), ask(engine, RED), ask(engine, RED)] == [(blue, HIT), (red, HIT), (red, HIT)]


def test_what_vllm_keeps_under_a_reused_id_is_not_saved_for_the_new_image(start_llava):
    engine = start_llava(mm_processor_cache_gb=0, enable_prefix_caching=True)
    red, _ = ask(engine, RED, "mine")
    assert ask(engine, BLUE, "mine")[0] == red  # from vLLM's own caches
    assert engine.counted("ucm_bypassed_requests media") == 1
    blue, hit = ask(engine, BLUE)
    assert blue != red and hit == BLOCK


def test_an_image_that_earlier_weights_encoded_is_not_saved_for_the_new_ones(start_llava, store):
    engine = start_llava()
    ask(engine, RED)
    with torch.no_grad():
        engine.llm.apply_model(lambda model: model.multi_modal_projector.linear_2.weight.neg_())
    engine.reset()
    stale, _ = ask(engine, RED)
    assert store.stats().blocks == 3 + 1
    engine.core.reset_encoder_cache()
    (fresh, hit), again = ask(engine, RED), ask(engine, RED)
    assert fresh != stale and hit == BLOCK and again == (fresh, HIT)
