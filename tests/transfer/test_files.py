"""The files executor: where bytes go, what goes first, and the descriptors that it keeps."""

import errno
import os
import resource
import threading
from pathlib import Path

import pytest

import ucm
from tests.support import seams
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import damage_page, eventually, regions, run_python

LARGE = spec_with(kv_heads=16)  # pages of 32 KiB
both_layouts = pytest.mark.parametrize("spec", [SPEC, LARGE], ids=["small pages", "large pages"])


@pytest.fixture
def traffic(monkeypatch):
    """The address and size of each buffer that is read or written."""
    seen = {"read": [], "write": []}

    def noting(name, call):
        def noted(descriptor, buffers, offset):
            seen[name].extend((seams.address_of(buffer), len(buffer)) for buffer in buffers)
            return call(descriptor, buffers, offset)

        return noted

    seams.replace_io(monkeypatch, noting("read", os.preadv), noting("write", os.pwritev))
    return seen


def bytes_within(arena, buffers):
    return sum(size for address, size in buffers if 0 <= address - arena.address < arena.size_bytes)


def open_regions(folder, process="self"):
    links = [os.path.realpath(link) for link in Path(f"/proc/{process}/fd").iterdir()]
    return [link for link in links if link.startswith(f"{folder}/region-")]


def test_large_pages_are_written_from_the_arena_and_read_into_it(open_store, traffic):
    with open_store(host_size="4MiB", disk_size="256MiB") as store:
        store.records(SPEC).put("one that takes 32 bytes first", b"")
        assert Engine(store, LARGE).save(keys := LARGE.keys(range(16 * 20))) == 20
        store.flush()
        assert bytes_within(store.runtime.tiers.arena, traffic["write"]) == 20 * LARGE.block_bytes
    engine = Engine(store := open_store(host_size="4MiB", disk_size="256MiB"), LARGE)
    assert engine.load(keys) == engine.load(keys) == 20
    assert bytes_within(store.runtime.tiers.arena, traffic["read"]) == 20 * LARGE.block_bytes
    assert sum(size for _, size in traffic["read"]) == 20 * LARGE.block_bytes + LARGE.layers * 4096


@both_layouts
@pytest.mark.parametrize("host_blocks", [0, 3, 64])
def test_any_blocks_of_a_segment_load_and_stay_right(open_store, spec, host_blocks):
    with open_store(disk_size="256MiB") as store:
        Engine(store, spec).save(keys := spec.keys(range(16 * 40)))
    engine = Engine(open_store(disk_size="256MiB", host_size=host_blocks * spec.block_bytes), spec)
    for chosen in ([39], [20, 21, 22, 23, 24], [7, 3, 3, 30, 5], range(40), range(40)):
        assert engine.load([keys[at] for at in chosen]) == len(chosen)


@pytest.mark.parametrize("host_size", [0, "4MiB"])
def test_damage_to_large_pages_costs_their_blocks(open_store, folder, host_size):
    with open_store(disk_size="256MiB") as store:
        (engine := Engine(store, LARGE)).save(keys := engine.keys(8))
    damage_page(folder, engine.right_page(keys[5], layer=2))
    engine = Engine(open_store(disk_size="256MiB", host_size=host_size), LARGE)
    os.truncate(region := regions(folder)[0], region.stat().st_size - 100)
    assert engine.load(keys) == 5 and engine.lost(keys) == [5, 7]


@both_layouts
def test_a_disk_hit_through_the_daemon_is_read_once(start_daemon, connect, traffic, spec):
    daemon = start_daemon(host_size="4MiB", disk_size="256MiB")
    engine = Engine(store := connect(daemon), spec)
    engine.save(keys := engine.keys(16)), store.flush()
    daemon.kill(), daemon.start()
    engine = Engine(store := connect(daemon), spec)
    assert engine.load(keys) == 16
    eventually(lambda: store.stats().counters["promoted_blocks"] == 16)
    assert sum(size for _, size in traffic["read"]) < 1.1 * 16 * spec.block_bytes
    assert not open_regions(daemon.folder, daemon.process.pid)  # it has read no cell
    assert engine.load(keys) == store.stats().counters["loaded_blocks_disk"] == 16
    eventually(lambda: not open_regions(daemon.folder))


def test_a_load_does_not_wait_for_a_host_tier_full_of_queued_writes(open_store, drive):
    with open_store(disk_size="256MiB") as store:
        Engine(store, LARGE).save(keys := LARGE.keys(range(16 * 8)))
    engine = Engine(store := open_store(host_size=8 * LARGE.block_bytes, disk_size="256MiB"), LARGE)
    drive.before_write = drive.stall
    assert engine.save(engine.keys(8, "queued")) == 8 and drive.stalled.wait(30)
    assert engine.load(keys) == 8 and store.stats().counters["promoted_blocks"] == 0


