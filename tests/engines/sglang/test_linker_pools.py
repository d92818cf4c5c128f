"""The linker's parts on SGLang's own device pools, for the models that no server runs without a GPU."""

import hashlib
import threading
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.server_args import ServerArgs

import ucm
from tests.support.daemon import Daemon
from tests.support.faults import eventually
from tests.support.models import tiny_model
from ucm.base.owners import NO_OWNER
from ucm.connectors.sglang import UCMLinker
from ucm.connectors.sglang.linker_hits import Hits
from ucm.connectors.sglang.linker_links import Links, Rank
from ucm.connectors.sglang.linker_loads import Loads
from ucm.connectors.sglang.linker_pools import device_pools
from ucm.connectors.sglang.linker_saves import Lineage, Saves
from ucm.connectors.sglang.weights import NoWeights
from ucm.store.view import KVView

PAGE = 64
HASHES = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(3)]
SAVED, LOADED = [5, 1, 2], [3, 6, 4]  # pages
DEVICE = {"size": 8 * PAGE, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": torch.bfloat16, "layer_num": 3}


@pytest.fixture(scope="module", autouse=True)
def published_settings(tmp_path_factory):
    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    arguments = ServerArgs(model_path=str(folder), device="cpu", attention_backend="torch_native")
    runtime_context.publish(arguments, role="scheduler")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("d"), host_size="32MiB", disk_size="64MiB") as daemon:
        yield daemon


@pytest.fixture
def store(daemon):
    with ucm.connect(daemon.address) as store:
        store.clear()
        yield store


def setup_of(cache, *parts, **changes):
    """What SGLang gives a linker."""
    params = {"token_to_kv_pool_allocator": SimpleNamespace(get_kvcache=lambda: cache), "page_size": cache.page_size}
    params |= {"mtp_draft_device_pools": (), "sidecar_draft_device_pools": (), "mtp_draft_mamba_pools": ()}
    params |= {"pp_size": 1, "attn_tp_cache_group": None, "attn_cp_cache_group": None}
    return SimpleNamespace(**params | changes), {ComponentType.FULL, *parts}


