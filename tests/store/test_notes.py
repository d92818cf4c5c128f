"""Notes on blocks: they last as long as their blocks, within a limit, and no erasure leaves one in a file."""

import numpy as np
import pytest

from tests.support.engine import Engine, spec_with
from ucm.base.keys import key_array
from ucm.storage_backends.nvme.notes import NOTES_NAME, NoteBatch

ON_DISK = {"host_size": "1MiB", "disk_size": "4MiB"}


def annotate(engine, keys, texts):
    family, data = engine.kv.families[0], np.frombuffer(b"".join(texts), np.uint8)
    batch = NoteBatch(family.namespace, family.stored_keys(key_array(keys)), np.array([*map(len, texts)]), data)
    return engine.kv.runtime.tiers.notes.add(batch)


def notes(engine):
    batch = engine.kv.runtime.tiers.notes.of(engine.kv.families[0].namespace)
    return [text.tobytes() for text in np.split(batch.texts, np.cumsum(batch.lengths))[:-1]]


def save_with_notes(engine, *texts):
    engine.save(keys := engine.keys(len(texts), salt=texts[0][:20]))
    assert annotate(engine, keys, texts) == len(texts)
    return keys


@pytest.mark.parametrize("sizes", [ON_DISK, {"host_size": "1MiB"}])
def test_each_stored_block_has_its_last_note(open_store, sizes):
    engine = Engine(open_store(**sizes))
    keys = save_with_notes(engine, b"one", b"two")
    assert annotate(engine, [keys[0], *engine.keys(1, "never saved")], [b"first", b"void"]) == 1
    assert notes(engine) == [b"two", b"first"]
    engine.kv.delete(keys[1:])
    assert notes(engine) == [b"first"]


def test_an_erasure_takes_just_its_own_notes_out_of_the_file(open_store, folder):
    with open_store(**ON_DISK) as store:
        keys = save_with_notes(Engine(store), b"kept at first", b"deleted")
        save_with_notes(Engine(store, spec_with(model="other")), b"cleared")
    log, engine = folder / NOTES_NAME, Engine(store := open_store(**ON_DISK))
    assert notes(engine) == [b"kept at first", b"deleted"] and log.stat().st_mode & 0o777 == 0o600
    engine.kv.delete(keys[1:])
    assert b"deleted" not in log.read_bytes() and b"cleared" in log.read_bytes()
    store.clear("other")
    assert b"cleared" not in log.read_bytes() and notes(engine) == [b"kept at first"]
    store.clear()
    assert not log.exists()


def test_a_clear_finds_the_notes_of_folders_that_were_stores_of_their_own(open_store, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        with open_store(disk_path=folder, **ON_DISK) as store:
            save_with_notes(Engine(store), folder.name.encode())
    assert len(list(tmp_path.rglob(NOTES_NAME))) == 2
    open_store(disk_path=folders, **ON_DISK).clear()
    assert not list(tmp_path.rglob(NOTES_NAME))


def test_a_torn_record_costs_only_itself(open_store, folder):
    with open_store(**ON_DISK) as store:
        for text in (b"before", b"torn"):
            save_with_notes(Engine(store), text)
    (log := folder / NOTES_NAME).write_bytes(log.read_bytes()[:-5])
    save_with_notes(engine := Engine(open_store(**ON_DISK)), b"after")
    assert notes(engine) == [b"before", b"after"]


def test_a_full_log_takes_more_once_blocks_have_been_evicted(open_store, folder):
    engine, large = Engine(store := open_store(policy="lru", **ON_DISK)), bytes(30_000)
    save_with_notes(engine, large, large)
    engine.save(keys := engine.keys(1, "later"))
    assert annotate(engine, keys, [large]) == 0 and (folder / NOTES_NAME).stat().st_size <= (4 << 20) / 64
    for salt in range(12):
        engine.save(engine.keys(32, salt))
        store.flush()
    save_with_notes(engine, b"new" * 10_000)
    assert notes(engine) == [b"new" * 10_000]
    store.configure(disk_size="1MiB")
    assert not (folder / NOTES_NAME).exists()
