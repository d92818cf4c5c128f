"""Real engines, each in an environment of its own. Nothing here may be skipped."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.engines.servers import ENVIRONMENT
from tests.support.daemon import Daemon

for name in [name for name in os.environ if name.startswith("UCM_")]:
    del os.environ[name]
os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="session", autouse=True)
def sockets():
    """Where the daemons that engines start listen."""
    with tempfile.TemporaryDirectory(prefix="ucm-") as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        yield Path(folder)


@pytest.fixture
def start_daemon(tmp_path_factory):
    with contextlib.ExitStack() as running:
        yield lambda **settings: running.enter_context(Daemon(tmp_path_factory.mktemp("d"), **settings))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report
