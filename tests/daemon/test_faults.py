"""Daemons and clients that are killed, frozen or overloaded."""

import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest

import ucm
from tests.support import seams
from tests.support.cli import run_ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import damage_page, disk_usage_bytes, eventually, python_command
from tests.support.gpu import SimulatedGpu
from tests.support.models import plain_greedy, tiny_model, tokens
from tests.transfer.test_gpu_path import load_between_kernels, save_behind_compute
from ucm.connectors.hf import Runner

both_paths = pytest.mark.parametrize("transport", ["auto", "stream"])


def is_skipped(store):
    return store.runtime.sources[-1]._link.contact is None


def test_the_fastest_path_is_chosen_and_named(start_daemon, connect):
    daemon = start_daemon(listen="127.0.0.1:0", host_size="8MiB")
    assert "shared memory" in connect(daemon).stats().io_paths[daemon.address]
    assert "streaming over TCP" in connect(daemon, transport="stream").stats().io_paths[daemon.address]


@both_paths
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_lost_daemon_is_a_miss_until_it_is_back(start_daemon, connect, transport, fault):
    daemon = start_daemon(host_size="8MiB", disk_size="16MiB")
    engine = Engine(store := connect(daemon, transport=transport, network_timeout_s=0.5))
    engine.save(keys := engine.keys(20)), store.flush()
    getattr(daemon, fault)()
    assert engine.load(keys) == engine.kv.lookup(keys) == engine.save(engine.keys(3, "new")) == 0
    eventually(lambda: is_skipped(store))
    with pytest.raises(ucm.DaemonError, match="cannot flush"):
        store.flush()
    daemon.start() if fault == "kill" else daemon.thaw()
    eventually(lambda: not is_skipped(store))
    assert engine.load(keys) == 20
    eventually(lambda: store.stats().pinned_blocks == 0)


def test_an_idle_client_finds_a_restarted_daemon_and_its_old_save_is_void(start_daemon, connect):
    daemon = start_daemon(host_size="8MiB", disk_size="16MiB")
    engine = Engine(store := connect(daemon))
    engine.save(keys := engine.keys(20)), store.flush()
    old_contact, old_save = (
        store.runtime.sources[-1]._link.contact,
        engine.kv.begin_save(engine.keys(4, "old"), range(4)),
    )
    for layer in range(SPEC.layers):
        old_save.save_layer(layer)
    daemon.kill(), daemon.start()
    eventually(lambda: store.runtime.sources[-1]._link.contact not in (None, old_contact))
    assert engine.load(keys) == 20 and old_save.commit().wait() == 0


def test_a_model_answers_rightly_when_the_daemon_dies_between_lookup_and_load(start_daemon, connect, monkeypatch):
    daemon, model = start_daemon(host_size="8MiB"), tiny_model()
    runner = Runner(model, connect(daemon))
    assert [runner.generate(tokens(70), 1).reused_tokens for _ in range(2)] == [0, 64]
    load = ucm.KV.load
    monkeypatch.setattr(ucm.KV, "load", lambda *given: daemon.kill() or load(*given))
    result = runner.generate(tokens(70), 8)
    assert result.tokens == plain_greedy(model, tokens(70), 8) and result.reused_tokens == 0


def test_a_daemon_that_dies_in_the_middle_of_a_stream(start_daemon, connect, monkeypatch):
    daemon = start_daemon(host_size="64MiB")
    engine = Engine(connect(daemon, transport="stream"), spec_with(kv_heads=64))
    engine.save(keys := engine.keys(64))
    seams.before_copies(monkeypatch, lambda _: daemon.kill())
    assert engine.load(keys) == 0


@both_paths
def test_damage_on_the_daemons_disk_costs_that_block(start_daemon, connect, transport):
    daemon = start_daemon(disk_size="16MiB")
    engine = Engine(connect(daemon, transport=transport))
    engine.save(keys := engine.keys(20))
    damage_page(daemon.folder, engine.right_page(keys[7], layer=2))
    assert engine.load(keys) == engine.kv.lookup(keys) == 7 and engine.lost(keys) == [7]
    assert engine.save(keys) == engine.load(keys) == 20


@both_paths
def test_a_disk_hit_is_promoted_in_the_daemon(start_daemon, connect, transport):
    engine = Engine(store := connect(start_daemon(host_size="128KiB", disk_size="16MiB"), transport=transport))
    engine.save(keys := engine.keys(8)), engine.save(engine.keys(8, "other")), store.flush()
    assert engine.load(keys) == 8
    eventually(lambda: store.stats().counters["promoted_blocks"] == 8)


