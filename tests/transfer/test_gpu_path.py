"""The GPU path, on simulated streams and, where there is one, on a real GPU."""

import pytest
import torch

from tests.support.engine import SPEC, Engine, as_bytes, spec_with
from tests.support.faults import damage_page
from tests.support.gpu import RealGpu, SimulatedGpu, SimulatedStream

TIERS = [
    {"gpu_size": "8MiB"},
    {"host_size": "8MiB"},
    {"disk_size": "32MiB"},
    {"gpu_size": "64KiB", "host_size": "128KiB", "disk_size": "32MiB"},
]


@pytest.fixture(params=[0, 1, 2, pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    return RealGpu() if request.param == "real" else SimulatedGpu(request.param).install(monkeypatch)


def late_writer(gpu, engine, keys):
    """Returns the function that queues a kernel to write one layer of the first pages."""
    right = [
        torch.stack([engine.right_page(key, layer) for key in keys]).to(gpu.tensor_device)
        for layer in range(engine.spec.layers)
    ]
    return lambda layer: gpu.run_late(lambda: engine.pages[layer][: len(keys)].copy_(right[layer]))


def save_behind_compute(gpu, store, layered):
    engine = Engine(store, device=gpu.tensor_device)
    write = late_writer(gpu, engine, keys := engine.keys(12))
    save = engine.kv.begin_save(keys, range(12)) if layered else None
    for layer in range(SPEC.layers):
        write(layer)
        if layered:
            save.save_layer(layer)
    assert (save.commit() if layered else engine.kv.save(keys, range(12))).wait() == 12
    gpu.finish_engine()
    assert engine.load(keys) == 12


def load_between_kernels(gpu, store):
    engine = Engine(store, device=gpu.tensor_device)
    engine.save(keys := engine.keys(12))
    engine.scramble()
    earlier = torch.zeros_like(engine.pages[0])
    gpu.run_late(lambda: earlier.copy_(engine.pages[0]))  # the pages' last owner still reads them
    load = engine.kv.load(keys, range(12))
    for layer in range(SPEC.layers):
        assert load.wait_layer(layer) == 12
        assert engine.holds(keys, range(12), [layer])
    gpu.finish_engine()
    assert (earlier == 1).all()


@pytest.mark.parametrize("layered", [False, True])
@pytest.mark.parametrize("tiers", TIERS, ids="+".join)
def test_a_save_waits_for_the_kernels_that_write_its_pages(gpu, open_store, tiers, layered):
    save_behind_compute(gpu, open_store(**tiers), layered)


@pytest.mark.parametrize("tiers", TIERS, ids="+".join)
def test_a_load_is_ordered_both_ways(gpu, open_store, tiers):
    load_between_kernels(gpu, open_store(**tiers))


@pytest.mark.parametrize("scenario", [load_between_kernels, lambda *given: save_behind_compute(*given, True)])
@pytest.mark.parametrize("call", ["wait", "synchronize"])
def test_the_simulation_notices_a_missing_wait(open_store, monkeypatch, scenario, call):
    gpu = SimulatedGpu(0).install(monkeypatch)
    real = getattr(SimulatedStream, call)
    monkeypatch.setattr(
        SimulatedStream, call, lambda stream, *given: stream is gpu._engine_stream and real(stream, *given)
    )
    with pytest.raises(AssertionError):
        scenario(gpu, open_store(host_size="8MiB"))


def test_the_pool_is_an_inclusive_cache_that_hits_refill(gpu, open_store):
    store = open_store(gpu_size=4 * SPEC.block_bytes, host_size="8MiB")
    engine = Engine(store, device=gpu.tensor_device)
    engine.save(demoted := engine.keys(4, "a")), engine.save(engine.keys(4, "b"))
    assert engine.load(demoted) == engine.load(demoted) == 4
    counters = store.stats().counters
    assert counters["loaded_blocks_host"] == counters["loaded_blocks_gpu"] == 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "fp8"])
def test_strided_pages_of_odd_sizes(gpu, open_store, dtype):
    def tokens_first(_, shape, dtype):
        pages, heads, tokens, width = shape
        return torch.zeros(pages, tokens, heads, width, dtype=dtype, device=gpu.tensor_device).transpose(1, 2)

    spec = spec_with(dtype=dtype, kv_heads=3, head_dim=5, value_dim=2)
    engine = Engine(open_store(gpu_size="16KiB", disk_size="8MiB"), spec, make_layer=tokens_first)
    assert engine.save(engine.keys(40)) == engine.load(engine.keys(40)) == 40


@pytest.mark.parametrize("gds", ["auto", "off", pytest.param("on", marks=pytest.mark.gpu)])
def test_a_damaged_page_never_reaches_the_engine(gpu, open_store, folder, gds):
    if gds == "on" and isinstance(gpu, SimulatedGpu):
        pytest.skip("the real driver does not know simulated memory")
    engine = Engine(store := open_store(disk_size="32MiB", gds=gds), device=gpu.tensor_device)
    engine.save(keys := engine.keys(8))
    damage_page(folder, engine.right_page(keys[5], layer=2))
    engine.scramble()
    untouched = as_bytes(engine.pages[2][5]).clone()
    assert engine.kv.load(keys, range(8)).wait() == 5 and engine.holds(keys[:5], range(5))
    assert torch.equal(as_bytes(engine.pages[2][5]), untouched)
    assert len(store.stats().io_paths) == 2 and "kvikio failed" not in str(store.stats().io_paths)
