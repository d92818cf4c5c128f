"""Daemons that come late, are restarted or are upgraded, under engines that go on."""

import logging
import os
import shutil
import signal
import socket
import time

import pytest

import ucm
from tests.support.cli import run_ucm, ucm_json
from tests.support.daemon import process_behind
from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.rpc import make_certificate
from tests.support.servers import free_ports
from ucm.base.settings import read_settings
from ucm.base.sizes import MIB
from ucm.connectors.options import Options
from ucm.daemon.client.launch import address_for
from ucm.daemon.protocol.releases import is_older, release_of
from ucm.store.local import budgets

TOKEN = "x" * 16


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder := tmp_path_factory.mktemp("r")))
    return folder


def engines_store(**options):
    return Options.read(options, []).connect()


def pretend_release(release, home, monkeypatch):
    """In the processes that start from now on."""
    (home / "sitecustomize.py").write_text(f"import ucm.base.version as v\nv.VERSION = {release!r}")
    monkeypatch.setenv("PYTHONPATH", str(home), prepend=os.pathsep)


@pytest.mark.parametrize("way", ["socket", "port"])
def test_an_engine_serves_before_its_daemon_and_joins_it(start_daemon, home, caplog, way):
    address = f"unix://{home}/later/s" if way == "socket" else f"127.0.0.1:{free_ports(1)[0]}"
    with engines_store(address=address) as store:
        engine = Engine(store)
        assert engine.save(keys := engine.keys(4)) == engine.kv.lookup(keys) == engine.load(keys) == 0
        assert f"the daemon at {address} is skipped" in caplog.text
        start_daemon(listen=address, host_size="8MiB")
        eventually(lambda: engine.save(keys) == 4)
        assert engine.load(keys) == 4


def test_what_waiting_cannot_mend_is_an_error(start_daemon, home, caplog):
    (tenants := home / "tenants.toml").write_text(f"[guest]\ntoken = '{TOKEN}'")
    (cert, key), (other_cert, _) = (make_certificate(home, name) for name in ("daemon", "other"))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with engines_store(address=address, token="wrong", tls_ca_file=cert):
        start_daemon(listen=address, host_size="8MiB", tenants_file=tenants, tls_cert_file=cert, tls_key_file=key)
        eventually(lambda: [each for each in caplog.records if each.levelno == logging.ERROR])
    assert "refuses this client, and is skipped: the token is unknown" in caplog.text
    for options, cause in [
        ({"address": address, "token": "wrong", "tls_ca_file": cert}, "the token is unknown"),
        ({"address": address, "token": TOKEN, "tls_ca_file": other_cert}, "(?i)certificate"),
        ({"address": f"unix://{tenants}"}, "not a socket"),
        ({"address": "nonsense"}, "HOST:PORT, not 'nonsense'"),
    ]:
        with pytest.raises(ucm.UCMError, match=cause):
            engines_store(**options)


def test_a_daemon_replaces_another_only_with_sound_settings_and_keeps_its_disk(start_daemon, connect):
    old = start_daemon("old", host_size="8MiB", disk_size="16MiB")
    engine = Engine(connect(old))
    engine.save(keys := engine.keys(20))
    wrong = ["--disk-path", old.folder, "--disk-size", "16MiB", "--remote", "bogus://x"]
    assert "bogus://x" in run_ucm("serve", "--replace", *wrong, status=2).stderr and not old.logged("draining")
    assert "host_size is 9" in run_ucm("serve", "--replace", *wrong[:4], "--host-size", "9TiB", status=2).stderr
    assert not old.logged("draining")
    start_daemon("new", listen=old.address, flags=["--replace"], disk_path=old.folder, disk_size="16MiB")
    assert old.process.wait(30) == 0
    eventually(lambda: engine.load(keys) == 20)


@pytest.mark.parametrize(
    "flags",
    ["--metrics-listen=127.0.0.1:{}", "--listen=127.0.0.1:{}", "--listen=127.0.0.1:0 --bulk-port={}"],
)
def test_a_busy_port_leaves_the_old_daemon_running_unless_it_is_its_own(start_daemon, flags):
    old = start_daemon("old", disk_size="16MiB", metrics_listen="127.0.0.1:0")
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        busy = "--disk-path", old.folder, "--disk-size", "16MiB", *flags.format(port).split()
        assert f"127.0.0.1:{port}: it is in use" in run_ucm("serve", "--replace", *busy, status=2).stderr
    assert not old.logged("draining")
    its_own = flags.format(old.logged("listening")["metrics_port"]).split()
    start_daemon("new", listen=old.address, flags=["--replace", *its_own], disk_path=old.folder, disk_size="16MiB")
    assert old.process.wait(30) == 0


def test_an_unusable_folder_or_trace_leaves_the_old_daemon_running(start_daemon, tmp_path):
    (file := tmp_path / "file").write_text("Not a trace.")
    trace = tmp_path / "trace.jsonl"
    old = start_daemon("old", disk_size="16MiB", trace_file=trace)
    same = "--listen", old.address, "--disk-path", old.folder, "--disk-size", "16MiB"
    with ucm.open(disk_path=tmp_path / "busy", disk_size="16MiB"):
        for flag, path in [("--disk-path", file / "store"), ("--disk-path", tmp_path / "busy"), ("--trace-file", file)]:
            assert str(path) in run_ucm("serve", "--replace", *same, flag, path, status=2).stderr
            assert not old.logged("draining")
    flags = ["--replace", f"--disk-path={tmp_path / 'more'}"]
    start_daemon("new", listen=old.address, flags=flags, disk_path=old.folder, disk_size="16MiB", trace_file=trace)
    assert old.process.wait(30) == 0