def mha(kind=memory_pool.MHATokenToKVPool, dtype=torch.float16, heads=2, **changes):
    return kind(dtype=dtype, head_num=heads, head_dim=64 // heads, layer_num=3, **DEVICE | changes)


def with_scales():
    cache = mha()
    cache.k_scale_buffer = [torch.zeros(len(keys)) for keys in cache.k_buffer]
    return cache


def mla():
    return memory_pool.MLATokenToKVPool(**LATENT, **DEVICE)


def recurrent_hybrid():
    sizes = {"intermediate_size": 32, "n_groups": 1, "num_heads": 2, "head_dim": 16, "state_size": 8, "conv_kernel": 4}
    states = Mamba2CacheParams(shape=Mamba2StateShape.create(tp_world_size=1, **sizes), layers=[0, 2])
    requests = memory_pool.HybridReqToTokenPool(
        **{"size": 2, "mamba_size": 8, "mamba_spec_state_size": 0, "max_context_len": 8, "device": "cpu"},
        **{"enable_memory_saver": False, "enable_mamba_extra_buffer": False},
        cache_params=states,
        mamba_layer_ids=[0, 2],
    )
    shape = {"dtype": torch.float16, "head_num": 2, "head_dim": 32, "full_attention_layer_ids": [1]}
    cache = memory_pool.HybridLinearKVPool(mamba_pool=requests.mamba_pool, **shape, **DEVICE)
    return cache, requests


class Linked:
    def __init__(self, store, setup, rank=None, fetch_wait_s=60):
        self.pools = device_pools(*setup)
        links = Links(store, self.pools, setup[0].page_size, rank or Rank(), NoWeights("served"), "")
        self.hits, self.loads, self._saves = Hits(links, fetch_wait_s), Loads(links, 3, bool), Saves(links)

    def transfers(self, pages):
        """Of the pools beside the first, only the last page."""
        for name, pool in self.pools.items():
            size, first = pool.slots_per_page, 0 if name == PoolName.KV else -1
            slots = (torch.tensor(pages[first:])[:, None] * size + torch.arange(size)).flatten()
            policy = PoolHitPolicy.TRAILING_PAGES if first else PoolHitPolicy.ALL_PAGES
            yield PoolTransfer(name, device_indices=slots, keys=HASHES[first:], hit_policy=policy)

    def save(self):
        self._saves.queue(list(self.transfers(SAVED)), [])
        self._saves.start(lambda _: Lineage(None, NO_OWNER))
        return self._saves.pop()

    def ends(self):
        return self.hits.ends("request", list(self.transfers(LOADED)))

    def queue(self, request="request"):
        return self.loads.queue(request, list(self.transfers(LOADED)))


def check_round_trip(store, setup, by_page, by_last_page=()):
    """The tensors are all the state there is, each as [pages, ...]."""
    linked = Linked(store, setup)
    for tensor in (*by_page, *by_last_page):
        tensor.view(torch.uint8).random_()
    assert linked.save() and linked.ends()[-1] == len(HASHES) and linked.queue()
    linked.loads.start()
    assert linked.loads.finish()
    for tensors, first in ((by_page, 0), (by_last_page, -1)):
        for pages in (tensor.view(torch.uint8) for tensor in tensors):
            assert torch.equal(pages[LOADED[first:]], pages[SAVED[first:]])


def in_pages(*tensors):
    return [tensor.view(-1, PAGE, *tensor.shape[1:]) for tensor in tensors]


def test_fp8_pages_with_heads_first(store, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    cache = mha(dtype=torch.float8_e4m3fn)
    check_round_trip(store, setup_of(cache), cache.k_buffer + cache.v_buffer)


def test_mla_with_a_draft(store):
    cache, draft = mla(), mha()
    setup = setup_of(cache, sidecar_draft_device_pools=(draft,))
    check_round_trip(store, setup, in_pages(*cache.kv_buffer, *draft.k_buffer, *draft.v_buffer))


def test_mla_with_an_indexer(store):
    cache = memory_pool.DSATokenToKVPool(index_head_dim=128, kv_cache_dim=576, **LATENT, **DEVICE)
    check_round_trip(store, setup_of(cache), [*in_pages(*cache.kv_buffer), *cache.index_k_with_scale_buffer])


def test_compressed_states(store):
    sizes = {"swa_size": 2048, "c4_size": 512, "c128_size": 16, "c4_state_pool_size": 128, "c128_state_pool_size": 1024}
    cache = DeepSeekV4TokenToKVPool(
        **{"max_num_reqs": 2, "page_size": 256, "swa_page_size": 256, "device": "cpu", "enable_memory_saver": False},
        **{"dtype": torch.float8_e4m3fn, "c4_state_dtype": torch.float32, "c128_state_dtype": torch.float32},
        **{"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128, "layer_num": 3},
        **{"compression_ratios": [0, 4, 128], "start_layer": 0, "end_layer": 3},
        **sizes,
    )
    compressed = [*cache.c4_kv_pool.kv_buffer, *cache.c128_kv_pool.kv_buffer]
    compressed += cache.c4_indexer_kv_pool.index_k_with_scale_buffer
    check_round_trip(store, setup_of(cache, ComponentType.SWA), compressed, cache.swa_kv_pool.kv_buffer)


def test_recurrent_state_beside_attention(store):
    cache, requests = recurrent_hybrid()
    attention, states = cache.full_kv_pool, requests.mamba_pool.mamba_cache
    setup = setup_of(cache, ComponentType.MAMBA, req_to_token_pool=requests)
    by_page = in_pages(*attention.k_buffer, *attention.v_buffer)
    check_round_trip(store, setup, by_page, [*states.temporal, *states.conv[0]])
    assert Linked(store, setup).ends() == [3]


def test_mla_is_stored_once_for_all_ranks_and_heads_by_rank(store):
    first, second = (Linked(store, setup_of(mla()), Rank(rank, 2)) for rank in range(2))
    assert second.save() and store.stats().blocks == 0
    assert first.save() and second.ends() == [1, 2, 3]
    first, second = (Linked(store, setup_of(mha()), Rank(rank, 2)) for rank in range(2))
    assert second.save() and (first.ends(), second.ends()) == ([], [1, 2, 3])


def test_pages_of_the_same_size_in_another_format_miss(store):
    assert Linked(store, setup_of(mha())).save()
    caches = mha(), mha(dtype=torch.bfloat16), mha(heads=4)
    assert [Linked(store, setup_of(cache)).ends() for cache in caches] == [[1, 2, 3], [], []]


def test_a_batch_may_have_more_loads_than_a_process_has_connections_and_cancels_let_go(store):
    linked = Linked(store, setup_of(mha()))
    assert linked.save()
    assert all(linked.queue(str(number)) for number in range(200))
    assert all(linked.loads.cancel(str(number)) for number in range(199)) and store.stats().pinned_blocks >= 3
    assert linked.loads.cancel("199") and not linked.loads.cancel("199")
    eventually(lambda: store.stats().pinned_blocks == 0)


def test_a_late_fetch_is_a_miss_and_goes_on_for_the_next_request(daemon, store, monkeypatch):
    assert Linked(store, setup_of(mha())).save()
    store.flush()
    daemon.kill()
    daemon.start()
    may_fetch, prefetch = threading.Event(), KVView.prefetch

    def late(view, keys):
        fetch = threading.Thread(target=lambda: may_fetch.wait() and prefetch(view, keys).wait(), daemon=True)
        fetch.start()
        return SimpleNamespace(done=lambda: not fetch.is_alive())

    monkeypatch.setattr(KVView, "prefetch", late)
    with ucm.connect(daemon.address) as restarted:
        linked = Linked(restarted, setup_of(mha()), fetch_wait_s=0.01)
        assert linked.ends() == []
        may_fetch.set()
        eventually(lambda: linked.ends() == [1, 2, 3])


def start_linker(setup, **options):
    UCMLinker(None, setup[0], components=setup[1], extra_config=options, forward_stream=None)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"host_size": "1MiB", "codec": "fp8"}, "takes no codec"),
        ({"disk_path": "unused", "disk_size": "1GiB"}, "give it a host_size"),
        ({"host_size": "1MiB", "embedded": True}, "embedded"),
        ({"host_size": "1MiB", "fetch_wait_s": -1}, "fetch_wait_s must be seconds"),
    ],
)
def test_options_that_cannot_work_are_refused(options, reason):
    with pytest.raises(ucm.InvalidArgumentError, match=reason):
        start_linker(setup_of(mha()), **options)


