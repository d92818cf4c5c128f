"""Restarts, kills and damage, on real files."""

import contextlib
import errno
import os
import random
import re
import shutil
import subprocess

import pytest

import ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import damage_page, failing_with, flip_bit, python_command, regions, run_python
from ucm.storage_backends.nvme.index import SegmentIndex
from ucm.storage_backends.nvme.index_process import PREFIX_BYTES

KEYS = SPEC.keys(range(16 * 60))
SIZE = "8MiB"  # its regions hold 14 blocks each


@pytest.fixture
def filled(open_store, folder):
    with open_store(disk_size=SIZE) as store:
        engine = Engine(store)
        for end in range(5, 61, 5):
            assert engine.save(KEYS[:end]) == end
    return folder


@pytest.fixture
def lost_after_reopening(open_store):
    """Also checks that saving again repairs the store."""

    def lost():
        with open_store(disk_size=SIZE) as store:
            engine = Engine(store)
            positions = engine.lost(KEYS)
            assert engine.save(KEYS) == engine.load(KEYS) == len(KEYS)
        return positions

    return lost


def whole_blocks(folder):
    """The positions of the blocks whose pages can all be found in the files."""
    content = b"".join(path.read_bytes() for path in regions(folder))
    with ucm.open(host_size="1MiB") as store:
        last_pages = [Engine(store).right_page(key, SPEC.layers - 1) for key in KEYS]
    return {position for position, page in enumerate(last_pages) if page.numpy().tobytes() in content}


def test_a_restart_is_warm_and_reads_no_region(filled, open_store):
    store = open_store(disk_size=SIZE)
    assert store.runtime.tiers.disk.tier.drives[0].scanned_segments == 0
    assert Engine(store).load(KEYS) == 60


def test_a_process_that_forgets_to_close_still_flushes(folder, open_store):
    script = """
        import ucm
        from tests.support.engine import Engine
        engine = Engine(ucm.open(host_size="4MiB", disk_path=sys.argv[1], disk_size="8MiB"))
        engine.save(engine.keys(60))
    """
    run_python(script, folder)
    assert Engine(open_store(disk_size=SIZE)).load(KEYS) == 60


@pytest.mark.parametrize("disk_size", ["1GiB", "6MiB"], ids=["with room", "while reclaiming"])
def test_after_kill_9_every_flushed_block_hits(folder, open_store, disk_size):
    script = """
        import itertools, threading, ucm
        from tests.support.engine import Engine
        store = ucm.open(host_size="1MiB", disk_path=sys.argv[1], disk_size=sys.argv[2])
        engine, noisy, pins = Engine(store), Engine(store), []
        def churn():
            for salt in itertools.count():
                noisy.save(noisy.keys(16, ("churn", salt)))
        for salt in range(20):
            keys = engine.keys(2, (sys.argv[3], salt))
            assert engine.save(keys) == 2
            pins.append(engine.kv.pin(keys))
            store.flush()
            print(salt, flush=True)
            if salt == 0:
                threading.Thread(target=churn).start()
            for extra in range(2):
                engine.save(engine.keys(16, ("extra", salt, extra)))
    """
    for turn, flushes in enumerate([3, 12, 17]):
        with subprocess.Popen(python_command(script, folder, disk_size, turn), stdout=subprocess.PIPE) as child:
            lines = [child.stdout.readline() for _ in range(flushes)]
            child.kill()
        with open_store(disk_size=disk_size) as store:
            engine = Engine(store)
            assert [engine.load(engine.keys(2, (str(turn), int(line)))) for line in lines] == [2] * flushes
            for salt in range(40):
                engine.load(engine.keys(16, ("churn", salt)))
            assert store.check() == 0


def test_a_flipped_bit_in_a_page_costs_that_block(filled, open_store, lost_after_reopening):
    with open_store(disk_size=SIZE) as store:
        engine = Engine(store)
        damage_page(filled, engine.right_page(KEYS[21], layer=2))
        assert engine.kv.lookup(KEYS) == 60
        assert engine.load(KEYS) == engine.kv.lookup(KEYS) == 21
    assert lost_after_reopening() == [21]
    assert lost_after_reopening() == []


@pytest.mark.parametrize("keep_index", [True, False])
def test_a_flipped_bit_anywhere_costs_at_most_a_segment(filled, tmp_path, lost_after_reopening, keep_index):
    clean, chooser = shutil.copytree(filled, tmp_path / "clean"), random.Random(keep_index)
    for offset in [0, 9, 20, 40, 90, 110, 150, 300, 4096, 8200, *chooser.sample(range(200_000), 5)]:
        flip_bit(regions(filled)[chooser.randrange(3)], offset)
        if not keep_index:
            (filled / "ucm-index.mdb").unlink()
        in_a_header = offset < 120 and not keep_index
        assert len(lost_after_reopening()) <= (5 if in_a_header else 1), offset
        shutil.rmtree(filled), shutil.copytree(clean, filled)


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("keep_bytes", [-4096, 100_000, 10, None])
def test_a_cut_or_deleted_region_costs_its_own_blocks(filled, open_store, while_open, keep_bytes):
    store = open_store(disk_size=SIZE) if while_open else None
    before, path = whole_blocks(filled), regions(filled)[1]
    if keep_bytes is None:
        path.unlink()
    else:
        os.truncate(path, keep_bytes % path.stat().st_size)
    engine = Engine(store := store or open_store(disk_size=SIZE))
    assert engine.lost(KEYS) == (lost := sorted(before - whole_blocks(filled))) != []
    assert store.stats().counters["damaged_blocks"] == len(lost)
    assert engine.save(KEYS) == engine.load(KEYS) == 60
    store.close()
    store = open_store(disk_size=SIZE)
    assert Engine(store).load(KEYS) == 60 and store.stats().counters["damaged_blocks"] == 0


