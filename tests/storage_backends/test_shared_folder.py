"""Absent mounts, and NFS's memory of misses. The mount tables are the tests' own."""

import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.engine import Engine
from tests.support.faults import eventually
from tests.support.servers import value_of
from ucm.cli.doctor import doctor
from ucm.storage_backends.remote import mounts, open_remote

BLOCK = "ucm1/tenant/model/ab/abcd"


@pytest.fixture
def share(tmp_path, monkeypatch):
    for table in ("MOUNTED", "PLANNED"):
        monkeypatch.setattr(mounts, table, tmp_path / table)
    (tmp_path / "the share").mkdir()
    return tmp_path / "the share"


def mount(table, point, options="rw", kind="nfs4"):
    escaped = str(point).replace(" ", "\\040")
    table.write_text(f"# a comment\nserver:/export {escaped} {kind} {options} 0 0\n/dev/vda / ext4 rw 0 1\n")


def test_a_folder_whose_parent_is_absent_is_down_until_that_comes(open_store, tmp_path):
    engine = Engine(store := open_store(remote=(url := f"file://{tmp_path}/mnt/ucm"), host_size="1MiB"))
    assert engine.kv.lookup(keys := engine.keys(4)) == 0
    assert "skipped" in store.stats().io_paths[url]
    with pytest.raises(FileNotFoundError):
        open_remote(url, 1, 60).put([BLOCK], [memoryview(b"1")])
    assert not list(tmp_path.iterdir())
    (tmp_path / "mnt").mkdir()
    eventually(lambda: store.stats().io_paths[url] == "in use")
    engine.save(keys), store.flush()
    assert Engine(open_store(remote=url)).load(keys) == 4


@pytest.mark.parametrize("inside", ["", "/ucm"])
@pytest.mark.parametrize("known_from", ["PLANNED", "MOUNTED"])
def test_nothing_is_written_under_a_mount_that_is_missing(share, known_from, inside):
    remote = open_remote(f"file://{share}{inside}", 1, 60)
    mount(getattr(mounts, known_from), share)
    if known_from == "MOUNTED":
        remote.ping()
        mounts.MOUNTED.write_text("")
    for call in (
        lambda: remote.put([BLOCK], [memoryview(b"1")]),
        lambda: remote.delete([BLOCK]),
        lambda: remote.clear(""),
    ):
        with pytest.raises(FileNotFoundError, match="the share is not mounted"):
            call()
    assert not list(share.iterdir())
    mount(mounts.MOUNTED, share)
    remote.put([BLOCK], [memoryview(b"1")])
    assert value_of(remote, BLOCK) == b"1"


def test_a_block_that_was_asked_for_too_early_is_found_on_nfs(share, monkeypatch):
    """A stand-in for NFS's client: a name that was missing stays so until its folder is opened."""
    mount(mounts.MOUNTED, share)
    url, missing, real_open = f"file://{share}/ucm", set(), os.open

    def exists(path):
        for step in (*reversed(path.parents), path):
            if step in missing or not os.path.exists(step):
                missing.add(step)
                return False
        return True

    def open_and_revalidate(path, *arguments):
        if not exists(path):
            raise FileNotFoundError(path)
        missing.difference_update([each for each in missing if each.parent == path])
        return real_open(path, *arguments)

    reader, writer = open_remote(url, 1, 60), open_remote(url, 1, 60)
    for name in (BLOCK, BLOCK + "ef"):
        for is_stored in (False, True):
            with monkeypatch.context() as patch:
                patch.setattr(Path, "exists", exists)
                patch.setattr(os, "open", open_and_revalidate)
                assert reader.contains([name]) == [is_stored]
            writer.put([name], [memoryview(b"1")])


@pytest.mark.parametrize(
    ("kind", "options", "status"),
    [
        ("nfs4", "rw", "slow"),
        ("nfs", "rw,lookupcache=pos", "ok"),
        ("nfs", "lookupcache=none", "ok"),
        ("xfs", "rw", "ok"),
    ],
)
def test_doctor_names_the_mount_option(share, kind, options, status):
    mount(mounts.MOUNTED, share, options, kind)
    result = CliRunner().invoke(doctor, [str(share / "store"), "--remote", f"file://{share}/ucm", "--json"])
    (finding,) = (each for each in json.loads(result.stdout)["findings"] if each["subject"].startswith("remote"))
    assert finding["status"] == status and ("lookupcache=positive" in finding["detail"]) == (status == "slow")
    assert result.exit_code == 0 and not list(share.iterdir())


def test_doctor_tells_a_wrong_url_from_a_remote_that_is_down(tmp_path):
    for url, status, exit_code in [("bogus://x", "error", 1), (f"file://{tmp_path}/mnt/ucm", "off", 0)]:
        result = CliRunner().invoke(doctor, [str(tmp_path), "--remote", url, "--json"])
        findings = {each["subject"]: each["status"] for each in json.loads(result.stdout)["findings"]}
        assert (findings[f"remote {url}"], result.exit_code) == (status, exit_code)
