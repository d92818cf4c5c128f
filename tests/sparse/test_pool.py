import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ucm
from tests.sparse.batches import no_waits
from ucm.attention.blocks.pool import Pool
from ucm.attention.plain import LayerTraits
from ucm.sparse.fetch import Fetcher


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_the_pool_gives_the_chosen_blocks_and_fetches_only_those_that_it_lacks(seed, slots):
    torch.manual_seed(seed)
    pool, heads = Pool(LayerTraits(2, 2, 1, 0, torch.int64), 1, slots, 20, "cpu"), torch.arange(2)[:, None]
    pool.tail[:], held, before = -1, pool.pages[:, :, 0, 0].T, [[], []]
    for _ in range(12):
        chosen = torch.rand(2, 20).argsort()[:, : torch.randint(slots, ()) + 1]
        if torch.rand(()) < 0.3:
            pool.forget(pool.admit(chosen))
        admission = pool.admit(chosen)
        for head, column in admission.is_missing.nonzero().tolist():
            assert chosen[head, column] not in before[head]
            held[head, admission.slots[head, column]] = 100 * head + chosen[head, column]
        before = chosen.tolist()
        assert held.gather(1, pool.page_ids(admission)).tolist() == [
            [*own, -1] for own in (100 * heads + chosen).tolist()
        ]


def test_the_least_recently_chosen_block_gives_way():
    pool = Pool(LayerTraits(1, 1, 1, 1, torch.float32), 1, 3, 9, "cpu")
    missed = [block for block in (1, 2, 3, 1, 4, 1, 3, 2) if pool.admit(torch.tensor([[block]])).is_missing]
    assert missed == [1, 2, 3, 4, 2]


def fetch_twice(store, name, device, watched):
    """Into a pool, which has some of the second choice already. Gives whether the device did it by itself."""
    spec, stored = ucm.KVSpec("m", 2, 2, 8, "float32", 4), torch.randn(2, 9, 2, 4, 16, device=device)
    store.attach(spec, list(stored)).save(keys := spec.keys(range(36)), range(9)).wait()
    fetcher, pool = Fetcher(store.attach(spec), name), Pool(LayerTraits(2, 2, 8, 8, torch.float32), 4, 4, 9, device)
    fetcher.add(keys)
    for chosen in torch.tensor([[[0, 3, 8], [1, 3, 4]], [[0, 5, 7], [2, 3, 4]]], device=device):
        fetcher.hold()
        if is_direct := fetcher.is_direct:
            with watched():
                fetcher.fetch_directly(1, pool.pages, admission := pool.admit(chosen))
        else:
            fetcher.fetch_by_store(1, pool.pages, admission := pool.admit(chosen))
        fetcher.release()
        for head in range(2):
            assert pool.pages[admission.slots[head], head].equal(stored[1, chosen[head], head])
    return is_direct


@pytest.mark.parametrize("tier", ["host_size", "disk_size"])
def test_a_cpu_fetches_from_the_host_tier_by_itself(open_store, tier):
    assert fetch_twice(open_store(**{tier: "8MiB"}), "cpu", "cpu", lambda: no_waits("cpu")) == (tier == "host_size")


def test_a_gpu_fetches_from_registered_memory_by_itself(gpu, open_store, request):
    device = gpu.tensor_device
    is_direct = fetch_twice(open_store(host_size="8MiB"), gpu.name, device, lambda: no_waits(device))
    assert is_direct == ("portable" not in request.node.callspec.id)
