import json
import re
import subprocess
import sys

from tests.support.cli import run_ucm, ucm_json
from tests.support.engine import SPEC, Engine
from tests.support.faults import ROOT, eventually
from ucm.base.settings import read_settings


def test_metrics_count_what_happened(start_daemon, connect):
    daemon = start_daemon(host_size="128KiB", disk_size="16MiB", metrics_listen="127.0.0.1:0")
    engine = Engine(store := connect(daemon))
    engine.save(old := engine.keys(8, "old")), engine.save(new := engine.keys(8)), store.flush()
    assert engine.kv.lookup(engine.keys(11)) == engine.load(new) == 8
    metrics = daemon.metrics()
    assert metrics['ucm_hit_tokens_total{tier="host"}'] == 8 * 16
    assert metrics['ucm_misses_total{cause="not_stored"}'] == 3
    assert metrics['ucm_evicted_blocks_total{tier="host"}'] == len(old)
    assert metrics['ucm_tier_used_bytes{tier="host"}'] == 8 * SPEC.block_bytes
    assert metrics['ucm_call_seconds_count{call="load"}'] == 1


def test_the_commands_work_through_a_daemon(start_daemon, connect):
    daemon = start_daemon(disk_size="16MiB")
    engine = Engine(connect(daemon))
    engine.save(engine.keys(4)), engine.kv.lookup(engine.keys(6))
    report = ucm_json("stat", "--connect", daemon.address)
    assert (report["blocks"], report["counters"]["lookup_blocks"]) == (4, 6)
    assert re.search(r"test\s+64 KiB", run_ucm("stat", "--connect", daemon.address).stdout)
    command = [sys.executable, "-m", "ucm", "stat", "--connect", daemon.address, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["blocks"] == 4
            assert ucm_json("check", "--connect", daemon.address)["damaged_blocks"] == 0
            assert ucm_json("clear", "--connect", daemon.address)["deleted_blocks"] == 4
            assert any(json.loads(line)["blocks"] == 0 for line in watcher.stdout)
        finally:
            watcher.kill()


def test_the_example_settings_are_valid():
    assert read_settings({}, ROOT / "examples/deploy/ucm.toml").listen == "unix:///run/ucm/ucm.sock"


def test_a_hit_from_disk_counts_once_though_the_daemon_then_promotes_it(start_daemon, connect):
    daemon = start_daemon(host_size="8MiB", disk_size="32MiB")
    engine = Engine(store := connect(daemon))
    engine.save(keys := engine.keys(4))
    store.flush()
    daemon.kill()
    daemon.start()
    assert Engine(store := connect(daemon)).load(keys) == 4
    eventually(lambda: store.stats().counters["promoted_blocks"] == 4 and not store.stats().pinned_blocks)
    assert store.stats().counters["loaded_blocks_disk"] == 4
