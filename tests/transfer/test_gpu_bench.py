"""The part `gpu` of `ucm bench`, over the simulated runtime. Its figures mean nothing here."""

import pytest

import ucm
from tests.support.gpu import SimulatedGpu
from ucm.base.settings import Settings
from ucm.bench import gpu as part
from ucm.bench.figures import Job, PartUnavailableError

JOB = Job(Settings(), [], 2 << 20, 1, "", "cpu", "bfloat16", 16, 1)


@pytest.fixture
def simulated(monkeypatch):
    for name, value in {"_WIDTH": 16, "_INNER_WIDTH": 32, "_TRIAL_S": 1e-6, "_TRIALS_PER_ROUND": 1}.items():
        monkeypatch.setattr(part, name, value)
    return SimulatedGpu(0).install(monkeypatch)


def test_both_page_sizes_are_measured_beside_their_targets(simulated):
    figures = list(part.measure(JOB, pinned_copy=lambda: JOB.total_bytes / 50e9))
    targets = [(each.name.split("pages of ")[1], each.at_least or each.at_most) for each in figures]
    assert targets == [("32 KiB", 0.9), *[("32 KiB", 1.05)] * 2, ("4 KiB", 0.75), *[("4 KiB", 1.05)] * 2]
    assert figures[0].baseline == pytest.approx(50) and all(each.ratio > 0 for each in figures)
    assert not simulated.faults


@pytest.mark.parametrize("sound_figures", [1, 3], ids=["under the model", "alone"])
def test_a_load_of_wrong_bytes_voids_the_figure(simulated, monkeypatch, sound_figures):
    figures = part.measure(JOB, pinned_copy=lambda: 1)
    for _ in range(sound_figures):
        next(figures)
    load = ucm.KV.load
    monkeypatch.setattr(ucm.KV, "load", lambda kv, keys, page_ids: load(kv, keys, page_ids[::-1]))
    with pytest.raises(ucm.UCMError, match="other bytes than were saved"):
        next(figures)


def test_a_cpu_gives_no_figure():
    with pytest.raises(PartUnavailableError, match="needs --device cuda"):
        next(part.gpu(JOB))
