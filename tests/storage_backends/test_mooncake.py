"""Mooncake's URLs and outages. A test in test_cluster.py runs these in a network of their own."""

import os
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

import ucm
from tests.support import own_network, servers
from tests.support.engine import Engine, spec_with
from tests.support.faults import eventually

pytestmark = pytest.mark.skipif(not own_network.is_inside(), reason="test_cluster.py runs it in a network of its own")


@pytest.fixture
def cluster(tmp_path):
    url, (node, master) = servers.mooncake(tmp_path, lent_mib=32)
    yield url, node, master
    node.kill(), master.kill()


@pytest.mark.parametrize(
    ("rest", "named"),
    [
        ("", "HOST:PORT"),
        ("user@127.0.0.1:1", "HOST:PORT"),
        ("127.0.0.1:1?protocl=rdma", "protocol"),
        ("127.0.0.1:1?protocol=udp", "udp"),
        ("127.0.0.1:1?lend=much", "lend"),
        ("127.0.0.1:1?replicas=0", "replicas"),
        ("127.0.0.1:1?metrics_port=x", "metrics_port"),
    ],
)
def test_a_wrong_url_is_named(rest, named):
    with pytest.raises(ucm.InvalidArgumentError, match=named):
        ucm.open(remote=f"mooncake://{rest}")


def test_a_master_that_is_frozen_at_the_start_is_joined_later(open_store, cluster):
    url, _, master = cluster
    with master.frozen():
        engine = Engine(store := open_store(remote=url, network_timeout_s=0.3))
        assert engine.kv.lookup(keys := engine.keys(4)) == 0 and "skipped" in str(store.stats().io_paths)
    eventually(lambda: "skipped" not in str(store.stats().io_paths))
    engine.save(keys)
    eventually(lambda: servers.succeeds(store.flush))
    assert Engine(open_store(remote=url)).load(keys) == 4


def test_a_dead_node_is_a_miss_and_a_host_can_lend_its_own_memory(open_store, cluster):
    url, node, _ = cluster
    with open_store(remote=url) as store:
        Engine(store).save(keys := Engine(store).keys(4))
    node.kill()
    assert (loader := Engine(open_store(remote=url))).load(keys) == 0
    engine = Engine(lender := open_store(remote=f"{url}&lend=32MiB&replicas=2"))

    def hits_elsewhere():
        engine.save(keys)
        return servers.succeeds(lender.flush) and loader.load(keys) == 4

    eventually(hits_elsewhere)


def test_a_flush_says_that_there_is_no_room(open_store, cluster):
    spec = spec_with(layers=1, kv_heads=64, head_dim=256, block_tokens=640)  # 40 MiB a block
    engine = Engine(store := open_store(remote=cluster[0], host_size="64MiB"), spec, pages=1)
    engine.save(engine.keys(1))
    with pytest.raises(ucm.DiskError, match="no room"):
        store.flush()


def test_an_erasure_that_cannot_list_names_the_port(open_store, cluster):
    (port,) = servers.free_ports(1)
    store = open_store(remote=f"mooncake://{urlsplit(cluster[0]).netloc}?metrics_port={port}")
    with pytest.raises(ucm.DiskError, match=f"metrics_port {port}"):
        store.clear(salt="alice")


def test_a_command_that_used_the_client_exits_cleanly(cluster, tmp_path):
    arguments = [sys.executable, "-m", "ucm", "clear", "--yes", "--remote", cluster[0]]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120, env=environment)
    assert done.returncode == 0, done.stderr
