"""The backend under SGLang's own factory and host pools, in the layouts that no server runs without a GPU."""

import contextlib
import dataclasses
import hashlib
import importlib

import cpu_copies
import pytest
import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    SidecarPoolSpec,
    merge_l3_layouts,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost, make_dsa_indexer_pool_decl
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.server_args import ServerArgs

import ucm
from tests.engines.sglang.router import pages_found
from tests.engines.sglang.test_server import BACKEND
from tests.support.bounds import CODECS, is_within_bounds, like_kv
from tests.support.daemon import Daemon
from tests.support.models import tiny_model

PAGE = 64
KEYS = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(4)]
SAVED, LOADED = [5, 0, 2, 7], [1, 6, 3, 4]  # pages
DEVICE = {"size": 4 * PAGE, "page_size": PAGE, "layer_num": 3, "device": "cpu", "enable_memory_saver": False}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": torch.bfloat16}


@pytest.fixture(scope="module", autouse=True)
def published_settings(tmp_path_factory):
    cpu_copies.install()
    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    arguments = ServerArgs(model_path=str(folder), device="cpu", attention_backend="torch_native", hicache_ratio=2)
    runtime_context.publish(arguments, role="scheduler")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("d"), host_size="128MiB") as daemon:
        yield daemon


@pytest.fixture
def store(daemon):
    with ucm.connect(daemon.address) as store:
        store.clear()
        yield store


@pytest.fixture
def attach(daemon, store):
    with contextlib.ExitStack() as backends:

        def attached(pool, side_pools=(), options=None, **changes):
            extra = BACKEND | (options or {"address": daemon.address})
            config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, "served", extra_config=extra)
            backend = StorageBackendFactory.create_backend("dynamic", dataclasses.replace(config, **changes), pool)
            backends.callback(backend.close)
            backend.register_mem_pool_host(pool)
            for name, side_pool in {PoolName.KV: pool, **dict(side_pools)}.items():
                backend.register_mem_host_pool_v2(side_pool, name)
            return backend

        yield attached


def host_pool(device_pool, layout):
    with runtime_context.get_memory().override(hicache_mem_layout=layout):
        return build_kv_host_pool(kv_pool=device_pool, page_size=PAGE)


def mha(layout="page_first", dtype=torch.float16, heads=2, **changes):
    return host_pool(memory_pool.MHATokenToKVPool(dtype=dtype, head_num=heads, head_dim=32, **DEVICE | changes), layout)


def mla(layout="page_first"):
    return host_pool(memory_pool.MLATokenToKVPool(**LATENT, **DEVICE), layout)


def mamba(dtype=torch.float32, **extras):
    temporal = torch.zeros(3, 4, 300, 701, dtype=dtype)
    state = MambaStateBufferInfo(temporal=temporal, conv=(torch.zeros(3, 4, 6, 3),), **extras)
    return MambaPoolHost(state, 2, 0, device_capacity=4, layout="page_first")


