"""TLS and outages, on real Valkey servers."""

import contextlib

import pytest
import valkey

from tests.support import servers
from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.rpc import make_certificate
from ucm.storage_backends.remote import open_remote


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