def test_sound_cells_in_the_wrong_place_are_a_miss(filled, lost_after_reopening):
    one, other = regions(filled)[:2]
    one.write_bytes(other.read_bytes())
    lost = sorted(set(range(60)) - whole_blocks(filled))
    assert lost_after_reopening() == lost != []


def flip_many_bits(path):
    for offset in random.Random(0).sample(range(size := path.stat().st_size), min(size, 200)):
        flip_bit(path, offset)


def zero_an_entry(content):
    return re.sub(rb'("block_tokens":16}....).{76}', lambda match: match[1] + bytes(76), content, flags=re.DOTALL)


HARM = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "an entry zeroed": lambda path: path.write_bytes(zero_an_entry(path.read_bytes())),
    "flipped": flip_many_bits,
}


@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
@pytest.mark.parametrize("name", ["ucm-index.mdb", "ucm-store.id"])
def test_a_lost_index_or_identity_costs_no_block(filled, lost_after_reopening, name, harm):
    harm(filled / name)
    assert lost_after_reopening() == []


@pytest.mark.parametrize("index", ["lost", "from before"])
@pytest.mark.parametrize("erase", ["all", "model", "keys"])
def test_no_index_brings_back_what_was_erased(open_store, folder, erase, index):
    other_spec = spec_with(model="other")
    with open_store(disk_size="64MiB") as store:
        Engine(store).save(KEYS), Engine(store, other_spec).save(others := other_spec.keys(range(64)))
    old_index = (folder / "ucm-index.mdb").read_bytes()
    with open_store(disk_size="64MiB") as store:
        store.attach(SPEC).delete(KEYS) if erase == "keys" else store.clear("test" if erase == "model" else None)
    (folder / "ucm-index.mdb").write_bytes(old_index if index == "from before" else b"")
    store = open_store(disk_size="64MiB")
    assert store.stats().blocks == Engine(store, other_spec).load(others) == (0 if erase == "all" else 4)


def test_no_index_brings_back_a_block_that_was_dropped_before_it_was_deleted(filled, open_store, drive):
    old_index = (filled / "ucm-index.mdb").read_bytes()
    with open_store(disk_size=SIZE) as store:
        drive.before_read = failing_with(errno.EIO)
        assert Engine(store).load(KEYS[:1]) == 0
        drive.heal(), store.flush()
        store.attach(SPEC).delete(KEYS[:1])
    (filled / "ucm-index.mdb").write_bytes(old_index)
    assert Engine(open_store(disk_size=SIZE)).lost(KEYS) == [0]


def test_a_block_that_only_an_old_index_listed_is_durable_once_saved_again(filled, open_store, drive):
    old_index = (filled / "ucm-index.mdb").read_bytes()
    with open_store(disk_size=SIZE) as store:
        drive.before_read = failing_with(errno.EIO)
        assert Engine(store).load(KEYS[:1]) == 0
        drive.heal()
    (filled / "ucm-index.mdb").write_bytes(old_index)
    with open_store(disk_size=SIZE) as store:
        assert Engine(store).save(KEYS[:1]) == 1
    (filled / "ucm-index.mdb").unlink()
    assert Engine(open_store(disk_size=SIZE)).lost(KEYS) == []


def test_a_delete_holds_when_an_erasure_reached_only_the_index(filled, open_store, drive):
    old_regions = {path: path.read_bytes() for path in regions(filled)}
    with open_store(disk_size=SIZE) as store:
        drive.before_read = failing_with(errno.EIO)
        assert Engine(store).load(KEYS[:1]) == 0
        drive.heal()
    for path, content in old_regions.items():
        path.write_bytes(content)
    with open_store(disk_size=SIZE) as store:
        store.attach(SPEC).delete(KEYS[:1])
    assert Engine(open_store(disk_size=SIZE)).lost(KEYS) == [0]


def test_check_finds_and_drops_damage(filled, open_store):
    engine, progress = Engine(store := open_store(disk_size=SIZE)), []
    for position in (3, 50):
        damage_page(filled, engine.right_page(KEYS[position], layer=1))
    assert store.check(progress.append) == 2 and sum(progress) >= 60 * SPEC.block_bytes
    assert store.check() == 0 and engine.kv.lookup(KEYS) == 3


def test_a_real_limit_on_file_size_is_reported_and_survived(folder):
    script = """
        import resource, signal, pytest, ucm
        from tests.support.engine import Engine
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with ucm.open(host_size="4MiB", disk_path=sys.argv[1], disk_size="64MiB") as store:
            engine = Engine(store)
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, -1))
            assert engine.save(engine.keys(9)) == 9
            with pytest.raises(ucm.DiskError, match="too large"):
                store.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            store.flush()
            print(store.stats().tiers["disk"].blocks)
    """
    assert run_python(script, folder).strip() == "9"


def test_an_index_that_outgrows_its_share_starts_afresh_and_stays_in_use(tmp_path, caplog):
    prefix, limit_bytes = bytes(PREFIX_BYTES), 96 * 1024
    with contextlib.closing(SegmentIndex(tmp_path / "ucm-index.mdb")) as index:
        for _ in range(5):
            index.put(prefix, 0, b"fits")
            index.commit(limit_bytes)
            assert list(index.records(prefix)) == [0]
            index.put(prefix, 0, b"")
            index.put(prefix, 4096, bytes(limit_bytes))
            index.commit(limit_bytes)
            assert index.records(prefix) == {}  # the delete was lost too, so the old record must not remain
    assert not caplog.records
