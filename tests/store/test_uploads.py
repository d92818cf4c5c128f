"""A remote that is slow or away, beside this host's own tiers."""

import threading

import pytest

import ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import eventually
from ucm.storage_backends.remote.shared_folder import SharedFolder

PATIENT = {"save_timeout_s": 3600}


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/slow"


@pytest.fixture
def link(monkeypatch, open_store):
    """Writes to the slow remote wait until it is set. Pings do not."""
    is_open, put = threading.Event(), SharedFolder.put

    def slow_put(remote, *arguments):
        if remote._root.name == "slow":
            is_open.wait(60)
        put(remote, *arguments)

    monkeypatch.setattr(SharedFolder, "put", slow_put)
    yield is_open
    is_open.set()


@pytest.mark.parametrize("kv_heads", [2, 16])
@pytest.mark.parametrize("host_blocks", [0, 8])
def test_saves_pass_a_stuck_remote_which_catches_up_from_the_disk(open_store, url, link, host_blocks, kv_heads):
    spec = spec_with(kv_heads=kv_heads)
    sizes = {"host_size": host_blocks * spec.block_bytes, "staging_size": 8 * spec.block_bytes, "disk_size": "64MiB"}
    engine = Engine(store := open_store(remote=url, **sizes, **PATIENT), spec)
    chains = [engine.keys(4, salt) for salt in range(12)]
    assert [engine.save(keys) for keys in chains] == [4] * 12
    assert store.stats().counters["remote_bytes_written"] == 0
    link.set(), store.flush()
    elsewhere = Engine(open_store(remote=url), spec)
    assert [elsewhere.load(keys) for keys in chains] == [4] * 12


def test_a_flush_names_only_the_remote_that_fell_behind_the_host_tier(open_store, url, link, tmp_path):
    store = open_store(remote=[url, fast := f"file://{tmp_path}/fast"], host_size=8 * SPEC.block_bytes, **PATIENT)
    engine, elsewhere = Engine(store), Engine(open_store(remote=fast))
    for salt in range(12):
        assert engine.save(keys := engine.keys(4, salt)) == 4
        eventually(lambda keys=keys: elsewhere.kv.lookup(keys) == 4)
    link.set()
    with pytest.raises(ucm.DiskError, match=f"^cannot flush to {url}: blocks were evicted[^;]*$"):
        store.flush()
    store.flush()


@pytest.mark.parametrize("erase", ["delete", "clear", "owner"])
def test_what_is_deleted_on_its_way_never_arrives(open_store, url, link, erase):
    engine = Engine(store := open_store(remote=url, host_size="4MiB", **PATIENT))
    chains = [SPEC.keys(range(first, first + 32), "alice") for first in range(8)]
    for keys in (*chains, others := engine.keys(3, "bob")):
        engine.save(keys)
    threading.Timer(0.1, link.set).start()
    if erase == "clear":
        store.clear()
    elif erase == "owner":
        store.clear(salt="alice")
    else:
        engine.kv.delete([key for keys in chains for key in keys])
    store.flush()
    elsewhere = Engine(open_store(remote=url))
    assert not any(elsewhere.kv.lookup([key]) for keys in chains for key in keys)
    assert elsewhere.load(others) == (0 if erase == "clear" else 3)


def test_an_erasure_waits_for_an_upload_that_was_given_up(open_store, url, link):
    engine = Engine(store := open_store(remote=url, host_size="4MiB", save_timeout_s=0.3))
    engine.save(keys := engine.keys(3, "alice"))
    eventually(lambda: store.stats().counters["remote_blocks_dropped"] == 3)
    (opening := threading.Timer(0.2, link.set)).start()
    assert store.clear(salt="alice") == 3
    opening.join(), store.flush()
    assert Engine(open_store(remote=url)).lost(keys) == [0, 1, 2]


def test_a_save_of_blocks_that_are_only_on_disk_uploads_them(open_store, url):
    with open_store(disk_size="8MiB") as store:
        Engine(store).save(keys := SPEC.keys(range(64)))
    store = open_store(disk_size="8MiB", remote=url)
    Engine(store).save(keys), store.flush()
    assert Engine(open_store(remote=url)).load(keys) == 4


def test_records_are_replaced_in_the_remote_and_fail_while_it_is_away(open_store, tmp_path):
    (mount := tmp_path / "mount").mkdir()
    store = open_store(remote=(url := f"file://{mount}/shared"), host_size="1MiB")
    records = store.records(SPEC)
    assert records.put("key", bytes(50_000)) and records.put("key", b"new")
    store.flush()
    assert open_store(remote=url).records(SPEC).get("key") == b"new"
    assert sum(path.is_file() for path in mount.rglob("*")) == 2
    mount.rename(tmp_path / "unmounted")
    for _ in range(2):  # the second finds no value
        with pytest.raises(ucm.DiskError, match=f"cannot delete from {url}"):
            records.delete("key")
