"""The GPU path, on simulated streams and, where there is one, on a real GPU."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from tests.support.engine import SPEC, Engine, as_bytes, spec_with
from tests.support.faults import damage_page, eventually
from tests.support.gpu import CudaError, SimulatedGpu, Stream
from ucm.cli.doctor import doctor
from ucm.transfer.executors import dma
from ucm.transfer.executors.portable import PortableDevice
from ucm.transfer.executors.stream_job import StreamJob

TIERS = [
    {"gpu_size": "8MiB"},
    {"host_size": "8MiB"},
    {"disk_size": "32MiB"},
    {"gpu_size": "64KiB", "host_size": "128KiB", "disk_size": "32MiB"},
]


LARGE = spec_with(kv_heads=16)  # pages of 32 KiB


@pytest.fixture
def simulated(monkeypatch):
    return SimulatedGpu(0).install(monkeypatch)


def late_writer(gpu, engine, keys):
    """Returns the function that queues a kernel to write one layer of the first pages."""
    right = [
        torch.stack([engine.right_page(key, layer) for key in keys]).to(gpu.tensor_device)
        for layer in range(engine.spec.layers)
    ]
    return lambda layer: gpu.run_late(lambda: engine.pages[layer][: len(keys)].copy_(right[layer]))


def save_behind_compute(gpu, store, layered, spec=SPEC):
    engine = Engine(store, spec, device=gpu.tensor_device)
    write = late_writer(gpu, engine, keys := engine.keys(12))
    save = engine.kv.begin_save(keys, range(12)) if layered else None
    for layer in range(SPEC.layers):
        write(layer)
        if layered:
            save.save_layer(layer)
    assert (save.commit() if layered else engine.kv.save(keys, range(12))).wait() == 12
    gpu.finish_engine()
    assert engine.load(keys) == 12


def load_between_kernels(gpu, store, spec=SPEC):
    engine = Engine(store, spec, device=gpu.tensor_device)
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


@pytest.mark.parametrize(
    "tiers", [*TIERS[:3], {"gpu_size": "512KiB", "host_size": "1MiB", "disk_size": "64MiB"}], ids="+".join
)
def test_large_pages_are_ordered_too(gpu, open_store, tiers):
    save_behind_compute(gpu, store := open_store(**tiers), True, LARGE)
    store.clear()
    load_between_kernels(gpu, store, LARGE)


def order_kernels_after_layers(gpu, store, spec=SPEC, while_queueing=contextlib.nullcontext):
    engine = Engine(store, spec, device=gpu.tensor_device)
    engine.save(keys := engine.keys(12))
    engine.scramble()
    seen = [torch.zeros_like(layer) for layer in engine.pages]
    with while_queueing():
        load = engine.kv.load(keys, range(12))
        for layer in range(spec.layers):
            assert load.order_after(layer) == 12
            gpu.run_now(lambda layer=layer: seen[layer].copy_(engine.pages[layer]))
    gpu.finish_engine()
    assert load.wait() == 12
    engine.pages = seen
    assert engine.holds(keys, range(12))


@pytest.mark.parametrize("spec", [SPEC, LARGE], ids=["kernel", "DMA"])
@pytest.mark.parametrize("tiers", TIERS[:3], ids="+".join)
def test_kernels_that_are_ordered_after_a_layer_see_it(gpu, open_store, tiers, spec):
    order_kernels_after_layers(gpu, open_store(**tiers), spec)


@pytest.mark.parametrize("spec", [SPEC, LARGE], ids=["kernel", "DMA"])
def test_the_engines_thread_runs_on_while_no_layer_has_landed(simulated, open_store, spec):
    order_kernels_after_layers(simulated, open_store(host_size="8MiB"), spec, simulated.paused)


@pytest.mark.parametrize(
    ("owner", "call", "scenario"),
    [
        (Stream, "wait_event", load_between_kernels),
        (Stream, "wait_event", lambda *given: save_behind_compute(*given, True)),
        (PortableDevice, "order", lambda gpu, store: order_kernels_after_layers(gpu, store, SPEC, gpu.paused)),
        (StreamJob, "land", load_between_kernels),
    ],
)
def test_the_simulation_notices_a_missing_wait(simulated, open_store, monkeypatch, owner, call, scenario):
    store = open_store(host_size="8MiB")
    Engine(store)  # the trial would notice first
    monkeypatch.setattr(owner, call, lambda *_: None)
    with pytest.raises(AssertionError):
        for _ in range(8):
            store.clear()
            scenario(simulated, store)


def test_a_cancel_returns_only_after_the_copies_that_were_queued(simulated, open_store):
    engine = Engine(open_store(host_size="8MiB"), LARGE)
    engine.save(keys := engine.keys(12))
    with simulated.paused():
        load = engine.kv.load(keys, range(12))
        load.order_after(LARGE.layers - 1)
        (canceller := threading.Thread(target=load.cancel)).start()
        canceller.join(0.1)
        assert canceller.is_alive()
    canceller.join()
    engine.scramble()
    simulated.run_until(lambda: not any(stream.is_runnable() for stream in simulated.streams))
    assert load.wait() == 0 and all((layer == 1).all() for layer in engine.pages)


@pytest.mark.parametrize(
    ("version", "spec", "way"),
    [(13000, LARGE, "DMA pieces"), (12080, LARGE, "DMA pieces"), (12060, LARGE, "kernels"), (13000, SPEC, "kernels")],
)
def test_large_pieces_go_by_dma_where_the_driver_can(monkeypatch, open_store, version, spec, way):
    gpu = SimulatedGpu(0, driver_version=version).install(monkeypatch)
    engine = Engine(open_store(host_size="8MiB"), spec)
    gpu.used.clear()
    assert engine.save(keys := engine.keys(12)) == engine.load(keys) == 12
    assert [*gpu.used] == [way]


def test_small_pages_that_are_neighbours_on_both_sides_go_as_one_piece(simulated, open_store):
    blocks = torch.zeros(6, 16, *SPEC.page_shape(), dtype=torch.float16)
    engine = Engine(open_store(host_size="8MiB"), spec_with(layers=16), make_layer=lambda layer, *_: blocks[:, layer])
    simulated.used.clear()
    engine.compute(keys := engine.keys(6), range(6))
    assert engine.kv.save(keys, range(6)).wait() == 6
    assert simulated.used == {"DMA pieces": 1} and engine.load(keys) == 6


def test_no_copy_crosses_the_seam_between_two_registrations(simulated, open_store, monkeypatch):
    monkeypatch.setattr(dma, "SEAM_BYTES", 404 << 10)
    engine = Engine(store := open_store(host_size="2MiB"), LARGE)
    assert engine.save(keys := engine.keys(16)) == engine.load(keys) == 16
    assert len(simulated.registered) > 4
    store.close()
    assert not simulated.registered


def test_an_executor_that_fails_its_trial_gives_way_to_the_portable_one(simulated, open_store, caplog):
    simulated.spoil_copy = True
    engine = Engine(store := open_store(host_size="8MiB"))
    assert engine.save(keys := engine.keys(12)) == engine.load(keys) == 12
    said = "by torch alone, because the CUDA executor failed its trial: pages of 65536 bytes came back changed"
    assert said in caplog.text and said in store.stats().io_paths["cuda:0"]
    assert said in CliRunner().invoke(doctor, ["--json"]).output


def test_a_driver_that_refuses_batches_leaves_the_kernel_in_use(simulated, open_store, monkeypatch):
    monkeypatch.setattr(dma, "pieces_of", lambda table: np.array([[0], [table.packed.flat()[0]], [1 << 30]]))
    engine = Engine(store := open_store(host_size="8MiB"), LARGE)
    assert engine.save(keys := engine.keys(4)) == engine.load(keys) == 4
    assert "copies by a kernel" in store.stats().io_paths["cuda:0"]


def test_copies_that_wait_for_the_engine_are_no_stall(simulated, open_store):
    engine = Engine(open_store(host_size="8MiB", load_timeout_s=0.3))
    engine.save(keys := engine.keys(4))
    with simulated.paused():
        load = engine.kv.load(keys, range(4))
        threading.Event().wait(0.6)
        assert not load.done()
    assert load.wait() == 4


def test_a_load_that_cannot_start_holds_nothing(simulated, open_store, monkeypatch):
    engine = Engine(store := open_store(host_size="8MiB"))
    engine.save(keys := engine.keys(4))
    monkeypatch.setattr(StreamJob, "__init__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.load(keys)
    assert store.stats().pinned_blocks == store.stats().queued["transfers"] == 0


def test_a_save_on_a_failed_device_holds_nothing_and_no_flush_waits_for_it(simulated, open_store, monkeypatch):
    engine = Engine(store := open_store(host_size="8MiB"))
    monkeypatch.setattr(PortableDevice, "fence", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.save(engine.keys(4))
    store.flush()
    assert store.stats().pinned_blocks == store.stats().queued["transfers"] == 0


def test_without_cupy_the_portable_executor_serves_and_says_why(monkeypatch, open_store):
    SimulatedGpu(0, has_cupy=False).install(monkeypatch)
    Engine(store := open_store(host_size="8MiB"))
    assert "cupy is missing" in store.stats().io_paths["cuda:0"]


def test_the_executor_that_was_asked_for_is_the_one_in_use(gpu, open_store, request):
    Engine(store := open_store(host_size="8MiB"), device=gpu.tensor_device)
    assert ("torch alone" in store.stats().io_paths[gpu.name]) == (
        "portable" in str(request.node.callspec.params["gpu"])
    )


def test_a_daemons_arena_is_registered_behind_attach_and_after_a_restart(simulated, start_daemon, connect):
    daemon, may_go_on = start_daemon(host_size="8MiB"), threading.Event()
    simulated.before_register = lambda size_bytes: size_bytes < 8 << 20 or may_go_on.wait(60)
    engine = Engine(connect(daemon), LARGE)
    assert engine.save(keys := engine.keys(12)) == engine.load(keys) == 12  # neither waits for it
    assert 8 << 20 not in simulated.registered.values()
    may_go_on.set()
    eventually(lambda: 8 << 20 in simulated.registered.values())
    simulated.used.clear()
    eventually(lambda: engine.load(keys) == 12 and simulated.used["DMA pieces"])
    daemon.kill()
    eventually(lambda: 8 << 20 not in simulated.registered.values())
    daemon.start()
    eventually(lambda: 8 << 20 in simulated.registered.values())


def test_an_arena_that_cannot_be_registered_costs_no_hit(simulated, start_daemon, connect):
    def refuse_the_arena(size_bytes):
        if size_bytes >= 8 << 20:
            raise CudaError(2)

    simulated.before_register = refuse_the_arena
    engine = Engine(store := connect(start_daemon(host_size="8MiB")))
    eventually(lambda: "cannot pin 8" in store.stats().io_paths["cuda:0"])
    assert engine.save(keys := engine.keys(12)) == engine.load(keys) == 12 and not simulated.faults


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
def test_a_damaged_page_never_reaches_the_engine(gpu, open_store, folder, gds, request):
    if gds == "on" and request.node.callspec.params["gpu"] != "real":
        pytest.skip("kvikio needs the CUDA executor, and real memory")
    engine = Engine(store := open_store(disk_size="32MiB", gds=gds), device=gpu.tensor_device)
    engine.save(keys := engine.keys(8))
    damage_page(folder, engine.right_page(keys[5], layer=2))
    engine.scramble()
    untouched = as_bytes(engine.pages[2][5]).clone()
    assert engine.kv.load(keys, range(8)).wait() == 5 and engine.holds(keys[:5], range(5))
    assert torch.equal(as_bytes(engine.pages[2][5]), untouched)
    assert len(store.stats().io_paths) == 2 and "kvikio failed" not in str(store.stats().io_paths)
