"""The files in examples/deploy, under the validators of Kubernetes and systemd, and against the real daemon."""

import json
import os
import shutil
import subprocess
import sysconfig

import pytest
import yaml

from tests.support.cli import run_ucm
from tests.support.engine import Engine
from tests.support.faults import ROOT
from tests.support.servers import Server, free_ports, program
from ucm.base.settings import read_settings
from ucm.connectors.options import Options

DEPLOY = ROOT / "examples/deploy"
MANIFESTS = [DEPLOY / "kubernetes.yaml", DEPLOY / "kubernetes-vllm.yaml"]
DAEMON_POD, ENGINE_POD = (yaml.safe_load(path.read_text())["spec"]["template"]["spec"] for path in MANIFESTS)
(DAEMON,), (ENGINE,) = DAEMON_POD["containers"], ENGINE_POD["containers"]


def host_folders(pod, container):
    """The node's folders that a container sees, by where it sees them."""
    volumes = {volume["name"]: volume.get("hostPath") for volume in pod["volumes"]}
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"] if volumes[mount["name"]]}


@pytest.fixture
def kubectl(tmp_path, request):
    """Asks a real API server, which has no nodes and so runs nothing."""
    store_port, peer_port, api_port = free_ports(3)
    store_url, peer_url = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    etcd = [program("etcd"), "--listen-client-urls", store_url, "--advertise-client-urls", store_url]
    etcd += ["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]
    etcd += ["--initial-cluster", f"default={peer_url}"]
    request.addfinalizer(Server(tmp_path / "etcd", etcd, is_ready=lambda: True).kill)

    key, tokens = tmp_path / "key.pem", tmp_path / "tokens.csv"
    subprocess.run([program("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    tokens.write_text("test-token,test,test,system:masters\n")
    api = [program("kube-apiserver"), "--etcd-servers", store_url, "--cert-dir", tmp_path, "--token-auth-file", tokens]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += ["--secure-port", api_port, "--service-account-issuer=https://127.0.0.1"]
    api += ["--service-account-key-file", key, "--service-account-signing-key-file", key]
    client = [program("kubectl"), f"--server=https://127.0.0.1:{api_port}", "--token=test-token"]
    client += ["--certificate-authority", tmp_path / "apiserver.crt"]

    def ask(*arguments, text=""):
        return subprocess.run([*client, *arguments], input=text, capture_output=True, text=True, env={"HOME": tmp_path})

    server = Server(tmp_path / "api", api, is_ready=lambda: ask("get", "--raw=/readyz").returncode == 0)
    request.addfinalizer(server.kill)
    return ask


def test_kubernetes_accepts_the_manifests(kubectl):
    create = "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"
    manifests = "---\n".join(path.read_text() for path in MANIFESTS)
    done = kubectl(*create, text=manifests)
    assert done.returncode == 0 and done.stdout.count("created") == 2, done.stderr
    assert "unknown field" in kubectl(*create, text=manifests.replace("hostPath", "hostpath")).stderr


def test_the_engines_pod_meets_the_daemon_as_its_user(monkeypatch):
    config = json.loads(ENGINE["args"][-1])
    address = Options.read(config["kv_connector_extra_config"], ()).address
    for variable in DAEMON["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    settings = read_settings({})

    assert address == settings.listen
    assert ENGINE["securityContext"]["runAsUser"] == DAEMON["securityContext"]["runAsUser"]
    folders = host_folders(DAEMON_POD, DAEMON)
    assert host_folders(ENGINE_POD, ENGINE) == folders
    assert set(folders) == {os.path.dirname(address.removeprefix("unix://")), *map(str, settings.disk_path)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as the kubelet and as the daemon's user")
def test_the_daemons_user_can_write_its_folders_after_a_reboot(tmp_path):
    (init,) = DAEMON_POD["initContainers"]
    folders = host_folders(DAEMON_POD, DAEMON)
    assert host_folders(DAEMON_POD, init) == folders
    assert all(host["type"] == "DirectoryOrCreate" for host in folders.values() if host["path"].startswith("/run/"))
    stand_ins = {path: tmp_path / path.lstrip("/") for path in folders}
    for folder in stand_ins.values():
        folder.mkdir(0o755, parents=True)

    def can_write(folder):
        user = DAEMON["securityContext"]["runAsUser"]
        return subprocess.run(["touch", "lock"], cwd=folder, user=user, capture_output=True).returncode == 0

    assert not any(map(can_write, stand_ins.values()))
    subprocess.run([stand_ins.get(word, word) for word in init["command"]], check=True)
    assert all(map(can_write, stand_ins.values()))


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "ucm.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/ucm/bin", sysconfig.get_path("scripts")))
    if not shutil.which("systemd-analyze"):
        pytest.skip("this machine has no systemd")
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr  # a misspelt line is only a warning


def test_the_daemon_and_its_commands_need_no_torch_which_its_image_lacks(start_daemon, connect, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch is not in the image', name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    daemon = start_daemon(host_size="32KiB", disk_size="16MiB", remote=f"file://{tmp_path}/shared")
    engine = Engine(store := connect(daemon, transport="stream"))
    engine.save(keys := engine.keys(8))
    store.flush()

    assert engine.load(keys) == 8
    for command in ("stat", "check", "clear"):
        run_ucm(command, "--connect", daemon.address)
    assert engine.load(keys) == 0
