"""An EAGLE or MTP head has KV of its own, which at each position depends on the next token."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.engines.vllm.engine import BLOCK
from tests.support.faults import eventually
from tests.support.models import plain_greedy, tokens

PROMPT = tokens(3 * BLOCK + 5)


@pytest.fixture
def start_eagle(start, checkpoint, tmp_path):
    def started(seed=1, **arguments):
        _, head = checkpoint(seed=seed, num_hidden_layers=1)
        head.config.save_pretrained(tmp_path)
        tensors = {name: each for name, each in head.model.state_dict().items() if "norm.weight" not in name}
        tensors["layers.0.post_attention_layernorm.weight"] = torch.ones(128)
        tensors["fc.weight"] = torch.eye(128).repeat(1, 2)
        save_file(tensors, tmp_path / "model.safetensors")
        speculation = {"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 1}
        return start(speculative_config=speculation, **arguments)

    return started


@pytest.fixture
def start_mtp(start, checkpoint, tmp_path):
    """MiMo is Qwen2 with an MTP layer in the same checkpoint."""

    def started(**arguments):
        (_, model), (_, head) = checkpoint("qwen2"), checkpoint("qwen2", seed=1, num_hidden_layers=1)
        own = dict(head.model.layers[0].state_dict()) | {"input_proj.weight": torch.eye(128).repeat(1, 2)}
        own |= {f"{name}_layernorm.weight": torch.ones(128) for name in ("token", "hidden", "final")}
        tensors = model.state_dict() | {f"model.mtp_layers.0.{name}": each for name, each in own.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        config = model.config.to_dict() | {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return start(tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": 1}, **arguments), model

    return started


def run(engine, prompt, **arguments):
    """The size of the hit, and the head's KV for the prompt's full blocks."""
    engine.scramble()
    name = engine.add(prompt, 8, **arguments)
    eventually(lambda: engine.step() or is_decoding(engine))
    (request_id,) = engine.scheduler.requests
    page_ids = engine.scheduler.kv_cache_manager.get_block_ids(request_id)[0][: (len(prompt) - 1) // BLOCK]
    head = engine.tensors[-1][page_ids].clone()
    engine.drain()
    return engine.answer(name)[1], head


def is_decoding(engine):
    return any(request.num_output_tokens for request in engine.scheduler.running)


@pytest.mark.parametrize(("head", "mode"), [("eagle", "layerwise"), ("eagle", "async"), ("mtp", "layerwise")])
def test_a_hit_restores_the_head_for_the_tokens_that_follow_now(start_eagle, start_mtp, model, head, mode):
    options = {"load_mode": mode, "load_when": "always"}
    engine, model = (start_eagle(options=options), model) if head == "eagle" else start_mtp(options=options)
    answer, _ = engine.ask(PROMPT, BLOCK)
    assert answer == plain_greedy(model, PROMPT, BLOCK)
    forked = [*PROMPT[: 2 * BLOCK], PROMPT[2 * BLOCK] + 1, *PROMPT[2 * BLOCK + 1 :]]
    for number, (prompt, blocks) in enumerate([(PROMPT, 3), (forked, 1), (PROMPT + answer, 4)]):
        (hit, head), (_, computed) = run(engine, prompt), run(engine, prompt, cache_salt=str(number))
        assert hit == blocks * BLOCK
        torch.testing.assert_close(head, computed, atol=1e-3, rtol=1e-3)
    assert engine.counted("ucm_failed_loads") == 0 and engine.counted("ucm_loaded_tokens host") == 8 * BLOCK


def test_the_heads_weights_are_in_the_keys(start_eagle):
    assert [start_eagle(seed).ask(PROMPT)[1] for seed in (1, 2, 1)] == [0, 0, 3 * BLOCK]
