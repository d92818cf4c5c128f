"""The daemon that a connector starts when it is given sizes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ucm
from tests.support.cli import run_ucm
from tests.support.daemon import process_behind
from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.servers import succeeds
from ucm.connectors.options import Options
from ucm.daemon.client import launch
from ucm.daemon.client.launch import address_for
from ucm.daemon.server.announcement import announcing
from ucm.daemon.server.idling import IdleTimer


@pytest.fixture
def options(tmp_path_factory, folder, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("r")))
    return Options.read({"disk_path": str(folder), "disk_size": "32MiB", "idle_exit_s": 0.5}, [])


def test_ranks_meet_at_one_daemon_which_ends_after_the_last(options, open_store):
    with contextlib.ExitStack() as running, ThreadPoolExecutor(3) as pool:
        first, *others = (Engine(running.enter_context(each)) for each in pool.map(Options.connect, [options] * 3))
        assert first.save(keys := first.keys(4)) == 4
        assert [other.load(keys) for other in others] == [4, 4]
    eventually(lambda: succeeds(lambda: open_store(disk_size="32MiB").close()))
    assert Engine(open_store(disk_size="32MiB")).load(keys) == 4


def test_a_killed_daemon_is_started_again_and_its_log_is_kept(options):
    with options.connect() as store:
        engine = Engine(store)
        engine.save(keys := engine.keys(4))
        store.flush()
        os.kill(process_behind(address_for(options.settings)), signal.SIGKILL)
        eventually(lambda: engine.load(keys) == 0)
        eventually(lambda: engine.load(keys) == 4)
        log = Path(address_for(options.settings).path + ".log")
        eventually(lambda: log.read_text().count('message="listening"') == 2)


def test_a_rank_or_a_command_with_another_runtime_folder_finds_the_daemon(
    options, folder, monkeypatch, tmp_path_factory
):
    with options.connect() as first:
        address = address_for(options.settings)
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(elsewhere := tmp_path_factory.mktemp("r")))
        with options.connect() as second:
            engine = Engine(first)
            assert engine.save(keys := engine.keys(4)) == Engine(second).load(keys) == 4
            assert not list(elsewhere.iterdir())
        command = [sys.executable, "-m", "ucm", "stat", "--watch", "--json", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            report = json.loads(watcher.stdout.readline())
            watcher.kill()
        assert report["blocks"] == 4 and str(address) in report["io_paths"]
    eventually(lambda: address_for(options.settings) != address)
    assert f"no daemon holds {folder}" in run_ucm("stat", "--watch", folder, status=2).stderr


def test_an_engine_serves_while_another_daemon_opens_its_folder(options, folder, open_store, monkeypatch):
    monkeypatch.setattr(launch, "_JOIN_WAIT_S", 0.3)
    with contextlib.ExitStack() as opening:
        opening.enter_context(announcing(address_for(options.settings), [folder]))
        opening.enter_context(open_store(disk_size="32MiB"))
        with options.connect() as store:
            engine = Engine(store)
            assert engine.save(keys := engine.keys(4)) == 0
            opening.close()  # it has died
            eventually(lambda: engine.save(keys) == 4)


def test_the_daemon_needs_none_of_the_engines_folders(folder, tmp_path, monkeypatch):
    for name in ("PROMETHEUS_MULTIPROC_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "engine"))
    (tmp_path / "engine").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "_REVIVE_S", 0.2)
    given = {"host_size": "8MiB", "listen": f"{tmp_path}/r/s", "trace_file": "trace", "idle_exit_s": 0.1}
    options = Options.read(given, [])
    with options.connect() as store:
        pid, engine = process_behind(address := address_for(options.settings)), Engine(store)
        assert os.fsencode(tmp_path / "engine") not in Path(f"/proc/{pid}/environ").read_bytes()
        (tmp_path / "engine").rmdir()
        assert engine.save(keys := engine.keys(4)) == engine.load(keys) == 4
        assert (tmp_path / "trace").exists()
        shutil.rmtree(tmp_path / "r")  # as at a logout
        eventually(lambda: succeeds(lambda: process_behind(address) != pid) and engine.save(keys) == 4)


def test_a_frozen_daemon_does_not_end_under_its_client(start_daemon, connect):
    daemon = start_daemon(host_size="8MiB", idle_exit_s=0.05)
    engine = Engine(store := connect(daemon, network_timeout_s=0.5))
    assert engine.save(keys := engine.keys(4)) == 4
    daemon.freeze()
    eventually(lambda: not store.stats().tiers)
    time.sleep(0.6)
    daemon.thaw()
    eventually(lambda: engine.load(keys) == 4 or daemon.process.poll() is not None)
    assert daemon.process.poll() is None


def test_time_in_a_stall_is_not_idle_time():
    now = [0.0]
    timer = IdleTimer(2, lambda: now[0])

    def seconds_until_the_end():
        started_at = now[0]
        while not timer.has_run_out(has_clients=False):
            now[0] += 0.1
        return round(now[0] - started_at)

    assert seconds_until_the_end() == 10  # for the first client
    assert not timer.has_run_out(has_clients=True) and seconds_until_the_end() == 2
    now[0] += 5
    assert not timer.has_run_out(has_clients=True)  # the connections that they gave up are still listed
    assert seconds_until_the_end() == 10


def test_a_folder_in_use_is_refused_with_a_way_out(options, open_store):
    open_store(disk_size="32MiB")
    with pytest.raises(ucm.DaemonError, match=r"in use.*`address`"):
        options.connect()


@pytest.mark.parametrize(
    ("given", "hint"),
    [({}, "give UCM a host_size"), ({"disk_path": "/x"}, "needs a disk_size"), ({"address": 5}, "must be text")],
)
def test_options_that_name_no_store_are_refused(given, hint):
    with pytest.raises(ucm.InvalidArgumentError, match=hint):
        Options.read(given, [])