CLIENT = """
    import pytest, signal, ucm
    from tests.support import seams
    from tests.support.engine import Engine
    engine = Engine(ucm.connect(sys.argv[1]))
    engine.save(keys := engine.keys(4, "theirs"))
    def freeze_once(_):
        patch.undo()
        signal.raise_signal(signal.SIGSTOP)
    seams.before_copies(patch := pytest.MonkeyPatch(), freeze_once)
    if sys.argv[2] == "load":
        print(engine.load(keys))
    else:
        pin = engine.kv.pin(keys[:1])
        engine.save(keys := engine.keys(4, "late"))
        engine.load(keys)
"""


@pytest.mark.parametrize("doing", ["load", "save"])
def test_a_killed_client_leaks_nothing(start_daemon, connect, doing):
    store = connect(daemon := start_daemon(host_size="1MiB"))
    with subprocess.Popen(python_command(CLIENT, daemon.address, doing), stdout=subprocess.PIPE) as client:
        os.waitpid(client.pid, os.WUNTRACED)
        assert store.stats().pinned_blocks > 0
        client.kill()
    eventually(lambda: store.stats().pinned_blocks == 0)
    assert store.stats().tiers["host"].used_bytes == 4 * SPEC.block_bytes


@pytest.mark.parametrize("doing", ["load", "save"])
def test_a_client_frozen_in_a_copy_neither_reads_nor_writes_anothers_bytes(start_daemon, connect, doing):
    daemon = start_daemon(host_size=16 * SPEC.block_bytes, load_timeout_s=0.2, save_timeout_s=0.5)
    engine = Engine(store := connect(daemon))
    with subprocess.Popen(python_command(CLIENT, daemon.address, doing), stdout=subprocess.PIPE) as client:
        try:
            os.waitpid(client.pid, os.WUNTRACED)
            if doing == "load":
                eventually(lambda: store.stats().pinned_blocks == 0)  # its lease has run out
            keys = engine.keys(saved := engine.save(engine.keys(16)))
            assert saved == (16 if doing == "load" else 11)
            pin = engine.kv.pin(keys)
        finally:
            client.send_signal(signal.SIGCONT)
        assert client.stdout.read().strip() == (b"0" if doing == "load" else b"")
    assert client.returncode == 0 and engine.load(keys) == pin.count == saved


@both_paths
def test_stalled_saves_leave_room_that_others_use_without_waiting(start_daemon, connect, transport):
    spec = spec_with(kv_heads=32)  # large enough for one layer to be copied at once
    daemon = start_daemon(host_size=32 * spec.block_bytes, save_timeout_s=3600, network_timeout_s=0.2)
    stalling, other = (Engine(connect(daemon, transport=transport), spec) for _ in range(2))
    stalled = [stalling.kv.begin_save(stalling.keys(16, salt), range(16)) for salt in range(4)]
    for save in stalled:
        save.save_layer(0)
    keys = other.keys(20, "other")
    other.compute(keys, range(20))
    assert other.kv.save(keys, range(20)).wait(30) == other.load(keys) == 16
    for save in stalled:
        save.abort()
    eventually(lambda: other.save(keys) == 20)


def test_each_client_hears_that_its_saves_missed_the_remote(start_daemon, connect, tmp_path):
    daemon = start_daemon(host_size=4 * SPEC.block_bytes, remote=f"file://{tmp_path}/mount/shared")
    stores = [connect(daemon) for _ in range(3)]
    for number, store in enumerate(stores):
        engine = Engine(store)
        assert engine.save(keys := engine.keys(4, number)) == 4
    with pytest.raises(ucm.DiskError, match="mount/shared: 12 blocks are not on it"):
        stores[2].flush()
    (tmp_path / "mount").mkdir()
    for store in stores[:2]:
        with pytest.raises(ucm.DiskError, match="mount/shared: blocks were evicted"):
            store.flush()
    stores[0].flush()
    with ucm.open(remote=f"file://{tmp_path}/mount/shared") as elsewhere:
        assert Engine(elsewhere).load(keys) == 4