def test_writes_keep_one_request_in_flight_while_a_load_has_any(open_store, drive):
    spec, lock, writing, most = spec_with(layers=16, kv_heads=64), threading.Lock(), [], []
    engine = Engine(store := open_store(host_size="32MiB", disk_size="1GiB"), spec, pages=8)
    reader = Engine(store)
    reader.save(keys := reader.keys(1)), store.flush()

    def slow_write():
        if "drive" not in threading.current_thread().name:  # a header's one sector goes past the queue
            return
        with lock:
            writing.append(1), most.append(len(writing))
        threading.Event().wait(0.02)
        writing.pop()

    def most_in_flight(salt):
        most.clear()
        engine.kv.save(engine.keys(8, salt), range(8)).wait(), store.flush()
        return max(most)

    drive.before_write, drive.before_read = slow_write, drive.stall
    assert most_in_flight("alone") > 1
    with store.runtime.tiers.lock:
        store.runtime.tiers.memory[2].drop(store.runtime.tiers.index.stored_rows())
    load = reader.kv.load(keys, [0])
    assert drive.stalled.wait(30) and most_in_flight("beside a load") == 1
    drive.heal()
    assert load.wait() == 1


@pytest.mark.parametrize(("lookahead", "reads"), [(0, 1), (2, 3), (64, 16)])
def test_reads_run_a_bounded_way_ahead(open_store, drive, lookahead, reads):
    spec, started = spec_with(layers=24), []
    engine = Engine(open_store(disk_size="256MiB", lookahead_layers=lookahead), spec)
    engine.save(keys := engine.keys(32))
    drive.before_read = lambda: (started.append(1), drive.stall())
    load = engine.kv.load(keys[:1], [0])  # one block of many, so each layer is a read of its own
    eventually(lambda: len(started) >= reads)
    threading.Event().wait(0.1)
    assert len(started) == reads
    drive.heal()
    assert load.wait() == 1 and engine.holds(keys[:1], [0])


def test_a_later_layer_does_not_stand_in_for_an_earlier_one(open_store, monkeypatch):
    engine = Engine(store := open_store(disk_size="256MiB", load_timeout_s=0.2))
    engine.save(keys := engine.keys(32))
    resumed = threading.Event()

    def read(descriptor, buffers, offset):
        if offset < 16384:
            resumed.wait(60)
        return os.preadv(descriptor, buffers, offset)

    seams.replace_io(monkeypatch, read)
    assert engine.kv.load(keys[:1], [0]).wait_layer(2) == 0
    resumed.set()
    eventually(lambda: store.stats().counters["load_timeouts"] == 1)


def test_a_descriptor_outlasts_loads_and_a_rename_but_not_its_region(open_store, folder):
    engine = Engine(store := open_store(disk_size="16MiB"))
    engine.save(keys := engine.keys(8))
    assert engine.load(keys) == 8 and open_regions(folder) == [str(before := regions(folder)[0])]
    engine.kv.delete(keys[-1:])
    assert engine.load(keys) == 7 and open_regions(folder) == [str(regions(folder)[0])] != [str(before)]
    store.clear()
    assert not open_regions(folder)


def test_regions_take_at_most_a_quarter_of_the_descriptors(folder):
    script = f"""
        import os, resource, ucm
        from tests.support.engine import Engine
        resource.setrlimit({resource.RLIMIT_NOFILE}, (48, 48))
        engine = Engine(store := ucm.open(disk_path=sys.argv[1], disk_size="8MiB"))
        assert all(engine.save(engine.keys(15, salt)) == 15 for salt in range(25))
        assert all(engine.load(engine.keys(15, salt)) == 15 for salt in range(25))
        print(sum("region-" in os.path.realpath(f"/proc/self/fd/{{name}}") for name in os.listdir("/proc/self/fd")))
    """
    assert 0 < int(run_python(script, folder)) <= 12 < len(regions(folder))


def test_regions_are_reused_where_the_file_system_has_no_fallocate(open_store, monkeypatch):
    def as_glibc_imitates_it(descriptor, offset, length):
        if os.fstat(descriptor).st_size:
            os.pread(descriptor, 1, 0)
        os.ftruncate(descriptor, max(length, os.fstat(descriptor).st_size))

    monkeypatch.setattr(os, "posix_fallocate", as_glibc_imitates_it)
    engine = Engine(store := open_store(disk_size="2MiB"))
    assert all(engine.save(engine.keys(16, salt)) == 16 for salt in range(30))
    store.flush()
    assert store.stats().counters["disk_write_errors"] == 0


def test_a_write_that_falls_short_is_an_error(open_store, monkeypatch):
    engine = Engine(store := open_store(host_size="1MiB", disk_size="16MiB"))
    seams.replace_io(monkeypatch, write=lambda *_: 0)
    engine.save(engine.keys(4))
    with pytest.raises(ucm.DiskError, match=os.strerror(errno.EIO)):
        store.flush()