def test_an_absent_daemon_is_no_reason_to_refuse(tmp_path):
    with pytest.raises(ucm.InvalidArgumentError, match="only in SGLang's scheduler"):  # the next check
        start_linker(setup_of(mha()), address=f"unix://{tmp_path}/s")


def test_a_daemon_whose_memory_is_of_no_use_is_refused(daemon, start_daemon):
    with pytest.raises(ucm.InvalidArgumentError, match=r"must share the daemon's memory.*streaming"):
        start_linker(setup_of(mha()), address=daemon.address, transport="stream")
    with pytest.raises(ucm.InvalidArgumentError, match="give the daemon a host_size"):
        start_linker(setup_of(mha()), address=start_daemon(disk_size="16MiB").address)


@pytest.mark.parametrize(
    ("setup", "flags", "reason"),
    [
        (lambda: setup_of(mha(), pp_size=2), {}, "pipeline stages"),
        (lambda: setup_of(mha()), {"enable_unified_memory": True}, "--enable-unified-memory"),
        (lambda: setup_of(mha(type("Paged", (memory_pool.MHATokenToKVPool,), {}))), {}, "the pool Paged"),
        (lambda: setup_of(with_scales()), {}, "keeps scales"),
        (lambda: setup_of(mha(), ComponentType.SWA), {}, "not those that SGLang's cache tracks"),
        (lambda: setup_of(mha(), sidecar_draft_device_pools=[mha(page_size=1)]), {}, "pages of 1 tokens"),
        (lambda: setup_of(mha(), mtp_draft_mamba_pools=[object()]), {}, "recurrent state of its own"),
    ],
)
def test_set_ups_that_cannot_work_are_refused(daemon, setup, flags, reason):
    refusal = pytest.raises(ucm.UnsupportedModelError, match=f"{reason}.*beneath HiCache")
    with runtime_context.get_memory().override(**flags), refusal:
        start_linker(setup(), address=daemon.address)
