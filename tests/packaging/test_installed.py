"""Each required library and compiled module, used once. `make check-install` runs this on a wheel with no extras."""

import json
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.planner.trace_files import SMALL_MODEL
from tests.support.drafts import drafted_after, text
from tests.support.engine import Engine
from ucm.speculation import PMRTree


def ucm_command(*arguments, cwd=None):
    command = [Path(sysconfig.get_path("scripts"), "ucm"), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("transport", ["auto", "stream"])
def test_a_daemon_keeps_blocks_over_a_restart_and_reports_them(start_daemon, connect, transport):
    daemon = start_daemon(host_size="8MiB", disk_size="16MiB", metrics_listen="127.0.0.1:0")
    engine = Engine(store := connect(daemon, transport=transport))
    engine.save(keys := engine.keys(4))
    store.flush()
    daemon.kill()
    daemon.start()

    assert Engine(store := connect(daemon, transport=transport)).load(keys) == 4
    assert store.stats().tiers["disk"].blocks == daemon.metrics()['ucm_tier_blocks{tier="disk"}'] == 4
    assert "64 KiB" in ucm_command("stat", "--connect", daemon.address)


def test_the_planner_writes_its_report_and_settings(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(SMALL_MODEL))
    traffic = "--workload", "chat", "--requests", 50, "--prefill-tokens-per-s", 5000
    host_only = "--max-gpu-size", 0, "--max-disk-size", 0, "--policy", "lru"
    ucm_command("plan", *traffic, *host_only, "--model", "model.json", "--hit-rate-target", "10%", cwd=tmp_path)

    assert "<svg" in (tmp_path / "ucm-plan.html").read_text()
    assert tomllib.loads((tmp_path / "ucm-plan.toml").read_text())["host_size"]


def test_drafts_repeat_the_prompt():
    prompt = text(60, 1)
    assert drafted_after(PMRTree(), prompt + prompt[:5]) == prompt[5:13]
