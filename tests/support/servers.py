"""Real Valkey, Mooncake and SeaweedFS servers. `.ci/run` installs them, and makes a missing one an error."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import own_network
from tests.support.faults import eventually
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.remote import Places

S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"{name} is not installed")
    return path


def free_ports(count):
    held = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in held]
    for each in held:
        each.close()
    return ports


def succeeds(call):
    try:
        return call() is not False
    except Exception:
        return False


class Server:
    def __init__(self, home, command, is_ready):
        home.mkdir()
        self._home, self._command, self._is_ready = home, list(map(str, command)), is_ready
        self.start()

    def start(self):
        with (self._home / "log").open("a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._home, stdout=log, stderr=log)
        try:
            eventually(lambda: succeeds(self._is_ready))
        except AssertionError:
            self.kill()
            raise

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()


def value_of(remote, name, most_bytes=1):
    places = Places(Mapping(most_bytes), [0], most_bytes)
    (size_bytes,) = remote.read([name], 0, places)
    return None if size_bytes is None else bytes(places.views()[0][:size_bytes])


def valkey_node(home, clustered=False):
    import valkey

    port, bus_port = free_ports(2)
    command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    command += ["--cluster-enabled", "yes", "--cluster-port", bus_port] * clustered
    command += ["--cluster-require-full-coverage", "no"]
    client = valkey.Valkey("127.0.0.1", port)
    node = Server(home, command, client.ping)
    node.port, node.bus_port, node.client = port, bus_port, client
    return node


def valkey_single(home):
    node = valkey_node(home / "node")
    return f"valkey://127.0.0.1:{node.port}", [node]


def valkey_cluster(home):
    nodes = [valkey_node(home / f"node{number}", clustered=True) for number in range(3)]
    create = [program("valkey-cli"), "--cluster", "create", *(f"127.0.0.1:{node.port}" for node in nodes)]
    subprocess.run([*create, "--cluster-yes"], check=True, capture_output=True, timeout=60)
    eventually(lambda: all(node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in nodes))
    return f"valkey+cluster://127.0.0.1:{nodes[0].port}", nodes


def mooncake(home, lent_mib=640):
    """A master, and a node that lends it memory. Only for a process that `own_network.run` has started."""
    assert own_network.is_inside()
    programs = Path(importlib.util.find_spec("mooncake").origin).parent
    port, metrics_port, node_port = free_ports(3)
    command = [programs / "mooncake_master", "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
    command += ["--metrics_host=127.0.0.1", f"--metrics_port={metrics_port}", "--client_ttl=4"]
    master = Server(home / "master", command, lambda: socket.create_connection(("127.0.0.1", port)).close())
    command = [programs / "mooncake_client", "--host=127.0.0.1", f"--port={node_port}", "--protocol=tcp"]
    command += [f"--master_server_address=127.0.0.1:{port}", "--metadata_server=P2PHANDSHAKE"]
    command += [f"--global_segment_size={lent_mib} MB"]
    node = Server(home / "node", command, lambda: socket.create_connection(("127.0.0.1", node_port)).close())
    return f"mooncake://127.0.0.1:{port}?metrics_port={metrics_port}", [node, master]


def seaweed(home):
    import boto3

    parts = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    keys = {"accessKey": "test", "secretKey": "test-secret"}
    identities = {
        "identities": [{"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}]
    }
    (home / "s3.json").write_text(json.dumps(identities))
    command = [program("weed"), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += [f"-s3.config={home}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", *(f"{flag}={port}" for flag, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    client = boto3.session.Session().client("s3", endpoint_url=endpoint)

    def is_ready():
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="cache")
        with ThreadPoolExecutor(8) as pool:  # a new server holds writes up while it adds volumes
            list(pool.map(lambda key: client.put_object(Bucket="cache", Key=str(key), Body=bytes(20_000)), range(64)))

    return f"s3://cache/kv?endpoint={endpoint}", [Server(home / "weed", command, is_ready)]


def shared_folder(home):
    return f"file://{home}/shared", []
