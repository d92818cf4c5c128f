import contextlib
import functools
import os

import hypothesis
import pytest
import torch

import ucm
from tests.support.daemon import Daemon
from tests.support.faults import FaultyDrive
from ucm.speculation import erasure

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("UCM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def own_list_of_draft_folders(monkeypatch, tmp_path_factory):
    """Or each index that a test opens would be listed in the user's cache."""
    monkeypatch.setattr(erasure, "cache_home", tmp_path_factory.getbasetemp)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def open_store(folder):
    """Opens stores that are closed after the test. A disk_size alone means the test's own folder."""
    with contextlib.ExitStack() as stores:

        def opened(**settings):
            if "disk_size" in settings:
                settings.setdefault("disk_path", folder)
            return stores.enter_context(ucm.open(**settings))

        yield opened


@pytest.fixture(scope="session")
def lasting_daemons(tmp_path_factory):
    home = tmp_path_factory.mktemp("daemons")
    with contextlib.ExitStack() as running:
        yield functools.cache(
            lambda tiers, listen: running.enter_context(Daemon(home / tiers, listen=listen, **sizes_of(tiers)))
        )


@pytest.fixture(params=["host", "disk", "host+disk", "daemon host", "daemon disk", "daemon host+disk over TCP"])
def store(request, open_store, lasting_daemons):
    """Every kind of store keeps the same contract."""
    if not request.param.startswith("daemon"):
        yield open_store(**sizes_of(request.param))
        return
    over_tcp = request.param.endswith("TCP")
    daemon = lasting_daemons(request.param.split()[1], "127.0.0.1:0" if over_tcp else None)
    with ucm.connect(daemon.address, transport="stream" if over_tcp else "auto") as connected:
        connected.clear()
        yield connected


def sizes_of(tiers):
    return {f"{tier}_size": "32MiB" for tier in tiers.split("+")}


@pytest.fixture
def start_daemon(tmp_path_factory):
    home = tmp_path_factory.mktemp("d")  # short enough for a socket
    with contextlib.ExitStack() as running:
        yield lambda name="one", **settings: running.enter_context(Daemon(home / name, **settings))


@pytest.fixture
def connect(start_daemon):
    with contextlib.ExitStack() as stores:
        yield lambda daemon, **settings: stores.enter_context(ucm.connect(daemon.address, **settings))


@pytest.fixture(
    params=[0, 1, "portable", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("real", "real portable"))]
)
def gpu(request, monkeypatch):
    from tests.support.gpu import RealGpu, SimulatedGpu  # Triton reads TRITON_INTERPRET when it is imported

    has_cupy = "portable" not in str(request.param)
    if "real" in str(request.param):
        device = RealGpu(monkeypatch, has_cupy)
    else:
        device = SimulatedGpu(request.param, has_cupy).install(monkeypatch)
    yield device
    assert not device.faults


@pytest.fixture
def drive(monkeypatch, open_store):
    """It depends on `open_store` so that it heals before the stores close."""
    faulty = FaultyDrive(monkeypatch)
    yield faulty
    faulty.heal()
