"""What a flush vouches for, and what the next opening finds. A copy of a folder in use is what a kill leaves."""

import os
import shutil
import time

import pytest

import ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import damage_page, regions
from ucm.storage_backends.nvme.drive import Drive

KEYS = SPEC.keys(range(16 * 8))


def killed(folder):
    return shutil.copytree(folder, folder.with_name(f"killed-{time.monotonic_ns()}"))


@pytest.fixture
def let_pass(monkeypatch):
    """Moves the clocks of times to live, and no others."""
    skipped = []

    class Clock:
        monotonic = staticmethod(lambda: time.monotonic() + sum(skipped))
        time = staticmethod(lambda: time.time() + sum(skipped))

    monkeypatch.setattr("ucm.store.books.expiry.time", Clock)
    monkeypatch.setattr("ucm.store.disk.lives.time", Clock)
    return skipped.append


@pytest.fixture
def pinned_full(open_store):
    """A store whose disk is full of pinned blocks."""
    engine = Engine(store := open_store(host_size=16 * SPEC.block_bytes, disk_size="1MiB"), pages=100)
    engine.save(pinned := engine.keys(100, "pinned")), store.flush()
    pinned = pinned[: store.stats().tiers["disk"].blocks]
    with engine.kv.pin(pinned) as pin:
        yield store, engine, pin, pinned


def test_flush_reports_a_refused_block_that_has_left_host_memory(pinned_full):
    store, engine, pin, pinned = pinned_full
    assert engine.save(KEYS) == 8
    store.check()  # it waits for the writer
    engine.load(pinned), pin.release()
    assert engine.kv.lookup(KEYS) == 0
    with pytest.raises(ucm.DiskError, match="pinned blocks fill"):
        store.flush()
    store.flush()


def test_each_flush_answers_for_a_refused_block_until_it_is_on_disk(pinned_full, open_store, folder):
    store, engine, pin, _ = pinned_full
    assert engine.save(KEYS) == 8
    for _ in range(2):
        with pytest.raises(ucm.DiskError, match="pinned blocks fill"):
            store.flush()
    pin.release(), store.flush()
    assert Engine(open_store(disk_path=killed(folder), disk_size="1MiB")).load(KEYS) == 8


@pytest.mark.parametrize("call", ["delete", "clear"])
def test_a_refused_block_that_was_deleted_is_not_missed(pinned_full, call):
    store, engine, _, _ = pinned_full
    engine.save(KEYS), store.check()
    engine.kv.delete(KEYS) if call == "delete" else store.clear()
    store.flush()


@pytest.mark.parametrize("groups", [None, [ucm.LayerGroup([0, 1]), ucm.LayerGroup([2, 3])]], ids=["one", "two"])
def test_the_tail_of_a_chain_longer_than_the_disk_counts_as_evicted(open_store, groups):
    store = open_store(host_size=8 * SPEC.block_bytes, disk_size="1MiB")
    engine = Engine(store, spec_with(groups=groups) if groups else SPEC, pages=100)
    engine.save(keys := engine.keys(100)), store.flush()
    stats = store.stats()
    assert stats.tiers["disk"].blocks + stats.counters["evicted_blocks_disk"] == stats.counters["saved_blocks"]
    assert 20 < engine.load(keys) < 100


@pytest.mark.parametrize("way", ["host", "staging", "layer by layer", "after one layer was read", "daemon"])
def test_a_save_mends_a_block_whose_header_outlived_its_cells(open_store, folder, start_daemon, connect, way):
    with open_store(disk_size="8MiB") as store:
        (engine := Engine(store)).save(KEYS[:6])
    for position in (0, 4):
        damage_page(folder, engine.right_page(KEYS[position], layer=3))
    if way == "daemon":
        store = connect(start_daemon(disk_path=folder, disk_size="8MiB", host_size="1MiB"))
    else:
        store = open_store(disk_size="8MiB", host_size=0 if way == "staging" else "1MiB")
    engine = Engine(store)
    if way == "after one layer was read":
        assert engine.kv.load_layer(0, KEYS[:6], range(6)).wait() == 6
    if way in ("layer by layer", "daemon"):
        engine.compute(KEYS, range(8))
        save = engine.kv.begin_save(KEYS, range(8))
        for layer in range(SPEC.layers):
            save.save_layer(layer)
        assert save.commit().wait() == 8
    else:
        assert engine.save(KEYS) == 8
    store.flush()
    assert store.stats().counters["damaged_blocks"] == 2
    assert Engine(open_store(disk_path=killed(folder), disk_size="8MiB")).load(KEYS) == 8


