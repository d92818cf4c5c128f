import threading

import pytest

from tests.simulation import run
from tests.simulation.kills import kill_and_check
from tests.simulation.model import BrokenPromiseError
from tests.simulation.run import FAULTS, simulate
from tests.support import seams
from ucm.daemon.client.leases import SharedLease
from ucm.storage_backends.nvme import read
from ucm.storage_backends.nvme.drive import Drive
from ucm.store.local.tiers import Tiers
from ucm.store.save import Save
from ucm.transfer.executors.native import NativeJob

CRASHES = ["power loss", "kill", "restart"]


@pytest.mark.parametrize(
    "faults",
    [
        CRASHES,
        [*CRASHES, "write error", "full disk"],
        [fault for fault in FAULTS if fault != "expired lease"],
        ["expired lease", "power loss", "read error"],
    ],
    ids=["crashes", "failed writes", "everything", "through a daemon"],
)
def test_no_promise_is_broken(faults):
    counts = simulate(1, 1200, faults)
    assert counts["loaded blocks"] > 100 and counts["flushed blocks found again"] > 0
    assert all(counts[fault] for fault in faults if fault not in CRASHES)


@pytest.mark.parametrize(
    ("seed", "gpu", "through_daemon"), [(3, None, False), (3, None, True), (3, "cuda", False), (2, "portable", False)]
)
def test_no_executor_breaks_a_promise(seed, gpu, through_daemon):
    """Seed 3 has pages that are read and written in place."""
    faults = ["restart", "torn write", "read error", "expired lease" if through_daemon else "stalled reader"]
    counts = simulate(seed, 600, faults, gpu)
    assert counts["loaded blocks"] > 50 and counts[faults[-1]]


@pytest.mark.parametrize(("seed", "more_faults"), [(4, []), (19, []), (9, ["expired lease"])])
def test_encryption_breaks_no_promise(seed, more_faults):
    """These seeds have a key, and 19 has pages that are read in place."""
    counts = simulate(seed, 500, [*CRASHES, "torn write", "lost write", "misplaced write", "flipped bit", *more_faults])
    assert counts["loaded blocks"] > 50 and counts["flipped bit"]


def test_real_kills_lose_no_flushed_block(tmp_path):
    assert kill_and_check(tmp_path, 3, seed=0)["flushed blocks found after a real kill"] >= 6


def skip_checksums(patch):
    seams.pass_all_cells(patch)


def leave_cells_untagged(patch):
    real = read.cell_tags
    patch.setattr(read, "cell_tags", lambda tags, layers: real(tags * 0, layers * 0))


def never_sync(patch):
    patch.setattr(Drive, "sync", lambda _: None)


def trust_an_old_index(patch):
    patch.setattr(Drive, "distrust_index", lambda *_: None)
    patch.setattr(Drive, "wipe", lambda _: [])  # or what the index brings back would only be a miss
    patch.setitem(run._CALL_WEIGHTS, "delete", 15)
    patch.setattr(run, "_RESTART_CHANCE", 0.02)


def forget_to_unpin(patch):
    patch.setattr(Tiers, "unpin", lambda *_: None)
    patch.setattr(run, "_UNPIN_S", 0.1)
    patch.setattr(run, "_RESTART_CHANCE", 0.1)


def ignore_the_end_of_a_lease(patch):
    patch.setattr(SharedLease, "expires_at", property(lambda _: float("inf"), lambda *_: None), raising=False)


def leave_the_gate_open(patch):
    patch.setattr(NativeJob, "_close_gate", lambda _: None)


@pytest.mark.parametrize(
    ("plant", "faults", "finding"),
    [
        (skip_checksums, ["torn write", "flipped bit"], "wrong byte"),
        (leave_cells_untagged, ["lost write", "misplaced write"], "wrong byte"),
        (never_sync, ["power loss"], "flushed block is lost"),
        (trust_an_old_index, ["restart"], "deleted block came back"),
        (forget_to_unpin, ["restart"], "leaked pin"),
        (ignore_the_end_of_a_lease, ["expired lease"], "wrong byte"),
        (leave_the_gate_open, ["stalled reader"], "after their transfer had ended|wrong byte"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, faults, finding):
    plant(monkeypatch)
    with pytest.raises(BrokenPromiseError, match=finding):
        for seed in range(1, 9):  # threads race, so no one seed is sure to show it
            simulate(seed, 3000, faults)


def test_a_planted_hang_is_caught(monkeypatch):
    noticed, real = threading.Event(), Save._finish
    monkeypatch.setattr(Save, "_finish", lambda save: noticed.wait() and real(save))
    with pytest.raises(BrokenPromiseError, match="hang"):
        simulate(1, 50, ["restart"], hang_s=1, on_hang=noticed.set)
