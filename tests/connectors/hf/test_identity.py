"""KV is loaded and saved only by passes that its keys name, and by all of them."""

import contextlib
import functools
import shutil

import accelerate.hooks
import peft
import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import ucm
from tests.support.models import plain_greedy, tiny_model, tokens
from ucm.compression import Compress
from ucm.connectors.hf import Runner
from ucm.connectors.hf.model import cache_argument
from ucm.reuse import ChunkReuse
from ucm.sparse import Sparse
from ucm.speculation import PMRTree

PROMPT = tokens(40)


@pytest.fixture
def store(open_store):
    return open_store(host_size="32MiB", load_when="always")


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def adapted():
    model = peft.get_peft_model(tiny_model(), lora(), adapter_name="first")
    model.add_adapter("second", lora())
    return model.eval()


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **options)


def bypassed(store):
    counted = store.stats().counters.items()
    return {
        name.rpartition("_")[2]: count for name, count in counted if name.startswith("bypassed_requests_") and count
    }


def reused_by(runner, model, prompt=PROMPT):
    result = runner.generate(prompt, 4)
    assert result.tokens == plain_greedy(model, prompt, 4)
    return result.reused_tokens


def generate(model, rows, cache=None, count=12, **options):
    input_ids = torch.tensor(rows)
    options |= {"attention_mask": (input_ids != 0).long(), cache_argument(tiny_model()): cache}
    return model.generate(input_ids=input_ids, max_new_tokens=count, do_sample=False, **options).tolist()


@contextlib.contextmanager
def patched(owner, name, value):
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


@contextlib.contextmanager
def shadowed(module, forward):
    module.forward = forward
    yield
    del module.forward


@contextlib.contextmanager
def training(model):
    model.train()
    yield
    model.eval()


@contextlib.contextmanager
def edited(model, view=lambda weight: weight.data):
    """In the middle of a tensor, and around torch's count of writes."""
    row = view(model.model.layers[0].self_attn.v_proj.weight)[7]
    row *= 16
    yield
    row /= 16


@contextlib.contextmanager
def other_attention():
    ALL_ATTENTION_FUNCTIONS["sdpa"] = lambda module, queries, *given, usual=ALL_ATTENTION_FUNCTIONS["sdpa"], **named: (
        usual(module, queries * 2, *given, **named)
    )
    yield
    del ALL_ATTENTION_FUNCTIONS["sdpa"]


@contextlib.contextmanager
def hooked_by_accelerate(module):
    hook = accelerate.hooks.ModelHook()
    hook.post_forward = lambda _, output: output + 1
    accelerate.hooks.add_hook_to_module(module, hook)
    yield
    accelerate.hooks.remove_hook_from_module(module)


def doubled(function):
    return functools.wraps(function)(lambda *given: function(*given) * 2)


def steer(module, _, output):
    return output + 1 if isinstance(module, modeling_llama.LlamaMLP) else None


class LouderSilu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.nn.functional.silu else result


def mlp(model, layer=0):
    return model.model.layers[layer].mlp


FOREIGN = {
    "hook": ("hook", lambda model: mlp(model).register_forward_hook(steer)),
    "pre-hook": ("hook", lambda model: mlp(model).register_forward_pre_hook(lambda _, given: given[0] * 2)),
    "global hook": ("hook", lambda _: torch.nn.modules.module.register_module_forward_hook(steer)),
    "accelerate's hook": ("hook", lambda model: hooked_by_accelerate(mlp(model))),
    "function mode": ("hook", lambda _: LouderSilu()),
    "module's forward": ("patch", lambda model: shadowed(mlp(model), doubled(mlp(model).forward))),
    "another's forward": ("patch", lambda model: shadowed(mlp(model), mlp(model, 1).forward)),
    "class's forward": ("patch", lambda model: patched(type(mlp(model)), "forward", doubled(type(mlp(model)).forward))),
    "function": ("patch", lambda _: patched(modeling_llama, "rotate_half", doubled(modeling_llama.rotate_half))),
    "torch's function": ("patch", lambda _: patched(torch.nn.functional, "silu", lambda x, **_: x.tanh())),
    "attention": ("patch", lambda _: other_attention()),
    "training": ("training", training),
}
CHANGES = {
    "data": edited,
    "numpy": lambda model: edited(model, lambda weight: weight.detach().numpy()),
    "setting": lambda model: patched(model.model.layers[0].self_attn, "scaling", 1.0),
    "module": lambda model: patched(mlp(model), "act_fn", torch.nn.Tanh().eval()),
    "parameter": lambda model: patched(mlp(model).up_proj, "weight", mlp(model, 1).up_proj.weight),
}


