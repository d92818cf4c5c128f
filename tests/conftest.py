import contextlib
import os

import hypothesis
import pytest
import torch

import ucm

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("UCM_")]:
        monkeypatch.delenv(name)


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


@pytest.fixture(params=["host", "disk", "host+disk"])
def store(request, open_store):
    return open_store(**{f"{tier}_size": "32MiB" for tier in request.param.split("+")})


@pytest.fixture
def drive(monkeypatch, open_store):
    """It depends on `open_store` so that it heals before the stores close."""
    from tests.support.faults import FaultyDrive

    faulty = FaultyDrive(monkeypatch)
    yield faulty
    faulty.heal()
