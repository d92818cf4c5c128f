"""Each block's owner stays with it on disk, and one owner's blocks can be erased from among the others."""

import errno
import shutil
from pathlib import Path

import pytest

import ucm
from tests.formats import large_pages
from tests.storage_backends.test_erasure import ODD, SECTORS, expire, in_files
from tests.support.engine import SPEC, Engine
from tests.support.faults import failing_with
from ucm.base.owners import UNKNOWN_OWNER, owner_of
from ucm.storage_backends.nvme.survey import survey

ANN, BOB = owner_of("ann"), owner_of("bob")


def save_as(engine, salt, blocks, first_token=0):
    engine.save(keys := engine.spec.keys(range(first_token, first_token + blocks * engine.spec.block_tokens), salt))
    return keys


def blocks_of(folder, owner):
    return survey(folder, lambda _: None, owner).blocks_by_model.total()


def churn(engine, pinned):
    """Until reclaim has moved the pinned blocks."""
    with engine.kv.pin(pinned):
        for number in range(1, 50):
            save_as(engine, "carol", 4, number)


@pytest.mark.parametrize("has_index", [True, False])
def test_owners_outlast_moves_and_restarts(open_store, folder, has_index):
    with open_store(disk_size="2MiB") as store:
        engine = Engine(store)
        anns, bobs = save_as(engine, "ann", 1), save_as(engine, "bob", 2)
        with engine.kv.pin(bobs):
            churn(engine, anns)
        assert store.stats().counters["disk_blocks_moved"]
    if not has_index:
        (folder / "ucm-index.mdb").unlink()
    assert [blocks_of(folder, owner) for owner in (ANN, BOB, UNKNOWN_OWNER)] == [1, 2, 0]
    assert survey(folder, lambda _: None, BOB).bytes_by_model == {SPEC.model: 2 * SPEC.block_bytes}
    engine = Engine(store := open_store(disk_size="2MiB"))
    store.clear(salt="ann")
    assert in_files(folder, engine, anns) == [] and (engine.load(anns), engine.load(bobs)) == (0, 2)


@pytest.mark.parametrize("version", [1, 2])
def test_blocks_of_older_formats_have_an_unknown_owner_also_once_moved(open_store, tmp_path, folder, version):
    shutil.unpack_archive(Path(large_pages.__file__).with_name(f"large-pages-v{version}.tar.gz"), tmp_path)
    assert blocks_of(folder, UNKNOWN_OWNER) == large_pages.BLOCKS
    with open_store(disk_size="4MiB") as store:
        engine = Engine(store, large_pages.SPEC)
        engine.kv.delete(large_pages.KEYS[1:])
        churn(engine, large_pages.KEYS[:1])
        assert store.stats().counters["disk_blocks_moved"]
    assert blocks_of(folder, UNKNOWN_OWNER) == 1
    (store := open_store(disk_size="4MiB")).clear(salt="ann")
    assert store.attach(large_pages.SPEC).lookup(large_pages.KEYS) == 0 < store.stats().blocks


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("spec", [SPEC, ODD, SECTORS], ids=lambda spec: spec.model)
def test_an_erasure_leaves_no_copy_of_one_owner_in_a_shared_segment(open_store, folder, spec, restarts):
    engine = Engine(store := open_store(host_size="4MiB", disk_size="64MiB"), spec)
    store.runtime.tiers.disk.writer.wake = lambda: None  # so that the saves gather
    before, anns, after = save_as(engine, "bob", 2), save_as(engine, "ann", 6), save_as(engine, "bob", 3, 1)
    store.flush()
    expire(engine, anns[2:])
    save_as(engine, "ann", 4), store.flush()  # so two blocks have two copies, and two have only a stale one
    if restarts:
        store.close()
        engine = Engine(store := open_store(disk_size="64MiB"), spec)
    assert in_files(folder, engine, anns) == [0, 1, 2, 3, 4, 5]
    store.clear(salt="ann")
    assert in_files(folder, engine, anns) == [] and [blocks_of(folder, owner) for owner in (ANN, BOB)] == [0, 5]
    store.close()
    engine = Engine(store := open_store(disk_size="64MiB"), spec)
    assert (engine.load(before), engine.load(anns), engine.load(after)) == (2, 0, 3)
    assert store.stats().counters["damaged_blocks"] == 0


def test_queued_blocks_of_the_owner_are_never_written_and_those_of_others_are(open_store, folder):
    engine = Engine(store := open_store(host_size="4MiB", disk_size="64MiB"))
    store.runtime.tiers.disk.writer.wake = lambda: None
    anns, bobs = save_as(engine, "ann", 3), save_as(engine, "bob", 3)
    store.clear(salt="ann"), store.flush()
    assert in_files(folder, engine, anns) == [] and blocks_of(folder, BOB) == len(bobs)


def test_a_flush_still_reports_the_failed_writes_of_others(open_store, drive):
    engine = Engine(store := open_store(disk_size="64MiB"))
    save_as(engine, "ann", 3)
    drive.before_write = failing_with(errno.EIO)
    save_as(engine, "bob", 3)
    drive.heal(), store.clear(salt="ann")
    with pytest.raises(ucm.DiskError, match="Input/output error"):
        store.flush()


@pytest.mark.parametrize(("refused", "has_left_memory"), [("ann", False), ("bob", False), ("bob", True)])
def test_a_flush_still_answers_for_the_refused_blocks_of_others(open_store, folder, refused, has_left_memory):
    engine = Engine(store := open_store(host_size=16 * SPEC.block_bytes, disk_size="1MiB"), pages=100)
    pinned = save_as(engine, "ann", 100)
    store.flush()
    with engine.kv.pin(pinned := pinned[: store.stats().tiers["disk"].blocks]):
        save_as(engine, refused, 8, first_token=1)
        store.check()  # it waits for the writer
        if has_left_memory:
            engine.load(pinned)
    store.clear(salt="ann")
    if has_left_memory:
        with pytest.raises(ucm.DiskError, match="pinned blocks fill"):
            store.flush()
    else:
        store.flush()
        assert [blocks_of(folder, owner) for owner in (ANN, BOB)] == [0, 8 * (refused == "bob")]
