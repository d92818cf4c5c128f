"""The `codec` option. What a hit puts into vLLM's cache is compared with what vLLM computed."""

import pytest
import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVQuantMode

import ucm
from tests.engines.vllm.engine import BLOCK, MLA, MODES, WINDOWED, transfer_config
from tests.support.bounds import CODECS, holds_within_bounds
from tests.support.models import plain_greedy, tokens
from ucm.connectors.vllm import coded


@pytest.fixture
def page_ids(monkeypatch):
    """Of the latest save and load."""
    latest = {}

    def watch(name, real):
        def watched(kv, keys, ids, **options):
            latest[name] = ids
            return real(kv, keys, ids, **options)

        monkeypatch.setattr(ucm.KV, name, watched)

    watch("save", ucm.KV.save), watch("load", ucm.KV.load)
    return latest


def check_hit(engine, page_ids, codec, key_dim):
    prompt = tokens(3 * BLOCK + 5)
    assert engine.ask(prompt, 1)[1] == 0
    computed = torch.stack([tensor[page_ids["save"]] for tensor in engine.tensors])
    assert engine.ask(prompt, 1)[1] == 3 * BLOCK
    loaded = torch.stack([tensor[page_ids["load"]] for tensor in engine.tensors])
    assert holds_within_bounds(codec, key_dim, computed, loaded)
    return computed.nbytes


def test_each_codec_is_within_its_bounds_and_meets_no_other(start, store, page_ids, plain_cpu_cache):
    for codec, least_gain in zip(CODECS, (1.99, 1.88, 3.2, 5.3), strict=True):
        used_before = store.stats().tiers["host"].used_bytes
        engine = start(options={"codec": codec}, dtype="bfloat16")
        exact_bytes = check_hit(engine, page_ids, codec, key_dim=32)
        assert exact_bytes >= least_gain * (store.stats().tiers["host"].used_bytes - used_before) > 0
    prompt = tokens(3 * BLOCK + 5)
    assert start(dtype="bfloat16").ask(prompt, 1)[1] == 0


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC", "BLNHC", "BHLNC", "LHBNC"])
def test_each_layout_is_understood(start, page_ids, plain_cpu_cache, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    assert check_hit(start(options={"codec": "int8"}), page_ids, "int8", key_dim=32)


def test_mla_is_all_keys(start, checkpoint, page_ids):
    assert check_hit(start(checkpoint("deepseek_v3", **MLA)[0], {"codec": "kivi4"}), page_ids, "kivi4", key_dim=576)


@pytest.mark.parametrize("mode", MODES)
def test_what_is_computed_on_a_lossy_hit_is_not_served_as_exact(start, model, plain_cpu_cache, mode):
    engine, prompt = start(options={"codec": "int8", "load_mode": mode}), tokens(4 * BLOCK + 5)
    engine.ask(prompt[: 2 * BLOCK + 1])
    assert [engine.ask(prompt)[1] for _ in range(2)] == [2 * BLOCK, 4 * BLOCK]
    assert start().ask(prompt) == (plain_greedy(model, prompt, 4), 0)


def test_sliding_windows_are_restored(start, checkpoint, plain_cpu_cache):
    folder, model = checkpoint(WINDOWED[0][0], **WINDOWED[0][1])
    engine, prompt = start(folder, {"codec": "int8"}, max_num_batched_tokens=64), tokens(6 * BLOCK + 3)
    assert [engine.ask(prompt, 1) for _ in range(2)] == [
        (plain_greedy(model, prompt, 1), hit) for hit in (0, 6 * BLOCK)
    ]


def test_a_block_may_be_several_of_the_kernels_if_tokens_are_outermost():
    spec = FullAttentionSpec(block_size=32, num_kv_heads=2, head_size=8, dtype=torch.float16)
    by_token = torch.rand(6, 16, 2, 16).half()
    _, pages = coded.as_numbers("layer", by_token.transpose(1, 2), spec, "FLASHINFER", "packed-nhd")
    assert torch.equal(pages[1], torch.cat([by_token[2], by_token[3]])) and pages.data_ptr() == by_token.data_ptr()
    with pytest.raises(ucm.UnsupportedModelError, match="--block-size 16"):
        coded.as_numbers("layer", by_token.transpose(1, 2).contiguous(), spec, "FLASHINFER", "packed")


@pytest.mark.parametrize(
    ("changes", "shape", "hint"),
    [
        ({"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}, (4, 2, 32, 16), "--kv-cache-dtype auto"),
        ({"dtype": torch.float16}, (4, 1, 32, 32), "not K then V"),
    ],
)
def test_other_pages_are_refused(changes, shape, hint):
    spec = FullAttentionSpec(block_size=32, num_kv_heads=2, head_size=8, **changes)
    with pytest.raises(ucm.UnsupportedModelError, match=hint):
        coded.as_numbers("layer", torch.zeros(shape, dtype=spec.dtype), spec, "FLASH_ATTN", "packed")


@pytest.mark.parametrize(("codec", "hint"), [("int4", "unknown codec"), ("fp8", "CPU_ATTN has a layout of its own")])
def test_an_unknown_codec_or_backend_is_refused_at_start(start, no_half_started_engine, codec, hint):
    with pytest.raises(ucm.UCMError, match=hint):
        start(options={"codec": codec})


def test_a_second_connector_is_refused(start, lasting_daemon, plain_cpu_cache, no_half_started_engine):
    both = [transfer_config(address=lasting_daemon.address, codec=codec) for codec in ("fp8", None)]
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"connectors": both}}
    with pytest.raises(ucm.InvalidArgumentError, match="only KV connector"):
        start(kv_transfer_config=config)