@pytest.mark.parametrize("first", ["load", "save"])
def test_a_block_from_before_the_opening_is_read_only_once(open_store, drive, first):
    with open_store(disk_size="8MiB") as store:
        Engine(store).save(KEYS)
    engine, reads = Engine(store := open_store(disk_size="8MiB")), []
    assert getattr(engine, first)(KEYS) == 8
    drive.before_read = lambda: reads.append(1)
    assert engine.save(KEYS) == 8
    assert not reads and store.stats().counters["saved_blocks"] == 0


def test_a_time_to_live_runs_on_through_a_kill_and_each_use_renews_it(open_store, folder, let_pass):
    engine = Engine(store := open_store(host_size="1MiB", disk_size="8MiB"))
    engine.save(KEYS), engine.kv.hint(KEYS[2:], ttl_s=1000), store.flush()
    for seconds, hit in ((900, 8), (900, 8), (1100, 2)):
        folder = killed(folder)
        let_pass(seconds)
        engine = Engine(store := open_store(disk_path=folder, disk_size="8MiB"))
        assert engine.load(KEYS) == hit
        store.flush()


def test_a_block_that_is_saved_anew_has_no_old_time_to_live(open_store, let_pass):
    with open_store(disk_size="8MiB") as store:
        engine = Engine(store)
        engine.save(KEYS), engine.kv.hint(KEYS, ttl_s=1000), store.flush()
        engine.kv.delete(KEYS[4:]), engine.save(KEYS)
    let_pass(2000)
    assert Engine(open_store(disk_size="8MiB")).load(KEYS) == 8


def test_a_time_to_live_follows_a_block_that_moves_in_a_log_that_stays_small(open_store, tmp_path, let_pass):
    settings = {"disk_path": [tmp_path / "one", tmp_path / "two"], "disk_size": "3MiB"}
    with open_store(**settings) as store:
        engine, kept = Engine(store), []
        chains = [engine.keys(4, number) for number in range(50)]
        for number, chain in enumerate(chains):
            engine.save(chain), engine.kv.hint(chain, ttl_s=1000)
            if number % 3 == 0:
                kept.append(engine.kv.pin(chain[:1]))
        for _ in range(20):
            engine.kv.hint([key for chain in chains for key in chain], ttl_s=1000), store.flush()
        assert store.stats().counters["disk_blocks_moved"]
    assert sum(path.stat().st_size for path in tmp_path.glob("*/ucm-lives.log")) < 60_000
    with open_store(**settings) as store:
        assert store.stats().blocks > len(kept)
    let_pass(2000)
    assert open_store(**settings).stats().blocks == 0


def test_a_torn_end_of_the_log_costs_only_that_record(open_store, folder, let_pass):
    for keys in (KEYS[:4], KEYS[4:]):
        with open_store(disk_size="8MiB") as store:
            Engine(store).save(keys), store.attach(SPEC).hint(keys, ttl_s=1000)
        with (folder / "ucm-lives.log").open("ab") as log:
            log.write(b"torn" * 20)
    let_pass(2000)
    assert open_store(disk_size="8MiB").stats().blocks == 0


@pytest.mark.parametrize("cause", ["reclaim", "shrink", "delete"])
def test_a_kill_as_a_region_goes_is_no_damage(open_store, folder, monkeypatch, cause):
    engine, images, retire = Engine(store := open_store(disk_size="2MiB")), [], Drive.retire
    chains = [engine.keys(8, number) for number in range(10)]
    for chain in chains:
        engine.save(chain)
    store.flush()

    def retire_and_copy(*arguments):
        retire(*arguments)
        images.append(killed(folder))

    with monkeypatch.context() as patch:
        patch.setattr(Drive, "retire", retire_and_copy)
        if cause == "reclaim":
            engine.save(engine.keys(40, "more"))
        elif cause == "shrink":
            store.configure(disk_size="1MiB")
        else:
            engine.kv.delete(chains[-1][:1]), engine.kv.delete(chains[-1])
    assert images
    for image in images[:3]:
        with open_store(disk_path=image, disk_size="2MiB") as store:
            assert store.check() == store.stats().counters["damaged_blocks"] == 0


@pytest.mark.parametrize("write", ["the first", "an erasure"])
def test_a_kill_between_two_sectors_of_a_header_is_no_damage(open_store, folder, write):
    with open_store(disk_size="64MiB") as store:
        Engine(store, pages=80).save(Engine(store).keys(80))
    (folder / "ucm-index.mdb").unlink()
    with regions(folder)[0].open("r+b") as file:
        if write == "the first":
            os.pwrite(file.fileno(), bytes(4096), 4096)
        else:
            entries_at = file.read(4096).index(b'"block_tokens":16}') + 22
            os.pwrite(file.fileno(), bytes(4096 - entries_at), entries_at)
    stats = open_store(disk_size="64MiB").stats()
    assert 0 < stats.blocks < 80 and stats.counters["damaged_blocks"] == 0
