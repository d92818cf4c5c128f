import os

import pytest

from tests.support.cli import run_ucm, ucm_json
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import damage_page, regions, snapshot

ODD_NAME = "[bold]größe\x1b[2J"


@pytest.fixture
def engine(open_store):
    with open_store(disk_size="8MiB") as store:
        engine, other = Engine(store), Engine(store, spec_with(model=ODD_NAME))
        engine.save(engine.keys(30)), other.save(other.keys(2))
    return engine


def test_stat_reads_a_store_that_is_in_use(engine, folder, open_store):
    open_store(disk_size="8MiB")
    before = snapshot(folder)
    report = ucm_json("stat", "--disk-path", folder)
    assert report["blocks"] == 32
    assert report["models"]["test"] == {"blocks": 30, "kv_bytes": 30 * SPEC.block_bytes}
    assert r"[bold]größe\x1b[2J" in run_ucm("stat", UCM_DISK_PATH=str(folder)).stdout
    assert "in use" in run_ucm("clear", folder, status=2).stderr
    assert snapshot(folder) == before


def test_check_repairs_and_says_so_once(engine, folder):
    assert ucm_json("check", folder, "--disk-size", "1MiB")["blocks"] == 32
    damage_page(folder, engine.right_page(engine.keys(30)[3], layer=0))
    os.truncate(path := regions(folder)[1], path.stat().st_size - 4096)
    report = ucm_json("check", folder, status=1)
    assert (report["blocks"], report["damaged_blocks"]) == (30, 2)
    assert "Intact blocks: 30. Damaged and dropped: 0." in run_ucm("check", folder).stdout


def test_clear(engine, folder):
    said = run_ucm("clear", folder, "--model", "org/test", status=1).stdout
    assert "No model is called 'org/test'" in said and "'test'" in said and "\x1b" not in said
    assert ucm_json("clear", folder, "--tenant", "nobody", status=1)["stored_models"] == [ODD_NAME, "test"]
    assert ucm_json("clear", folder, "--model", ODD_NAME)["deleted_blocks"] == 2
    assert ucm_json("clear", folder)["deleted_blocks"] == 30
    assert ucm_json("stat", folder)["blocks"] == 0


def test_clear_reaches_each_remote_and_fails_for_one_that_is_away(engine, folder, open_store, tmp_path):
    there, away = f"file://{tmp_path}/shared", f"file://{tmp_path}/unmounted/shared"
    other = Engine(store := open_store(remote=there))
    other.save(keys := other.keys(3, "remote")), store.flush()
    assert ucm_json("clear", "--remote", there, XDG_CACHE_HOME=str(tmp_path))["deleted_blocks"] == 3
    other.save(keys), store.flush()
    assert f"cannot clear {away}" in run_ucm("clear", folder, "--remote", away, "--remote", there, status=2).stderr
    reopened = Engine(open_store(disk_size="8MiB", remote=there))
    assert reopened.load(keys) == reopened.load(engine.keys(30)) == 0


@pytest.mark.parametrize("command", ["stat", "check", "clear"])
def test_no_store_is_made_or_touched_where_there_is_none(command, tmp_path):
    assert "does not exist" in run_ucm(command, tmp_path / "typo", status=2).stderr
    assert "holds nothing" in run_ucm(command, tmp_path, status=2).stderr
    (tmp_path / "mine").write_text("mine")
    assert "not a UCM store" in run_ucm(command, tmp_path, status=2).stderr
    assert list(snapshot(tmp_path)) == ["mine"]


def test_doctor_names_each_path_and_changes_nothing(tmp_path):
    findings = {each["subject"]: each for each in ucm_json("doctor", tmp_path / "new")["findings"]}
    assert "direct I/O" in findings[f"disk {tmp_path}/new"]["detail"] and findings["GPUDirect Storage"]["detail"]
    assert not list(tmp_path.iterdir())
    assert "memory is available" in run_ucm("doctor", tmp_path, "--host-size", "900TiB", status=1).stdout
