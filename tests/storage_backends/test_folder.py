"""Whose a folder is, and how it is read and written."""

import errno
import os
import struct
import subprocess

import pytest
import torch

import ucm
from tests.support.engine import Engine, spec_with
from tests.support.faults import python_command, regions, snapshot
from ucm import _native


def test_a_foreign_folder_is_refused_and_left_untouched(open_store, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "thesis.tex").write_text("years of work")
    before = snapshot(theirs)
    with pytest.raises(ucm.FolderError, match=r"not a UCM store.*thesis\.tex"):
        open_store(disk_path=[tmp_path / "new", theirs], disk_size="8MiB")
    assert snapshot(theirs) == before and not (tmp_path / "new").exists()
    with pytest.raises(ucm.FolderError, match="not a folder"):
        open_store(disk_path=theirs / "thesis.tex", disk_size="8MiB")


@pytest.mark.parametrize("told_by", ["identity", "region"])
def test_a_newer_format_is_refused_and_left_untouched(open_store, folder, told_by):
    folder.mkdir()
    if told_by == "identity":
        text = b"ucm-store 4 " + b"ab" * 16
        (folder / "ucm-store.id").write_bytes(b"%s %08x\n" % (text, _native.crc32c(text)))
    else:
        stamp = b"UCMSEG\r\n" + struct.pack("<I", 4) + bytes(16)
        (folder / f"region-{1:016x}-{0:08x}.ucm").write_bytes(stamp + struct.pack("<I", _native.crc32c(stamp)))
    before = snapshot(folder)
    with pytest.raises(ucm.FolderError, match="format version 4, newer"):
        open_store(disk_size="8MiB")
    assert snapshot(folder) == before


def test_a_folder_is_held_until_its_process_dies(open_store, folder):
    script = """
        import os, ucm
        store = ucm.open(disk_path=sys.argv[1], disk_size="8MiB")
        if not os.fork():  # a worker that outlives its parent
            print(flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(python_command(script, folder), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        with pytest.raises(ucm.FolderError, match="in use"):
            open_store(disk_size="8MiB")
        child.kill(), child.wait()
        open_store(disk_size="8MiB")
    with pytest.raises(ucm.FolderError, match="in use"):
        open_store(disk_size="8MiB")


def test_files_are_private_and_other_files_in_a_store_are_kept(open_store, tmp_path):
    folder = tmp_path / "größe [b] $HOME"
    with open_store(disk_path=folder, disk_size="8MiB") as store:
        Engine(store).save(Engine(store).keys(2))
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])
    (folder / "notes.txt").write_text("mine")
    assert open_store(disk_path=folder, disk_size="8MiB").clear() == 2
    assert (folder / "notes.txt").read_text() == "mine" and not regions(folder)


def test_odd_sized_blocks_from_unaligned_buffers(open_store):
    spec = spec_with(layers=1, dtype="uint8", groups=[ucm.LayerGroup([0], page_shape=[3_098_112])])

    def unaligned(_, shape, dtype):
        return torch.zeros(shape[0] * shape[1] + 3, dtype=dtype)[3:].view(shape)

    engine = Engine(open_store(disk_size="64MiB"), spec, pages=3, make_layer=unaligned)
    assert engine.save(engine.keys(3)) == engine.load(engine.keys(3)) == 3


def test_a_filesystem_that_refuses_direct_io_is_used_and_named(open_store, folder, monkeypatch, caplog):
    def refusing(real):
        def call(path, flags, *rest, **named):
            if flags & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(path, flags, *rest, **named)

        return call

    monkeypatch.setattr(os, "open", refusing(os.open))
    monkeypatch.setattr(_native, "new_file", refusing(_native.new_file))
    engine = Engine(store := open_store(disk_size="8MiB"))
    assert engine.save(engine.keys(9)) == engine.load(engine.keys(9)) == 9
    assert "refuses direct I/O" in store.stats().io_paths[str(folder)] and "refuses direct I/O" in caplog.text
