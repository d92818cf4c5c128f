"""The rules of tools/gpu_check.py, with small steps in place of its own."""

import importlib.util
import json
from pathlib import Path

import pytest

from tests.support.faults import ROOT, eventually

_SCRIPT = importlib.util.spec_from_file_location("gpu_check", ROOT / "tools/gpu_check.py")
_SCRIPT.loader.exec_module(check := importlib.util.module_from_spec(_SCRIPT))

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