@pytest.mark.parametrize(("reason", "alter"), FOREIGN.values(), ids=FOREIGN)
def test_foreign_code_neither_loads_nor_saves(store, model, reason, alter):
    runner, other = Runner(model, store), tokens(40, seed=1)
    reused_by(runner, model)
    with alter(model):
        assert reused_by(runner, model) == reused_by(Runner(model, store), model, other) == 0
    assert bypassed(store) == {reason: 2}
    assert [reused_by(runner, model, prompt) for prompt in (PROMPT, other)] == [32, 0]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_has_keys_of_its_own(store, model, change):
    runner = Runner(model, store)
    reused_by(runner, model)
    stream = runner.stream(PROMPT, 4)
    with change(model):
        assert list(stream) == plain_greedy(model, PROMPT, 4)
        assert store.stats().blocks == 4 and reused_by(runner, model) == 32
    assert reused_by(runner, model) == 32 and not bypassed(store)


def test_what_leaves_the_kv_alone_still_hits(store, model):
    reused_by(runner := Runner(model, store), model)
    model(torch.tensor([PROMPT]), output_hidden_states=True)  # leaves hooks behind
    model.enable_input_require_grads()
    model.register_forward_hook(lambda *_: None)
    model.forward = model.forward
    model.load_state_dict(tiny_model().state_dict(), assign=True)
    assert reused_by(runner, model) == 32


@pytest.mark.parametrize("draft", [None, PMRTree()], ids=["plain", "drafting"])
@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("change", [edited, FOREIGN["hook"][1]], ids=["data", "hook"])
def test_a_change_while_a_stream_is_open(store, model, change, is_undone, draft):
    stream = Runner(model, store, draft=draft).stream(PROMPT, 26)
    answer = [next(stream)]
    with change(model):
        answer += [next(stream) for _ in range(20 if is_undone else 25)]
        if not is_undone:
            stream.close()
    answer += stream
    assert_only_true_kv(store, model, PROMPT + answer)
    assert is_undone or sum(bypassed(store).values()) == 1


def assert_only_true_kv(store, model, sequence):
    spec = Runner(model, store).spec
    keys = spec.keys(sequence)
    pages = [torch.zeros(len(keys), *spec.page_shape(layer)) for layer in range(spec.layers)]
    blocks = store.attach(spec, pages).load(keys, range(len(keys))).wait()
    true = model(input_ids=torch.tensor([sequence]), use_cache=True)
    true = next(each for each in true.values() if isinstance(each, transformers.Cache)).layers[-1]
    rows = torch.cat([true.keys[0], true.values[0]], -1)[:, : blocks * 16]
    torch.testing.assert_close(pages[-1][:blocks].transpose(0, 1).flatten(1, 2), rows, atol=1e-3, rtol=1e-3)