def indices(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def scramble(pool):
    buffers = [*(pool.kv_buffer if isinstance(pool.kv_buffer, list | tuple) else [pool.kv_buffer])]
    for buffer in buffers + getattr(pool, "slot_state_buffers", []):
        buffer.view(torch.uint8).random_()


def contents(pool, pages):
    """As SGLang itself reads the pages."""
    if isinstance(getattr(pool, "kv_buffer", None), tuple):
        return [side[indices(pool, pages)].view(torch.uint8).numpy().tobytes() for side in pool.kv_buffer]
    return [pool.get_data_page(page * pool.page_size).view(torch.uint8).numpy().tobytes() for page in pages]


def save(backend, pool):
    scramble(pool)
    assert backend.batch_set_v1(KEYS, indices(pool, SAVED)) == [True] * 4
    return contents(pool, SAVED)


def load(backend, pool):
    scramble(pool)
    assert backend.batch_get_v1(KEYS, indices(pool, LOADED)) == [True] * 4
    return contents(pool, LOADED)


def test_each_layout_and_dtype_round_trips_under_keys_of_its_own(attach):
    pools = [mha(layout) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")]
    pools += [mla(layout) for layout in ("layer_first", "page_first", "page_first_direct")]
    for pool in [*pools, mha(dtype=torch.bfloat16), mha(v_head_dim=16)]:
        backend = attach(pool)
        assert backend.batch_exists(KEYS) == 0
        assert save(backend, pool) == load(backend, pool)
        assert backend.batch_exists([*KEYS[:3], "0" * 64]) == 3


@pytest.mark.parametrize("layout", ["layer_first", "page_first_direct"])
def test_the_copying_calls_meet_the_zero_copy_ones(attach, layout):
    backend = attach(pool := mha(layout))
    saved = save(backend, pool)
    *pages, missing = backend.batch_get([*KEYS, "0" * 64])
    assert [page.view(torch.uint8).numpy().tobytes() for page in pages] == saved and missing is None
    backend.clear()
    assert not backend.exists(KEYS[0]) and backend.batch_set(KEYS, pages)
    assert load(backend, pool) == saved


def test_each_rank_reads_its_own(attach):
    ranks = [{"tp_rank": tp, "tp_size": 2, "pp_rank": pp, "pp_size": 2} for tp in range(2) for pp in range(2)]
    ranks += [{"attn_cp_rank": cp, "attn_cp_size": 2} for cp in range(2)]
    pool = mha()
    backends = [attach(pool, **rank) for rank in ranks]
    saved = [save(backend, pool) for backend in backends]
    assert [load(backend, pool) for backend in backends] == saved


def test_stages_with_other_layers_share_nothing(attach, monkeypatch):
    pool, stage = mha(), {"pp_rank": 1, "pp_size": 3}
    save(attach(pool, **stage), pool)
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "4,3,2")
    assert attach(pool, **stage).batch_exists(KEYS) == 0


def test_a_draft_that_only_one_rank_would_save_is_refused(attach):
    with pytest.raises(ucm.UnsupportedModelError, match="--tp-size 1"):
        attach(mla(), {PoolName.DRAFT: mha()}, is_mla_model=True, tp_size=2)


def test_mla_and_its_indexer_are_stored_once_for_all_ranks(attach, store):
    device_pool = memory_pool.DSATokenToKVPool(index_head_dim=128, kv_cache_dim=576, **LATENT, **DEVICE)
    pool = host_pool(device_pool, "page_first")
    indexer = DSAIndexerPoolHost(make_dsa_indexer_pool_decl(device_pool), pool)
    writer, reader = (
        attach(pool, {PoolName.INDEXER: indexer}, is_mla_model=True, tp_rank=rank, tp_size=2) for rank in range(2)
    )
    assert save(writer, pool) == load(reader, pool)
    indexer.index_k_with_scale_buffer.random_()
    saved = contents(indexer, SAVED[:3])
    writer.batch_set_v2([PoolTransfer(PoolName.INDEXER, indices(indexer, SAVED[:3]), keys=KEYS[:3])])
    assert reader.batch_exists_v2(KEYS, [PoolTransfer(PoolName.INDEXER)]).kv_hit_pages == 3
    indexer.index_k_with_scale_buffer.random_()
    loaded = reader.batch_get_v2([PoolTransfer(PoolName.INDEXER, indices(indexer, LOADED), keys=KEYS)])
    assert loaded == {PoolName.INDEXER: [True, True, True, False]} and contents(indexer, LOADED[:3]) == saved
    assert store.stats().blocks == 4 + 3


@pytest.mark.parametrize("extras", [{}, {"extra_checkpoint_buffers": (torch.zeros(4, 5),)}], ids=["direct", "copied"])
def test_a_hit_ends_only_where_every_pool_has_state(attach, extras):
    pools = {PoolName.MAMBA: (state := mamba(**extras)), PoolName.SWA: (window := mha())}
    backend = attach(pool := mla(), pools, is_mla_model=True, tp_size=2)
    save(backend, pool)
    scramble(state)
    saved = contents(state, [3])
    for page, key in ((2, KEYS[0]), (3, KEYS[2]), (4, KEYS[3])):
        backend.batch_set_v2([PoolTransfer(PoolName.MAMBA, indices(state, [page]), keys=[key])])
    backend.batch_set_v2([PoolTransfer(PoolName.SWA, indices(window, SAVED[:3]), keys=KEYS[:3])])

    wanted = [
        PoolTransfer(name, keys=["?"] * pages, hit_policy=PoolHitPolicy.TRAILING_PAGES)
        for name, pages in ((PoolName.MAMBA, 1), (PoolName.SWA, 2))
    ]
    found = backend.batch_exists_v2(KEYS, wanted)
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (3, [1, 3])
    scramble(state)
    assert backend.batch_get_v2([PoolTransfer(PoolName.MAMBA, indices(state, [0]), keys=[KEYS[2]])])["mamba"] == [True]
    assert contents(state, [0]) == saved
    other_rank = attach(pool, pools, is_mla_model=True, tp_rank=1, tp_size=2)
    assert (other_rank.batch_exists(KEYS), other_rank.batch_exists_v2(KEYS, wanted).kv_hit_pages) == (4, 0)


def test_a_batch_joins_the_chain_before_it(attach, store):
    backend = attach(pool := mha())
    backend.batch_set_v1(KEYS[2:], indices(pool, SAVED[2:]), HiCacheStorageExtraInfo(prefix_keys=KEYS[:2]))
    assert store.stats().unreachable_bytes > 0
    backend.batch_set_v1(KEYS[:2], indices(pool, SAVED[:2]))
    assert store.stats().unreachable_bytes == 0


def test_an_embedded_store_is_warm_after_a_restart(attach, tmp_path):
    options, pool = {"embedded": True, "disk_path": str(tmp_path), "disk_size": "32MiB"}, mha()
    saved = save(backend := attach(pool, options=options), pool)
    backend.close()
    assert load(attach(pool, options=options), pool) == saved
    with pytest.raises(ucm.InvalidArgumentError, match="remove `embedded`"):
        attach(pool, options=options, tp_size=2)


@pytest.mark.parametrize(
    "setting",
    [
        {"prefill_attention_backend": "triton"},
        {"decode_attention_backend": "triton"},
        {"mamba_ssm_dtype": "float16"},
        {"speculative_draft_model_revision": "v2"},
        {"speculative_draft_model_quantization": "fp8"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_another_setting_misses(attach, setting):
    context, pool = runtime_context.get_context(), mha()
    before = {name: context.config_leaf(name) for name in setting}
    save(attach(pool), pool)
    context.override("test", **setting)
    try:
        assert attach(pool).batch_exists(KEYS) == 0
    finally:
        context.override("test", **before)
    assert attach(pool).batch_exists(KEYS) == 4


def test_another_type_of_mamba_state_misses_in_every_pool(attach):
    pool = mha()
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        backend = attach(pool, {PoolName.MAMBA: (state := mamba(dtype))})
        transfers = [PoolTransfer(PoolName.MAMBA, indices(state, SAVED), keys=KEYS)]
        assert (backend.batch_exists(KEYS), backend.batch_get_v2(transfers)["mamba"]) == (0, [False] * 4)
        save(backend, pool)
        assert backend.batch_set_v2(transfers)["mamba"] == [True] * 4


def test_another_order_of_bytes_on_the_device_misses(attach, monkeypatch):
    save(attach(pool := mha()), pool)
    with monkeypatch.context() as patch:
        patch.setenv("SGLANG_USE_HND_KVCACHE", "1")
        by_head = mha()
    assert (attach(by_head).batch_exists(KEYS), attach(mha()).batch_exists(KEYS)) == (0, 4)


def test_kv_scales_count_by_their_contents_and_not_their_path(attach, tmp_path):
    pool, hits = mha(), []
    for name, scales in (("a", "0.5"), ("a", "0.25"), ("b", "0.5")):
        (tmp_path / name).write_text(scales)
        with runtime_context.get_model().override(quantization_param_path=str(tmp_path / name)):
            hits.append((backend := attach(pool)).batch_exists(KEYS))
        save(backend, pool)
    assert hits == [0, 0, 4]


def test_the_weights_option_keeps_pages_apart_even_in_a_clear(attach, daemon):
    pool = mha()
    first, second = (attach(pool, options={"address": daemon.address, "weights": text}) for text in "ab")
    save(first, pool)
    assert second.batch_exists(KEYS) == 0
    second.clear()
    assert first.batch_exists(KEYS) == 4


def test_experts_that_cannot_be_read_need_a_name(attach, daemon):
    with runtime_context.get_model().override(load_format="expert_pack"):
        with pytest.raises(ucm.UnsupportedModelError, match="option `weights`"):
            attach(mha())
        backend = attach(pool := mha(), options={"address": daemon.address, "weights": "v1"})
    assert save(backend, pool) == load(backend, pool)


def by_token(pool):
    """The keys, and any values, as views of [pages, ..., tokens, dim]."""
    buffer = pool.kv_buffer
    if pool.layout == "page_unified":
        return [buffer[:, :, None]] if buffer.ndim == 4 else [side.transpose(3, 4) for side in buffer.unbind(3)]
    views = {
        "layer_first": lambda side: side.unflatten(1, (-1, PAGE)).permute(1, 0, 3, 2, 4),
        "page_first": lambda side: side.unflatten(0, (-1, PAGE)).permute(0, 2, 3, 1, 4),
        "page_first_direct": lambda side: side.transpose(2, 3),
        "page_head": lambda side: side.permute(0, 3, 1, 2, 4),
    }
    return [views[pool.layout](side) for side in (buffer if hasattr(pool, "head_num") else [buffer])]


def in_two_groups_of_heads():
    (info,) = mha()._buffer_infos
    place = {"device_capacity_tokens": 4 * PAGE, "start_layer": 0, "end_layer": 3}
    return MHATokenToKVPoolHost(info, 2, 0, PAGE, "page_unified", pin_memory=False, head_group_num=2, **place)


def fill(pool):
    for seed, side in enumerate(by_token(pool)):
        side.copy_(like_kv(side.shape, seed))
    return [side[SAVED] for side in by_token(pool)]


def is_near(pool, codec, saved):
    loaded = [side[LOADED] for side in by_token(pool)]
    return all(
        is_within_bounds(codec, not number, exact, lossy) and not torch.equal(exact, lossy)
        for number, (exact, lossy) in enumerate(zip(saved, loaded, strict=True))
    )


@pytest.mark.parametrize(("codec", "least_gain"), list(zip(CODECS, (1.99, 1.85, 3, 4.9), strict=True)))
def test_a_codec_encodes_each_layout_and_meets_no_exact_page(attach, daemon, store, codec, least_gain):
    layouts = ["layer_first", "page_first", "page_first_direct", "page_unified"]
    pools = [*map(mha, [*layouts, "page_head"]), *map(mla, layouts), in_two_groups_of_heads()]
    for pool in [*pools, *(mha(layout, v_head_dim=64) for layout in layouts[1:3])]:
        store.clear()
        backend, saved = attach(pool, options={"address": daemon.address, "codec": codec}), fill(pool)
        assert backend.batch_set_v1(KEYS, indices(pool, SAVED)) == [True] * 4
        assert sum(side.nbytes for side in saved) >= least_gain * store.stats().tiers["host"].used_bytes
        scramble(pool)
        assert backend.batch_get_v1(KEYS, indices(pool, LOADED)) == [True] * 4 and is_near(pool, codec, saved)
        assert attach(pool).batch_exists(KEYS) == 0


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("make", [mha, mla])
def test_a_codec_serves_the_copying_calls_too(attach, daemon, make, layout):
    backend = attach(pool := make(layout), options={"address": daemon.address, "codec": "kivi4"})
    saved = fill(pool)
    assert backend.batch_set(KEYS, [pool.get_data_page(page * PAGE) for page in SAVED])
    loaded = load(backend, pool)
    assert is_near(pool, "kivi4", saved)
    assert [page.view(torch.uint8).numpy().tobytes() for page in backend.batch_get(KEYS)] == loaded


def test_under_a_codec_windows_are_encoded_and_other_state_is_exact_but_kept_apart(attach, daemon):
    pools = {PoolName.MAMBA: (state := mamba()), PoolName.SWA: (window := mha())}
    backend = attach(pool := mla(), pools, options={"address": daemon.address, "codec": "int8"})
    scramble(state)
    saved_state, saved_window = contents(state, SAVED), fill(window)
    backend.batch_set_v2([PoolTransfer(name, indices(each, SAVED), keys=KEYS) for name, each in pools.items()])
    scramble(state)
    wanted = [PoolTransfer(name, indices(each, LOADED), keys=KEYS) for name, each in pools.items()]
    assert backend.batch_get_v2(wanted) == {name: [True] * 4 for name in pools}
    assert contents(state, LOADED) == saved_state and is_near(window, "int8", saved_window)
    for codec in (None, "fp8"):
        other = attach(pool, pools, options={"address": daemon.address, "codec": codec})
        assert other.batch_get_v2(wanted) == {name: [False] * 4 for name in pools}


def test_a_codec_refuses_kv_that_it_does_not_understand(attach, daemon):
    options = {"address": daemon.address, "codec": "int8"}
    with pytest.raises(ucm.UnsupportedModelError, match="quantized already"):
        attach(mha(dtype=torch.float8_e4m3fn), options=options)
    with pytest.raises(ucm.UnsupportedModelError, match="not a pool of plain attention KV"):
        attach(mamba(), options=options)


def ranks_of(attach, size, options=None, common_size=4, **pool):
    """A backend and a pool for each rank of a model with 8 heads."""
    pools = [mha(heads=8 // size, **pool) for _ in range(size)]
    place = {"tp_size": size, "tp_lcm_size": common_size, "options": options}
    return [(attach(pool, tp_rank=rank, **place), pool) for rank, pool in enumerate(pools)]


def all_heads(ranks, pages):
    sides = zip(*(by_token(pool) for _, pool in ranks), strict=True)
    return [torch.cat([own[pages] for own in side], 2).view(torch.uint8) for side in sides]


@pytest.mark.parametrize(
    "pool",
    [
        *({"layout": layout} for layout in ("layer_first", "page_first", "page_first_direct", "page_head")),
        {"v_head_dim": 16},
        {"dtype": torch.float8_e4m3fn},
    ],
    ids=str,
)
def test_what_two_ranks_wrote_one_or_four_read_head_for_head(attach, store, pool):
    writers = ranks_of(attach, 2, **pool)
    for rank in writers:
        save(*rank)
    assert store.stats().blocks == 4 * 4 * (1 + ("v_head_dim" in pool))
    for size in (1, 4):
        readers = ranks_of(attach, size, **pool)
        for rank in readers:
            load(*rank)
        assert all(map(torch.equal, all_heads(readers, LOADED), all_heads(writers, SAVED)))
    assert ranks_of(attach, 2, common_size=None, **pool)[0][0].batch_exists(KEYS) == 0


def test_a_hit_needs_every_slice_of_its_rank(attach):
    (first, first_pool), (second, second_pool) = ranks_of(attach, 2)
    save(first, first_pool)
    second.batch_set_v1(KEYS[:1], indices(second_pool, SAVED[:1]))
    assert [backend.batch_exists(KEYS) for backend, _ in ranks_of(attach, 4)] == [4, 4, 1, 1]
    ((backend, pool),) = ranks_of(attach, 1)
    assert backend.batch_exists(KEYS) == 1
    assert backend.batch_get_v1(KEYS, indices(pool, LOADED)) == [True, False, False, False]


def test_slices_go_through_a_codec_and_the_copying_calls(attach, daemon):
    options = {"address": daemon.address, "codec": "int8"}
    ((writer, whole),) = ranks_of(attach, 1, options)
    saved = fill(whole)
    assert writer.batch_set(KEYS, [whole.get_data_page(page * PAGE) for page in SAVED])
    for rank, (backend, pool) in enumerate(ranks_of(attach, 2, options)):
        loaded = load(backend, pool)
        assert is_near(pool, "int8", [side.chunk(2, 2)[rank] for side in saved])
        assert [page.view(torch.uint8).numpy().tobytes() for page in backend.batch_get(KEYS)] == loaded


def test_mla_is_shared_between_sizes_whole(attach):
    pool, sharing = mla(), {"is_mla_model": True, "tp_lcm_size": 4}
    assert save(attach(pool, tp_size=2, **sharing), pool) == load(attach(pool, tp_rank=3, tp_size=4, **sharing), pool)


def test_what_has_no_slices_is_refused_at_any_size(attach):
    with pytest.raises(ucm.UnsupportedModelError, match=r"MambaPoolHost .* Remove tp_lcm_size"):
        attach(mla(), {PoolName.MAMBA: mamba()}, is_mla_model=True, tp_lcm_size=2)
    with pytest.raises(ucm.UnsupportedModelError, match="context parallelism"):
        attach(mha(), attn_cp_size=2, tp_lcm_size=2)


def layout_of(backends, sidecars=()):
    asked = {"sidecar_pool_specs": sidecars, "swa_trailing_pages": 2, "page_size": PAGE}
    return merge_l3_layouts([backend.describe_l3_object_layout(**asked) for backend in backends])


@pytest.mark.parametrize("common_size", [None, 4])
def test_a_router_finds_the_pages_that_all_ranks_of_all_stages_have(attach, daemon, common_size):
    pool, sizes = mha(), {"tp_size": 2, "pp_size": 2, "tp_lcm_size": common_size}
    *others, last = [attach(pool, tp_rank=tp, pp_rank=pp, **sizes) for pp in range(2) for tp in range(2)]
    for backend in others:
        save(backend, pool)
    layout = layout_of([*others, last])
    assert pages_found(daemon.address, layout, KEYS) == 0
    last.batch_set_v1(KEYS[:3], indices(pool, SAVED[:3]))
    assert pages_found(daemon.address, layout, KEYS) == 3


def test_a_router_learns_what_a_hit_needs_of_each_pool(attach, daemon):
    pools = {PoolName.MAMBA: mamba(), PoolName.SWA: mha(), PoolName.DRAFT_SWA: mha()}
    backend = attach(pool := mla(), pools, is_mla_model=True)
    save(backend, pool)
    for name, keys in {PoolName.MAMBA: KEYS[2:], PoolName.SWA: KEYS[1:], PoolName.DRAFT_SWA: KEYS[1:3]}.items():
        backend.batch_set_v2([PoolTransfer(name, indices(pools[name], SAVED[: len(keys)]), keys=keys)])
    layout = layout_of([backend], [SidecarPoolSpec(PoolName.DRAFT_SWA, PoolName.SWA, PoolHitPolicy.TRAILING_PAGES)])
    assert pages_found(daemon.address, layout, KEYS) == 3
    assert not layout_of([attach(mha(), attn_cp_size=2)])["enabled"]


def test_a_wrong_option_or_version_is_refused(attach, monkeypatch):
    with pytest.raises(ucm.InvalidArgumentError, match="did you mean 'disk_size'"):
        attach(mha(), options={"disksize": "1GiB"})
    monkeypatch.setattr(sglang, "__version__", "0.5.24")
    with pytest.raises(ucm.InvalidArgumentError, match=r"Install sglang==0\.5\.23"):
        _ = importlib.import_module("ucm.connectors.sglang").UCMStorage
