"""TLS and outages, on real Valkey servers."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import valkey

import ucm
from tests.support import servers
from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.rpc import make_certificate
from ucm.base.keys import key_array
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.remote import ROOT, Places, open_remote
from ucm.store.remote.values import Format


@pytest.mark.parametrize("scheme", ["valkeys", "rediss", "valkeys+cluster"])
def test_tls_refuses_a_trusted_certificate_for_another_host(tmp_path, scheme):
    cert, key = make_certificate(tmp_path, "node")  # for 127.0.0.1 alone
    port, bus_port = servers.free_ports(2)
    command = [servers.program("valkey-server"), "--bind", "127.0.0.1", "127.0.0.2", "--port", 0, "--tls-port", port]
    command += ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no", "--save", ""]
    command += ["--cluster-enabled", "yes", "--cluster-port", bus_port]
    client = valkey.Valkey("127.0.0.1", port, ssl=True, ssl_ca_certs=str(cert))
    node = servers.Server(tmp_path / "node", command, client.ping)

    def ping(host, options=""):
        url = f"{scheme}://{host}:{port}?ssl_ca_certs={cert}{options}"
        with contextlib.closing(open_remote(url, 30, 60)) as remote:
            remote.ping()

    try:
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        ping("127.0.0.1")
        with pytest.raises(Exception, match="mismatch"):
            ping("127.0.0.2")
        ping("127.0.0.2", "&ssl_check_hostname=false")
        ping("127.0.0.2", "&ssl_cert_reqs=none")
    finally:
        node.kill()


def test_a_cluster_is_used_again_after_all_its_nodes_were_down(tmp_path, open_store, caplog):
    caplog.set_level("DEBUG", "ucm.store.remote.guard")
    url, nodes = servers.valkey_cluster(tmp_path)
    try:
        engine = Engine(store := open_store(remote=url))
        assert engine.kv.lookup(keys := engine.keys(12)) == 0 and store.stats().io_paths[url] == "in use"
        for node in nodes:
            node.kill()
        assert engine.kv.lookup(keys) == 0
        eventually(lambda: caplog.text.count("is still down") >= 4)
        for node in nodes:
            node.start()
        eventually(lambda: all(node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
        with open_store(remote=url) as other:
            Engine(other).save(keys)
        eventually(lambda: engine.kv.lookup(keys) == 12)
        assert engine.load(keys) == 12
    finally:
        for node in nodes:
            node.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    url, nodes = servers.valkey_cluster(tmp_path_factory.mktemp("cluster"))
    yield url, nodes
    for node in nodes:
        node.kill()


@pytest.mark.parametrize("size_bytes", [100_000, 700_000])
def test_a_long_read_puts_each_reply_in_its_own_place(cluster, size_bytes):
    """The client is told to ping before almost every command."""
    chance = random.Random(size_bytes)
    values = {f"long/{number}": chance.randbytes(chance.choice([50, size_bytes + 7])) for number in range(60)}
    names = chance.sample([*values, "long/absent", "long/gone"], 62)
    places = Places(Mapping(62 * size_bytes), range(0, 62 * size_bytes, size_bytes), size_bytes)
    with contextlib.closing(open_remote(f"{cluster[0]}?health_check_interval=1", 30, 60)) as remote:
        remote.put(list(values), [memoryview(value) for value in values.values()])
        with mock.patch("valkey.connection.time", itertools.count(1 << 40, 2).__next__):
            sizes = remote.read(names, 7, places)
        remote.delete(names)
    came = {name: bytes(view[:size]) for name, view, size in zip(names, places.views(), sizes, strict=True) if size}
    assert came == {name: value[7:] for name, value in values.items()} and sizes.count(None) == 2


def held_by(node, engine, keys):
    family, names = engine.kv.families[0], {name.decode() for name in node.client.scan_iter()}
    all_names = Format(ROOT).names_of(family, family.stored_keys(key_array(keys)))
    return [position for position, name in enumerate(all_names) if name in names]


@contextlib.contextmanager
def dead(node):
    node.client.save(), node.kill()
    try:
        yield
    finally:
        node.start()


@pytest.mark.parametrize(("outage", "number"), [(dead, 0), (servers.Server.frozen, 1)], ids=["dead", "frozen"])
def test_a_node_that_is_out_costs_only_its_own_keys(open_store, cluster, outage, number):
    url, nodes = cluster
    engine = Engine(store := open_store(remote=url, host_size="4MiB"))
    store.clear()
    engine.save(keys := engine.keys(24, "alice"))
    store.flush()
    its_own, loader = held_by(nodes[number], engine, keys), Engine(other := open_store(remote=url))
    assert 0 < len(its_own) < 24 and loader.kv.lookup(keys) == 24
    with outage(nodes[number]):
        assert loader.kv.lookup(keys) == its_own[0] and loader.lost(keys) == its_own
        assert other.stats().io_paths[url].startswith(f"in use, but the node 127.0.0.1:{nodes[number].port} is skipped")
        engine.save(later := engine.keys(24, "bob"))
        with pytest.raises(ucm.DiskError, match=f"blocks are not on it .*:{nodes[number].port} "):
            store.flush()
        unsent = loader.lost(later)
        assert len(unsent) == store.stats().counters["remote_blocks_dropped"]
        with pytest.raises(ucm.DiskError, match=f":{nodes[number].port} "):
            other.clear(salt="alice")
        assert not any(held_by(node, engine, keys) for node in nodes if node is not nodes[number])
    eventually(lambda: servers.succeeds(store.flush))
    assert held_by(nodes[number], engine, later) == unsent
    assert other.clear(salt="alice") == len(its_own)
    assert Engine(open_store(remote=url)).load(later) == 24


def test_a_slot_that_moves_is_followed(open_store, cluster):
    url, (source, target, _) = cluster
    with open_store(remote=url) as store:
        store.clear()
        Engine(store).save(keys := Engine(store).keys(12))
    early, late = (Engine(open_store(remote=url)) for _ in range(2))
    assert early.kv.lookup(keys) == late.kv.lookup(keys) == 12
    name = source.client.keys()[0]
    slot = source.client.execute_command("CLUSTER", "KEYSLOT", name)
    source_id, target_id = (node.client.execute_command("CLUSTER", "MYID") for node in (source, target))
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source.client.migrate("127.0.0.1", target.port, name, 0, 30_000)
    assert early.load(keys) == 12
    for node in cluster[1][::-1]:
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert late.load(keys) == 12


def test_a_replica_that_takes_over_is_found_and_a_cluster_that_stops_says_why(open_store, tmp_path, caplog):
    url, nodes = servers.valkey_cluster(tmp_path)
    nodes.append(replica := servers.valkey_node(tmp_path / "replica", clustered=True))
    try:
        for node in nodes:
            node.client.config_set("cluster-node-timeout", 1000, "repl-diskless-sync-delay", 0)
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", replica.port, replica.bus_port)
        primary = nodes[0].client.execute_command("CLUSTER", "MYID")
        eventually(lambda: servers.succeeds(lambda: replica.client.execute_command("CLUSTER", "REPLICATE", primary)))
        engine = Engine(store := open_store(remote=url))
        with open_store(remote=url) as other:
            Engine(other).save(keys := engine.keys(12))
        assert engine.kv.lookup(keys) == 12
        eventually(lambda: replica.client.dbsize() == nodes[0].client.dbsize() > 0)
        eventually(lambda: all(node.client.execute_command("CLUSTER", "REPLICAS", primary) for node in nodes))
        nodes[0].kill()
        eventually(lambda: engine.kv.lookup(keys) == 12 and store.stats().io_paths[url] == "in use")
        for node in nodes[1:]:
            node.client.config_set("cluster-require-full-coverage", "yes")
        nodes[1].kill()
        eventually(lambda: engine.kv.lookup(keys) == 0 and "cluster-require-full-coverage no" in caplog.text)
    finally:
        for node in nodes:
            node.kill()