def test_a_folder_beside_an_address_is_refused_and_not_passed_over(start_daemon, connect, tmp_path):
    daemon = start_daemon(host_size="8MiB")
    engine = Engine(connect(daemon))
    engine.save(keys := engine.keys(2))
    assert "not both" in run_ucm("clear", tmp_path, "--connect", daemon.address, "--yes", status=2).stderr
    assert engine.load(keys) == 2


def test_an_engine_replaces_the_daemon_of_an_older_engine(home, folder, monkeypatch, caplog):
    sizes = {"host_size": "8MiB", "disk_path": str(folder), "disk_size": "16MiB", "idle_exit_s": 0.1}
    with monkeypatch.context() as patch:
        pretend_release("0.1.5", home, patch)
        engines_store(**sizes | {"idle_exit_s": 600}).close()
    old_pid = process_behind(address := address_for(read_settings(sizes)))
    try:
        with ucm.connect(str(address)) as onlooker:
            assert f"the daemon is UCM 0.1.5, and this client is {ucm.__version__}" in caplog.text
            assert "UCM 0.1.5" in onlooker.stats().io_paths[str(address)]
            engine = Engine(onlooker)
            engine.save(keys := engine.keys(4))
            engines_store(**sizes | {"disk_size": "2MiB"}).close()
            assert process_behind(address) == old_pid  # its blocks would have been evicted
            with engines_store(**sizes) as store:
                assert process_behind(address) != old_pid and "0.1.5" not in store.stats().io_paths[str(address)]
                assert Engine(store).load(keys) == 4
                eventually(lambda: engine.load(keys) == 4)
    except BaseException:
        os.kill(process_behind(address), signal.SIGTERM)
        raise


def test_an_engine_leaves_the_folder_to_a_ucm_serve_that_restarts(start_daemon, home, monkeypatch):
    with monkeypatch.context() as patch:
        pretend_release("0.1.5", home, patch)
        daemon = start_daemon(disk_size="16MiB")
    with engines_store(disk_path=str(daemon.folder), disk_size="16MiB") as store:
        engine = Engine(store)
        engine.save(keys := engine.keys(4)), store.flush()
        assert daemon.logged("a client is of another release")["client"] == ucm.__version__
        findings = {each["subject"]: each["detail"] for each in ucm_json("doctor", daemon.folder)["findings"]}
        assert "it is UCM 0.1.5" in findings[f"daemon {daemon.address}"]
        daemon.kill()
        eventually(lambda: engine.load(keys) == 0)
        time.sleep(0.5)
        daemon.start()
        eventually(lambda: engine.load(keys) == 4)
        assert not (home / "ucm").exists()


def test_a_client_that_names_no_release_reads_none_of_the_files(start_daemon, connect, monkeypatch):
    monkeypatch.setattr("ucm.daemon.client.contact.VERSION", "")
    daemon = start_daemon(disk_size="16MiB")
    engine = Engine(store := connect(daemon))
    assert engine.save(keys := engine.keys(4)) == engine.load(keys) == 4
    path = store.stats().io_paths[daemon.address]
    assert path.startswith("streaming") and "this client is 0.1.0" in path


def test_releases_compare_by_number():
    assert is_older(release_of(""), "0.2.0") and is_older("0.9.0", "0.10.0") and not is_older("1.0.0", "1.0.0")
    assert release_of("1.0\n\x1b" + "9" * 99) == "1.0??" + "9" * 27


def test_a_disk_tier_that_cannot_fit_is_named(tmp_path, home, open_store, caplog):
    sizes = ["--disk-path", tmp_path / "new", "--disk-size", "900TiB"]
    assert f"disk_size needs 900 TiB for {tmp_path}/new" in run_ucm("serve", *sizes, status=2).stderr
    findings = ucm_json("doctor", *sizes, "--remote", "bogus://x", "--connect", home / "s", status=1)["findings"]
    assert [each["subject"].split()[0] for each in findings if each["status"] == "error"] == [
        "disk",
        "daemon",
        "remote",
    ]
    assert not list(tmp_path.iterdir())
    open_store(disk_size="900TiB")
    assert "disk_size needs 900 TiB" in caplog.text


def test_a_restart_is_not_refused_because_other_files_took_the_room(open_store, folder, tmp_path, monkeypatch):
    with open_store(disk_size="16MiB") as store:
        (engine := Engine(store)).save(engine.keys(4))
    usage = shutil.disk_usage(folder)._replace(total=100 * MIB, free=20 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    budgets.check_disk_room(read_settings({"disk_path": folder, "disk_size": "90MiB"}))
    for paths, size in [(folder, "101MiB"), ([tmp_path / "a", tmp_path / "b"], "30MiB")]:
        with pytest.raises(ucm.InvalidArgumentError, match="has room for"):
            budgets.check_disk_room(read_settings({"disk_path": paths, "disk_size": size}))
