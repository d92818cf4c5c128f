"""Tiers that hosts share, on real servers. Two stores stand for two hosts."""

import contextlib
import os
import threading
import time

import pytest

import ucm
from tests.support import own_network, servers
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import eventually
from ucm.base.cipher import read_cipher
from ucm.storage_backends.remote import ROOT, open_remote
from ucm.store.remote.values import Format, formats_of, prefix_of

KINDS = ["mooncake"] if own_network.is_inside() else ["shared_folder", "valkey_single", "valkey_cluster", "seaweed"]
LARGE = spec_with(layers=16, kv_heads=8, head_dim=128)  # 1 MiB a block


@pytest.fixture(scope="module", params=KINDS)
def running(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.S3_ENVIRONMENT.items():
            patch.setenv(name, value)
        url, nodes = getattr(servers, request.param)(tmp_path_factory.mktemp("remote"))
        yield url, nodes
        for node in nodes:
            node.kill()


@pytest.fixture
def url(running):
    with ucm.open(remote=running[0]) as store:
        store.clear()
    return running[0]


def test_mooncake_in_a_network_of_its_own():
    """Its client takes a second to close, so this leaves out the tests that do not depend on the kind of remote."""
    if not own_network.is_possible():
        pytest.skip("unshare cannot make a network namespace here")
    files = __file__, os.path.join(os.path.dirname(__file__), "../storage_backends/test_mooncake.py")
    chosen = "test_mooncake.py or erasure or tenants or (large_blocks and False) or server_that_dies"
    done = own_network.run("-m", "pytest", "-q", "-k", chosen, *files, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


@pytest.mark.parametrize("tiers", [{}, {"host_size": "256KiB"}, {"disk_size": "16MiB"}], ids=str)
def test_what_one_host_saves_another_hits(open_store, url, tiers):
    prefill = Engine(first := open_store(remote=url, **tiers), pages=200)
    assert prefill.save(keys := prefill.keys(200)) == 200
    first.flush()
    decode = Engine(second := open_store(remote=url, host_size="8MiB"), pages=201)
    assert decode.kv.lookup(prefill.keys(201)) == decode.load(prefill.keys(201)) == decode.load(keys) == 200
    counters = second.stats().counters
    assert counters["loaded_blocks_remote"] == counters["loaded_blocks_host"] == 200


def test_daemons_and_embedded_stores_share_a_remote(open_store, start_daemon, connect, url):
    saver = Engine(store := connect(start_daemon("one", host_size="8MiB", remote=url)))
    saver.save(keys := saver.keys(20)), store.flush()
    assert Engine(open_store(remote=url)).load(keys) == 20
    loader = Engine(other := connect(start_daemon("two", host_size="8MiB", remote=url)))
    assert loader.kv.lookup(keys) == loader.load(keys) == loader.load(keys) == 20
    assert other.stats().counters["loaded_blocks_remote"] == 20


def test_a_local_head_goes_on_in_the_remote_and_one_layer_loads_alone(open_store, url):
    with open_store(remote=url) as store:
        Engine(store).save(keys := SPEC.keys(range(160)))
    engine = Engine(open_store(remote=url, host_size="8MiB"))
    assert engine.kv.prefetch(keys[:4]).wait() == 4
    assert engine.kv.load_layer(2, keys[::-1], range(10)).wait() == 10 and engine.holds(keys[::-1], range(10), [2])
    assert engine.load(keys) == 10


@pytest.mark.parametrize("harm", ["flipped", "cut", "another block's", "evicted"])
def test_a_bad_value_is_a_miss_that_a_save_repairs(open_store, url, harm):
    with open_store(remote=url) as store:
        (engine := Engine(store)).save(keys := engine.keys(8))
    family, remote = engine.kv.families[0], open_remote(url, 5, 60)
    names = Format(ROOT).names_of(family, family.stored_keys(ucm.base.keys.key_array(keys)))
    value, other = (servers.value_of(remote, name, Format(ROOT).value_bytes(family)) for name in names[5:7])
    bad = {"flipped": value[:-99] + bytes([value[-99] ^ 1]) + value[-98:], "cut": value[:-1], "another block's": other}
    remote.delete(names[5:6])
    if harm in bad:
        remote.put(names[5:6], [memoryview(bad[harm])])
    remote.close()
    engine = Engine(store := open_store(remote=url))
    assert engine.load(keys) == engine.kv.lookup(keys) == 5
    engine.save(keys), store.flush()
    assert Engine(open_store(remote=url)).load(keys) == 8


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_large_blocks_load_in_parts_and_one_that_is_cut_is_dropped(open_store, url, tmp_path, is_encrypted):
    (key_file := tmp_path / "key").write_text("ab" * 32)
    settings = {"remote": url, "encryption_key_file": str(key_file) * is_encrypted}
    with open_store(**settings) as store:
        (engine := Engine(store, LARGE, pages=3)).save(keys := engine.keys(3))
    assert Engine(open_store(**settings), LARGE, pages=3).load(keys) == 3
    engine = Engine(store := open_store(**settings), LARGE, pages=3)
    twice = [keys[1], keys[0], keys[1]]
    assert engine.kv.load_layer(11, twice, range(3)).wait() == 3 and engine.holds(twice, range(3), [11])
    family, form = engine.kv.families[0], formats_of(read_cipher(settings["encryption_key_file"]))[0]
    names = form.names_of(family, family.stored_keys(ucm.base.keys.key_array(keys[2:])))
    with contextlib.closing(open_remote(url, 5, 60)) as remote:
        head = servers.value_of(remote, names[0], form.span_of(family, range(8, 16)).start)
        remote.delete(names), remote.put(names, [memoryview(head)])
    assert engine.kv.load_layer(15, keys, range(3)).wait() == engine.kv.lookup(keys) == engine.load(keys) == 2
    assert store.stats().counters["damaged_blocks"] == 1


def test_an_erasure_takes_one_owners_values_whoever_wrote_them_with_whatever_key(open_store, url, tmp_path):
    (key_file := tmp_path / "key").write_text("ab" * 32)
    saved = []
    for key in ("", str(key_file)):
        loader = Engine(open_store(remote=url, encryption_key_file=key))
        with open_store(remote=url, encryption_key_file=key) as store:
            for salt in ("alice", "bob", None):
                Engine(store).save(keys := loader.keys(3, salt))
                saved.append((loader, keys))
    engine, keys = saved[0]
    engine.kv.delete(keys[:1])  # as if the remote had evicted it
    assert open_store(remote=url).clear("another model", salt="alice") == 0
    assert open_store(remote=url).clear(salt="alice") == 5
    assert [engine.lost(keys) for engine, keys in saved] == [[0, 1, 2], [], []] * 2
    assert open_store(remote=url).clear() == 12


def test_clear_and_delete_reach_the_remote(open_store, url):
    store, other_spec = open_store(remote=url), spec_with(model="other*")
    Engine(store).save(keys := SPEC.keys(range(64))), Engine(store, other_spec).save(other_spec.keys(range(64)))
    assert store.clear("other*") == 4
    store.attach(SPEC).delete(keys[3:])
    elsewhere = open_store(remote=url)
    assert elsewhere.attach(SPEC).lookup(keys) == 3
    assert elsewhere.attach(other_spec).lookup(other_spec.keys(range(64))) == 0


def test_a_clear_takes_the_tenants_and_the_model_that_it_names(open_store, url):
    remote, store = open_remote(url, 5, 60), open_store(remote=url)
    owners = [(tenant, model) for tenant in ("", "a", "b") for model in ("m", "n")]
    names = [prefix_of(ROOT, *owner) + "00/00" for owner in owners]
    remote.put(names, [memoryview(b"value")] * len(names))
    for model, tenant in [("m", "a"), ("n", None), (None, "b"), (None, None)]:
        left = [owner for owner in owners if tenant not in (None, owner[0]) or model not in (None, owner[1])]
        assert store.runtime.clear(model, tenant) == len(owners) - len(left)
        assert sum(remote.contains(names)) == len(owners := left)
    remote.close()


def test_a_server_that_dies_under_load_costs_only_hits(open_store, running, url):
    if not running[1]:
        pytest.skip("a folder has no server to kill")
    store, stop, counts = open_store(remote=url, host_size="512KiB"), threading.Event(), []

    def work():
        engine, salt = Engine(store), 0
        while not stop.is_set():
            counts.append(engine.save(engine.keys(12, salt := salt + 1)))
            engine.load(engine.keys(12, salt // 2))
        counts.append(12)

    (worker := threading.Thread(target=work)).start()
    eventually(lambda: store.stats().counters["loaded_blocks_remote"] > 0)
    running[1][-1].kill()
    eventually(lambda: store.stats().counters["remote_blocks_dropped"] > 100)
    assert worker.is_alive() and "skipped" in str(store.stats().io_paths)
    stop.set(), worker.join()
    with pytest.raises(ucm.DiskError, match=r"cannot flush to \S+://"):
        store.flush()
    assert set(counts) == {12} and store.stats().pinned_blocks == 0
    running[1][-1].start()
    engine, elsewhere = Engine(store), Engine(open_store(remote=url))

    def hits_elsewhere():
        engine.save(keys := engine.keys(12, time.time()))
        return servers.succeeds(store.flush) and elsewhere.load(keys) == 12

    eventually(hits_elsewhere)


def test_a_shared_folder_is_private_and_forgets_old_blocks(open_store, tmp_path):
    with open_store(remote=f"file://{tmp_path}/shared") as store:
        Engine(store).save(old := SPEC.keys(range(32)))
    (mine := tmp_path / "shared/mine.txt").touch(0o600)
    for path in (tmp_path / "shared").rglob("*"):
        assert path.stat().st_mode & 0o077 == 0
        os.utime(path, (0, 0))
    engine = Engine(open_store(remote=f"file://{tmp_path}/shared"))
    engine.save(engine.keys(1, "new"))
    eventually(lambda: engine.kv.lookup(old) == 0)
    assert mine.exists()


@pytest.mark.parametrize(
    "url", ["http://h", "valkey://", "s3://user:hunter2@bucket", "s3://b?endpiont=x", "file://rel"]
)
def test_a_bad_url_is_named_without_its_password(url, folder, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(ucm.InvalidArgumentError, match="cannot use the remote") as raised:
        ucm.open(remote=url, disk_path=folder, disk_size="8MiB")
    assert "hunter2" not in str(raised.value) and not folder.exists()


@pytest.fixture
def node(tmp_path):
    node = servers.valkey_node(tmp_path / "node")
    yield node
    node.kill()


def test_a_full_valkey_is_still_read_and_gets_the_blocks_on_a_later_flush(open_store, node):
    with open_store(remote=(url := f"valkey://127.0.0.1:{node.port}")) as store:
        Engine(store).save(keys := SPEC.keys(range(64)))
    node.client.config_set("maxmemory", 1)
    engine = Engine(store := open_store(remote=url))
    engine.save(later := engine.keys(4, "later"))
    for _ in range(2):
        with pytest.raises(ucm.DiskError, match=f"{url}: 4 blocks are not on it .*maxmemory"):
            store.flush()
    assert store.stats().counters["remote_blocks_dropped"] == 4 and engine.load(keys) == 4
    node.client.config_set("maxmemory", 0)
    store.flush()
    assert Engine(open_store(remote=url)).load(later) == 4


def test_a_frozen_valkey_is_skipped_long_before_the_loads_deadline(open_store, node):
    store = open_store(remote=f"valkey://127.0.0.1:{node.port}", network_timeout_s=0.3, load_timeout_s=1000)
    engine = Engine(store)
    engine.save(keys := engine.keys(4)), store.flush()
    node.client.client_pause(1_000_000)
    assert engine.load(engine.keys(4, "other")) == 0
    with pytest.raises(ucm.DiskError, match="no answer"):
        engine.kv.delete(keys)
    assert engine.kv.lookup(keys) == 0
