"""The daemon that a connector starts when it is given sizes."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import ucm
from tests.support.daemon import process_behind
from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.servers import succeeds
from ucm.connectors.options import Options
from ucm.daemon.client.launch import address_for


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


def test_a_killed_daemon_is_started_again(options):
    with options.connect() as store:
        engine = Engine(store)
        engine.save(keys := engine.keys(4))
        store.flush()
        os.kill(process_behind(address_for(options.settings)), signal.SIGKILL)
        eventually(lambda: engine.load(keys) == 0)
        eventually(lambda: engine.load(keys) == 4)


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
