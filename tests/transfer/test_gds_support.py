"""Each folder is judged by the machine's own files, here those of made-up machines."""

import sys
import types
from pathlib import Path

import pytest

from ucm.transfer.executors import gds_support
from ucm.transfer.executors.gds import Gds

MOUNTS = r"""1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 259:1 / /nvme rw shared:1 - xfs /dev/nvme0n1p1 rw
3 2 0:40 / /nvme/zfs rw - zfs tank rw
4 1 259:1 / /journal\040led rw - ext4 /dev/nvme0n1p1 rw,data=journal
5 1 9:0 / /raid rw - ext4 /dev/md0 rw
6 1 0:50 / /rdma rw - nfs server:/ rw,proto=rdma
7 1 0:51 / /tcp rw - nfs server:/ rw,proto=tcp
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for folder in (
        "proc/self",
        "proc/driver/nvidia",
        "etc",
        "sys/dev/block",
        "sda1",
        "nvme0n1p1",
        "md0/slaves/nvme1n1",
    ):
        (tmp_path / folder).mkdir(parents=True)
    for numbers, name in {"8:1": "sda1", "259:1": "nvme0n1p1", "9:0": "md0"}.items():
        (tmp_path / "sys/dev/block" / numbers).symlink_to(tmp_path / name)
    (tmp_path / "proc/self/mountinfo").write_text(MOUNTS)
    defaults = types.SimpleNamespace(is_compat_mode_preferred=lambda: False)  # the real one can hang with no driver
    monkeypatch.setitem(sys.modules, "kvikio", types.SimpleNamespace(defaults=defaults))
    monkeypatch.setitem(sys.modules, "kvikio.defaults", defaults)
    monkeypatch.setattr(gds_support, "ROOT", tmp_path)
    return tmp_path


def with_dma():
    folders = ["/home", "/nvme", "/nvme/zfs", "/journal led", "/raid", "/rdma", "/tcp"]
    return [folder for folder in folders if not gds_support.why_no_dma(Path(folder, "ucm"))]


def test_the_module_serves_only_the_file_systems_that_it_knows(machine):
    assert with_dma() == []
    (machine / "proc/driver/nvidia-fs").mkdir()
    assert with_dma() == ["/nvme", "/raid", "/rdma"]


def test_the_kernels_own_dma_needs_no_module(machine):
    (machine / "etc/cufile.json").write_text('{"properties": {\n// "use_pci_p2pdma": true\n"use_pci_p2pdma": false}}')
    assert with_dma() == []
    (machine / "etc/cufile.json").write_text('{"properties": {\n// for NVMe\n  "use_pci_p2pdma": true}}')
    assert with_dma() == ["/nvme"]


def test_each_folder_is_described_by_itself(machine):
    (machine / "proc/driver/nvidia-fs").mkdir()
    gds = Gds(types.SimpleNamespace(why_portable="", allocate=None), "auto")
    gds.add_folders([Path("/nvme/ucm"), Path("/nvme/zfs/ucm")])
    assert gds.describe() == (
        "from /nvme/ucm by GPUDirect Storage; "
        "from /nvme/zfs/ucm through pinned host memory, because cuFile has no DMA for its file system, zfs"
    )
    assert gds.close(10) and not gds.is_all_dma