def test_a_write_during_the_prompts_pass_takes_its_blocks_back(store, model, monkeypatch):
    runner = Runner(model, store)
    forward = runner.wrapped.forward
    with contextlib.ExitStack() as edits:
        monkeypatch.setattr(
            runner.wrapped, "forward", lambda *given: edits.enter_context(edited(model)) or forward(*given)
        )
        runner.generate(PROMPT, 1)
    assert store.stats().blocks == 0 and bypassed(store) == {"change": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"compress": Compress("keydiff", 0.5)},
        {"sparse": Sparse("mean", min_tokens=0, dense_below=0, dense_layers=0)},
        {"reuse": ChunkReuse()},
    ],
    ids=["contexts", "summaries", "chunks"],
)
def test_nothing_else_is_stored_or_loaded_under_a_hook(store, model, options):
    runner, prompt = Runner(model, store, **options), [tokens(64, 1), tokens(64, 2), tokens(5)]
    with mlp(model).register_forward_hook(steer):
        steered = runner.generate(prompt, 3).tokens
    assert store.stats().blocks == 0
    assert [runner.generate(prompt, 3).reused_tokens for _ in range(2)] == [0, 128]
    with mlp(model).register_forward_hook(steer):
        result = runner.generate(prompt, 3)
    assert (result.tokens, result.reused_tokens, bypassed(store)) == (steered, 0, {"hook": 2})


def test_chunks_are_not_learned_from_a_model_that_changed(store, model):
    runner = Runner(model, store, reuse=ChunkReuse())
    stream = runner.stream([tokens(32, 1), tokens(32, 2), tokens(5)], 2)
    next(stream)
    with edited(model):
        list(stream)
    with mlp(model).register_forward_hook(steer), pytest.raises(ucm.UnsupportedModelError, match="forward hook"):
        runner.store_chunks([tokens(32, 2)])
    assert runner.store_chunks([tokens(32, 2)]) == 32


def test_logits_that_a_hook_changed_are_not_stored(store, model):
    runner = Runner(model, store, compress=Compress("keydiff", 0.5))
    with model.register_forward_hook(lambda _, __, output: output.logits.neg_() is None or None):
        runner.generate(PROMPT, 1)
    assert runner.generate(PROMPT, 1).tokens == plain_greedy(model, PROMPT, 1)


def test_each_adapter_has_its_own_blocks(store, adapted):
    runner = Runner(adapted, store)
    for reused in (0, 32):
        for name in ("first", "second"):
            adapted.set_adapter(name)
            assert reused_by(runner, adapted) == reused
        with adapted.disable_adapter():
            assert reused_by(runner, adapted) == reused
        with peft.helpers.rescale_adapter_scale(adapted, 0.5):
            assert reused_by(runner, adapted) == reused


def test_an_adapter_switched_for_part_of_a_stream(store, adapted):
    runner = Runner(adapted, store)
    stream = runner.stream(PROMPT, 26)
    answer = [next(stream)]
    adapted.set_adapter("second")
    answer += [next(stream) for _ in range(10)]
    adapted.set_adapter("first")
    answer += stream
    assert reused_by(runner, adapted, PROMPT + answer) == 32 and bypassed(store) == {"change": 1}


@pytest.mark.parametrize("is_warm", [False, True])
def test_adapters_chosen_for_one_call(store, adapted, is_warm):
    runner, rows = Runner(adapted, store), [PROMPT, [0] * 6 + tokens(34, seed=1)]
    if is_warm:
        runner.generate_batch([PROMPT, rows[1][6:]], 1)
    blocks, names = store.stats().blocks, {"adapter_names": ["second", "__base__"]}
    with runner.cache(rows, torch.tensor(rows) != 0) as cache:
        assert generate(adapted, rows, cache, **names) == generate(adapted, rows, **names)
    assert (cache.reused_tokens, store.stats().blocks, bypassed(store)) == (0, blocks, {"hook": 1})


def test_an_activated_lora_is_refused(store, adapted):
    runner = Runner(adapted, store)
    adapted.add_adapter("activated", lora(alora_invocation_tokens=PROMPT[20:23]))
    adapted.eval().set_adapter("activated")
    for call in (lambda: runner.generate(PROMPT), lambda: Runner(adapted, store)):
        with pytest.raises(ucm.UnsupportedModelError, match="'activated' acts differently"):
            call()


def test_a_cache_whose_model_changed_before_its_first_pass(store, model):
    reused_by(runner := Runner(model, store), model)
    with runner.cache([PROMPT]) as cache, edited(model):
        assert generate(model, [PROMPT], cache) == generate(model, [PROMPT])
    assert (cache.reused_tokens, store.stats().blocks, bypassed(store)) == (0, 2, {"change": 1})
    compressed = runner.with_options(compress=Compress("keydiff", 0.5)).cache([PROMPT])
    with edited(model), pytest.raises(ucm.InvalidArgumentError, match="read by another model"):
        generate(model, [PROMPT], compressed)


