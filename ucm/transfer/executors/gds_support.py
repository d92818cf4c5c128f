"""Whether GPUDirect Storage would be true DMA for a folder. Where it is not, cuFile silently reads through the host."""

import os
import re
from pathlib import Path

_LOCAL = ("ext4", "xfs")
_NETWORKED = ("beegfs", "gpfs", "lustre", "wekafs")
_NFS = ("nfs", "nfs4")
_P2P_SETTING = re.compile(r'^\s*"use_pci_p2pdma"\s*:\s*true', re.MULTILINE)  # the file is JSON with comments

ROOT = Path("/")


def why_no_kvikio() -> str | None:
    try:
        import kvikio  # noqa: F401
    except Exception as error:  # a missing native library does not raise ImportError
        return f"kvikio cannot be imported ({error}): install UCM with its cuda12 or cuda13 extra"
    return None


def why_no_dma(folder: Path) -> str | None:
    # This comes first: without a driver, loading cuFile can hang.
    has_module = (ROOT / "proc/driver/nvidia-fs").exists()
    if not has_module and not ((ROOT / "proc/driver/nvidia").exists() and _is_p2p_enabled()):
        return "the nvidia-fs kernel module is not loaded, and cufile.json does not turn use_pci_p2pdma on"
    if reason := _why_unfit(folder, has_module) or why_no_kvikio():
        return reason
    import kvikio.defaults

    if kvikio.defaults.is_compat_mode_preferred():
        return "kvikio is in compatibility mode (no libcufile, WSL, no /run/udev, or KVIKIO_COMPAT_MODE)"
    return None


def _is_p2p_enabled() -> bool:
    """From CUDA 12.8 on, the kernel's own peer-to-peer DMA serves NVMe drives."""
    if setting := os.environ.get("CUFILE_USE_PCIP2PDMA"):
        return setting.lower() == "true"
    path = Path(os.environ.get("CUFILE_ENV_PATH_JSON") or ROOT / "etc/cufile.json")
    return path.is_file() and bool(_P2P_SETTING.search(path.read_text(errors="replace")))


def _why_unfit(folder: Path, has_module: bool) -> str | None:
    device, kind, options = _mount_of(folder)
    if has_module and (kind in _NETWORKED or (kind in _NFS and "proto=rdma" in options)):
        return None
    if kind not in _LOCAL:
        return f"cuFile has no DMA for its file system, {kind}"
    if kind == "ext4" and {"data=journal", "data=writeback"} & set(options):
        return "ext4 is not mounted with data=ordered"
    if not _is_nvme(ROOT / "sys/dev/block" / device, may_be_raid=has_module):
        return "it is not on an NVMe drive"
    return None


def _mount_of(folder: Path) -> tuple[str, str, list[str]]:
    """Its device's numbers, its file system and that one's options. A later mount hides an earlier one."""
    found, depth = ("", "unknown", list[str]()), -1
    for line in (ROOT / "proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, system = line.partition(" - ")
        device, escaped = mount.split()[2], mount.split()[4]
        place = Path(re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), escaped))
        if folder.is_relative_to(place) and len(place.parts) >= depth:
            found, depth = (device, system.split()[0], system.split()[-1].split(",")), len(place.parts)
    return found


def _is_nvme(device: Path, may_be_raid: bool) -> bool:
    name = device.resolve().name
    if may_be_raid and name.startswith("md") and (members := list(device.glob("slaves/*"))):
        return all(member.name.startswith("nvme") for member in members)
    return name.startswith("nvme")