def test_four_ranks_overload_one_budget_and_get_only_misses(start_daemon, connect):
    daemon, hits = start_daemon(host_size="512KiB", disk_size="8MiB"), []

    def work(rank):
        store = connect(daemon, transport=["auto", "stream"][rank % 2])
        engine = Engine(store, spec_with(tp_size=4, tp_rank=rank), pages=100)
        hits.append(sum(engine.load(engine.keys(engine.save(engine.keys(100, salt)), salt)) for salt in range(6)))

    threads = [threading.Thread(target=work, args=[rank]) for rank in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(hits) == 4 and min(hits) > 0 and disk_usage_bytes(daemon.folder) <= 8 << 20


def arenas_mapped():
    return Path("/proc/self/maps").read_text().count("ucm-arena")


def test_killed_daemons_leave_no_shared_memory_and_restart_warm(start_daemon, connect):
    daemon = start_daemon(host_size="8MiB", disk_size="16MiB")
    engine = Engine(store := connect(daemon))
    engine.save(keys := engine.keys(5)), store.flush()
    mapped_at_first = arenas_mapped()
    for _ in range(10):
        daemon.kill()
        eventually(lambda: arenas_mapped() < mapped_at_first)  # or the next daemon might find no memory
        daemon.start()
        eventually(lambda: engine.load(keys) == 5)
    shared = [line for line in Path(f"/proc/{daemon.process.pid}/maps").read_text().splitlines() if " rw-s " in line]
    assert shared and all("/memfd:" in line for line in shared)  # with no name, it cannot outlive its processes


def test_sigterm_drains_and_flushes(start_daemon, connect, open_store):
    daemon = start_daemon(host_size="8MiB", disk_size="16MiB")
    engine = Engine(connect(daemon))
    engine.compute(keys := engine.keys(20), range(20))
    save = engine.kv.begin_save(keys, range(20))
    for layer in range(SPEC.layers):
        save.save_layer(layer)
    daemon.process.terminate()
    eventually(lambda: daemon.logged("draining"))
    save.commit().wait()
    assert daemon.process.wait(30) == 0 and daemon.logged("stopped")
    assert Engine(open_store(disk_path=daemon.folder, disk_size="16MiB")).load(keys) == 20


def test_a_second_daemon_is_refused_and_the_first_goes_on(start_daemon, connect, tmp_path):
    daemon, over_tcp = start_daemon(disk_size="16MiB"), start_daemon("two", listen="127.0.0.1:0", host_size="1MiB")
    same_folder = ["--listen", "127.0.0.1:0", "--disk-path", daemon.folder, "--disk-size", "2MiB"]
    for arguments in (["--listen", daemon.address], ["--listen", over_tcp.address], same_folder):
        assert "in use" in run_ucm("serve", "--host-size", "1MiB", *arguments, status=2).stderr
    (mine := tmp_path / "f").write_text("mine")
    assert "not a socket" in run_ucm("serve", "--host-size", "1MiB", "--listen", mine, status=2).stderr
    assert mine.read_text() == "mine" and Engine(connect(daemon)).save(SPEC.keys(range(32))) == 2


def test_connecting_names_what_is_wrong(tmp_path):
    with pytest.raises(ucm.DaemonError, match="cannot connect to the daemon at unix://"):
        ucm.connect(f"unix://{tmp_path}/s")
    with pytest.raises(ucm.InvalidArgumentError, match="HOST:PORT"):
        ucm.connect("nonsense")
    with pytest.raises(ucm.InvalidArgumentError, match="daemon's setting"):
        ucm.connect("127.0.0.1:1", host_size="1GiB")


@both_paths
@pytest.mark.parametrize("gpu_size", [0, 4 * SPEC.block_bytes])
def test_gpu_pages_and_a_pool_in_front_of_the_daemon(start_daemon, connect, monkeypatch, transport, gpu_size):
    gpu = SimulatedGpu(0).install(monkeypatch)
    store = connect(start_daemon(host_size="64KiB", disk_size="16MiB"), transport=transport, gpu_size=gpu_size)
    save_behind_compute(gpu, store, layered=True)
    store.clear()
    load_between_kernels(gpu, store)
    assert (store.stats().counters["loaded_blocks_gpu"] > 0) == bool(gpu_size)


def test_what_another_client_erases_leaves_the_gpu_pool(start_daemon, connect, monkeypatch):
    SimulatedGpu(0).install(monkeypatch)
    daemon = start_daemon(host_size="1MiB")
    engine, other = Engine(store := connect(daemon, gpu_size="1MiB")), connect(daemon)
    engine.save(keys := engine.keys(4))
    assert store.stats().tiers["gpu"].blocks == 4
    other.attach(SPEC).delete(keys[3:])
    eventually(lambda: engine.kv.lookup(keys) == 3)
    other.clear(SPEC.model)
    eventually(lambda: store.stats().tiers["gpu"].blocks == 0)


def test_a_flush_says_once_that_a_restart_lost_saves(start_daemon, connect):
    daemon = start_daemon(host_size="8MiB", disk_size="16MiB")
    engine = Engine(store := connect(daemon))
    engine.save(engine.keys(4))
    daemon.kill()
    eventually(lambda: is_skipped(store))
    shutil.rmtree(daemon.folder), daemon.start()
    eventually(lambda: not is_skipped(store))
    with pytest.raises(ucm.DiskError, match="lost saves"):
        store.flush()
    store.flush()


def test_a_thousand_open_saves_need_few_descriptors(start_daemon, connect):
    engine, before = Engine(connect(start_daemon(host_size="32MiB"))), len(os.listdir("/proc/self/fd"))
    saves = [engine.kv.begin_save(engine.keys(1, salt), [0]) for salt in range(1000)]
    for save in saves:
        for layer in range(SPEC.layers):
            save.save_layer(layer)
    assert len(os.listdir("/proc/self/fd")) < before + 100
    assert [save.commit().wait() for save in saves] == [1] * 1000