def test_an_argument_that_changes_attention(store, model):
    with Runner(model, store).cache([PROMPT]) as cache:
        model(input_ids=torch.tensor([PROMPT]), is_causal=False, **{cache_argument(model): cache})
    assert (store.stats().blocks, bypassed(store)) == (0, {"argument": 1})


def test_positions_that_an_image_left_behind(store):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = tiny_model("qwen2").config.to_diff_dict() | {"rope_parameters": rope, "model_type": "qwen2_vl_text"}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=299)
    model, prompt = transformers.Qwen2VLForConditionalGeneration(config).eval(), [min(each, 298) for each in PROMPT]
    runner, expected = Runner(model, store), generate(model, [prompt])

    def show_image():
        row = [5, *[299] * 16, 6]
        image = {"pixel_values": torch.ones(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
        generate(model, [row], count=1, mm_token_type_ids=(torch.tensor([row]) == 299).int(), **image)
        assert model.model.rope_deltas.any()

    for reused in (0, 32):
        show_image()
        result = runner.generate(prompt, 12)
        assert ([prompt + result.tokens], result.reused_tokens) == (expected, reused)
    with runner.cache([prompt]) as cache:
        show_image()
        assert generate(model, [prompt], cache) == expected
    assert cache.reused_tokens == 32


def test_attention_that_depends_on_padding(store):
    with pytest.raises(ucm.UnsupportedModelError, match="depends on padding"):
        Runner(tiny_model("doge", keep_window_size=32), store)
    sizes = {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2, "no_rope_layer_interval": 2}
    model = tiny_model("llama4_text", floor_scale=8, attn_scale=1.0, **sizes)
    runner, short = Runner(model, store), tokens(20, seed=1)
    assert runner.generate_batch([PROMPT, short], 14)[1].tokens == (answer := plain_greedy(model, short, 14))
    assert_only_true_kv(store, model, short + answer)
    store.clear()
    with runner.cache(rows := [PROMPT, [0] * 20 + short], torch.tensor(rows) != 0) as cache:
        generate(model, rows, cache, count=1)
    assert (store.stats().blocks, bypassed(store)) == (0, {"length": 1})


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_the_same_weights_hit_under_any_path(store, tmp_path, architecture):
    reused_by(Runner(model := tiny_model(architecture), store), model)
    model.save_pretrained(tmp_path / "one")
    for path in (tmp_path / "one", shutil.copytree(tmp_path / "one", tmp_path / "two")):
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(path)
        assert reused_by(Runner(reloaded, store), reloaded) == 32
    assert store.clear(Runner(model, store).spec.model) == 2


def test_an_adapter_hits_after_a_reload(store, tmp_path):
    model = peft.get_peft_model(tiny_model(), lora()).eval()
    reused_by(Runner(model, store), model)
    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(tiny_model(), tmp_path)
    assert reused_by(Runner(reloaded, store), reloaded) == 32


def test_a_release_may_add_a_field_with_a_default(store, model, monkeypatch):
    reused_by(Runner(model, store), model)
    make_config, make_mlp = transformers.LlamaConfig.__init__, modeling_llama.LlamaMLP.__init__

    def newer_mlp(self, config):
        make_mlp(self, config)
        self.gain = config.gain

    monkeypatch.setattr(transformers.LlamaConfig, "__init__", functools.partialmethod(make_config, gain=1.0))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "__init__", newer_mlp)
    assert [Runner(tiny_model(**given), store).generate(PROMPT, 1).reused_tokens for given in ({}, {"gain": 2})] == [
        32,
        0,
    ]


def test_naming_a_model_draws_no_random_numbers(store, model):
    before = torch.get_rng_state()
    Runner(model, store)
    assert torch.equal(before, torch.get_rng_state())
