"""The rules of tools/gpu_check.py, with small steps in place of its own."""

import importlib
import json
from pathlib import Path

import pytest

from tests.support.faults import ROOT, eventually

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "tools")
    check = importlib.import_module("gpu_check")

DEAF = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.fork()
print(os.getpid(), file=open(sys.argv[1], "a"), flush=True)
time.sleep(600)
"""


def passing(shell):
    return check.Result(check.FAILED if shell.run("-c", "pass") else check.PASSED)


def run(folder, **steps):
    """The exit status and each step's, from the report. A step is a function, and its seconds."""
    limit_s = check._RESERVE_S + sum(seconds for _, seconds in steps.values())
    options = check.parse_options(["--out", str(folder), "--limit-s", str(limit_s)])
    check.run_steps({name: check.Step(*step) for name, step in steps.items()}, options)
    report = json.loads((folder / "report.json").read_text())
    return report["exit_status"], [step["status"] for step in report["steps"].values()]


def has_ended(process_id):
    try:
        return ") Z " in Path(f"/proc/{process_id}/stat").read_text()
    except OSError:
        return True


def test_a_hang_costs_only_its_own_step_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_GRACE_S", 0.1)
    ids = tmp_path / "ids"
    outcome = run(tmp_path, hang=(lambda shell: shell.run("-c", DEAF, ids), 2), later=(passing, 60))
    assert outcome == (1, ["TIMED OUT", "passed"])
    assert len(processes := ids.read_text().split()) == 2
    eventually(lambda: all(map(has_ended, processes)))


def test_nothing_passes_without_a_device(tmp_path):
    missing = check.Result(check.NOT_RUN)
    assert run(tmp_path, device=(lambda _: missing, 60), later=(passing, 60)) == (3, ["NOT RUN", "NOT RUN"])


@pytest.mark.parametrize(
    ("body", "outcome"), [("pass", (0, ["passed"])), ("pytest.skip()", (3, ["NOT RUN"])), ("1 / 0", (1, ["FAILED"]))]
)
def test_a_skipped_test_is_no_pass(tmp_path, monkeypatch, body, outcome):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (path := tmp_path / "test_two.py").write_text(f"import pytest\ndef test_a(): pass\ndef test_b(): {body}")
    assert run(tmp_path, tests=(lambda shell: check.run_tests(shell, path), 60)) == outcome


@pytest.mark.parametrize(
    ("peer_p90_ms", "own_rate", "status"), [(21, 99, "passed"), (19, 99, "MISSED"), (21, 97, "MISSED")]
)
def test_ucm_must_beat_each_peer_and_cost_little_without_reuse(tmp_path, peer_p90_ms, own_rate, status):
    def replayed(p90_ms, rate):
        both = {check.CHATS: check.Figures(10, p90_ms, 5, 0), check.NO_REUSE: check.Figures(10, 20, rate, 0)}
        named = [(f"{title}, {name}", value) for title, each in both.items() for name, _, value in each.named()]
        result = check.Result(check.PASSED, figures=[{"name": name, "value": value} for name, value in named])
        return lambda _: result, 60

    steps = {"vllm-ucm": (20, own_rate), "vllm-plain": (30, 100), "vllm-lmcache": (peer_p90_ms, 200)}
    _, statuses = run(tmp_path, **{name: replayed(*each) for name, each in steps.items()}, ranking=(check.ranking, 60))
    assert statuses[-1] == status
