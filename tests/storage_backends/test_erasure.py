"""What a delete or clear leaves in the files: nothing of what it named, and all the rest."""

import errno
import os
import shutil

import pytest

import ucm
from tests.support import seams
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import eventually, flip_bit, regions
from ucm.storage_backends.nvme import wipe

ODD = spec_with(model="odd", layers=3, kv_heads=1, head_dim=77, dtype="uint8")
SECTORS = spec_with(model="sectors", layers=2, kv_heads=4, head_dim=128)


def in_files(folder, engine, keys):
    """The positions of the blocks that have the start or the end of any page in some file."""
    content, found = b"".join(path.read_bytes() for path in folder.iterdir()), []
    for position, key in enumerate(keys):
        pages = [engine.right_page(key, layer).numpy().tobytes() for layer in range(engine.spec.layers)]
        if any(page[:16] in content or page[-16:] in content for page in pages):
            found.append(position)
    return found


def expire(engine, keys):
    engine.kv.hint(keys, ttl_s=0.001)
    eventually(lambda: not engine.kv.lookup(keys))


@pytest.mark.parametrize("has_holes", [True, False])
@pytest.mark.parametrize("spec", [SPEC, ODD, SECTORS], ids=lambda spec: spec.model)
def test_a_delete_takes_its_pages_from_between_others(open_store, folder, monkeypatch, spec, has_holes):
    if not has_holes:
        monkeypatch.setattr(wipe, "_punch_hole", lambda *_: False)
    with open_store(disk_size="64MiB") as store:
        engine = Engine(store, spec)
        engine.save(keys := engine.keys(9))
        engine.kv.delete([keys[position] for position in (0, 3, 4, 8)])
        assert in_files(folder, engine, keys) == [1, 2, 5, 6, 7]
    store = open_store(disk_size="64MiB")
    assert Engine(store, spec).lost(keys) == [0, 3, 4, 8]
    assert store.check() == store.stats().counters["damaged_blocks"] == 0


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("call", ["delete", "clear"])
def test_copies_that_left_the_tier_earlier_go_too(open_store, folder, call, restarts):
    engine, other = Engine(store := open_store(disk_size="64MiB")), Engine(store, ODD)
    keys, others = engine.keys(6), other.keys(4)
    other.save(others), engine.save(keys)
    expire(engine, keys[2:])
    engine.save(keys[:4])  # so two blocks have two copies, and two have only a stale one
    if restarts:
        store.close()
        engine, other = Engine(store := open_store(disk_size="64MiB")), Engine(store, ODD)
    assert in_files(folder, engine, keys) == [0, 1, 2, 3, 4, 5]
    engine.kv.delete(keys) if call == "delete" else store.clear(SPEC.model)
    assert in_files(folder, engine, keys) == [] and other.load(others) == 4


def test_a_small_delete_leaves_other_blocks_stale_copies_to_reclaim(open_store, folder):
    engine = Engine(open_store(disk_size="64MiB"))
    engine.save(keys := engine.keys(6))
    expire(engine, keys[2:])
    engine.kv.delete(keys[3:4])
    assert in_files(folder, engine, keys) == [0, 1, 2, 4, 5]
    engine.kv.delete(keys[5:])
    assert in_files(folder, engine, keys) == [0, 1, 2, 4]


@pytest.mark.parametrize("call", ["delete", "clear"])
def test_moved_blocks_and_reused_files_keep_nothing(open_store, folder, call):
    store = open_store(disk_size="2MiB")
    engine, other, keys, pins = Engine(store), Engine(store, ODD), [], []
    for number in range(40):
        engine.save(chain := engine.keys(4, number))
        keys += chain
        if number % 3 == 0:
            pins.append(engine.kv.pin(chain[:1]))
    generation = regions(folder)[-1].name
    others = []
    while regions(folder)[-1].name == generation:  # until one small block lies at the start of a reused file
        other.save(others := other.keys(1, len(keys) + store.stats().counters["saved_blocks"]))
    assert store.stats().counters["disk_blocks_moved"] and in_files(folder, engine, keys[-4:])
    engine.kv.delete(keys) if call == "delete" else store.clear(SPEC.model)
    assert in_files(folder, engine, keys) == []
    assert other.load(others) == 1 and other.save(more := other.keys(5, "more")) == other.load(more) == 5


def test_a_write_that_failed_halfway_leaves_nothing(open_store, folder, monkeypatch):
    def write_and_fail(*arguments):
        os.pwritev(*arguments)
        raise OSError(errno.EIO, "Input/output error")

    engine = Engine(store := open_store(disk_size="64MiB"))
    engine.save(kept := engine.keys(2, "kept"))
    with monkeypatch.context() as patch:
        seams.replace_io(patch, write=write_and_fail)
        assert engine.save(keys := engine.keys(3)) == 0
    with pytest.raises(ucm.DiskError):
        store.flush()
    assert in_files(folder, engine, keys) == [0, 1, 2]
    engine.kv.delete(keys)
    assert in_files(folder, engine, keys) == [] and engine.load(kept) == 2


def test_cells_whose_header_is_lost_go_too(open_store, folder):
    with open_store(disk_size="64MiB") as store:
        engine = Engine(store)
        engine.save(keys := engine.keys(3)), engine.save(kept := engine.keys(2, "kept"))
    flip_bit(regions(folder)[0], 0), (folder / "ucm-index.mdb").unlink()
    engine = Engine(open_store(disk_size="64MiB"))
    engine.kv.delete(keys)
    assert in_files(folder, engine, keys) == [] and engine.load(kept) == 2


def test_a_block_that_is_deleted_while_queued_is_never_written(open_store, folder):
    engine = Engine(store := open_store(host_size="4MiB", disk_size="64MiB"))
    writer, keys = store.runtime.tiers.disk.writer, engine.keys(6)
    writer.wake = lambda: None
    engine.save(keys)
    engine.kv.delete(keys[3:])
    store.flush()
    assert in_files(folder, engine, keys) == [0, 1, 2]


def test_a_kill_in_the_middle_costs_no_neighbour_and_the_next_delete_ends_the_job(open_store, folder, monkeypatch):
    images, punch = [], wipe._punch_hole

    def copy_and_punch(*arguments):
        images.append(shutil.copytree(folder, folder.with_name(f"image-{len(images)}")))
        return punch(*arguments)

    engine = Engine(open_store(disk_size="16MiB"), ODD)
    engine.save(keys := engine.keys(5))
    with monkeypatch.context() as patch:
        patch.setattr(wipe, "_punch_hole", copy_and_punch)
        engine.kv.delete(keys[2:3])
    assert len(images) == ODD.layers
    for image in images:
        engine = Engine(store := open_store(disk_path=image, disk_size="16MiB"), ODD)
        assert engine.lost(keys) == [2] and store.stats().counters["damaged_blocks"] == 0
        engine.kv.delete(keys[2:3])
        assert in_files(image, engine, keys) == [0, 1, 3, 4]
