"""Nominal figures of common accelerators. A real machine reaches less; `ucm bench` measures one."""

import re
from dataclasses import dataclass

from ucm.base.checks import one_of
from ucm.base.sizes import GIB

# One direction of sixteen lanes, before protocol overhead.
_PCIE3, _PCIE4, _PCIE5 = 16e9, 32e9, 64e9
_NVLINK_C2C = 450e9


@dataclass(frozen=True)
class Accelerator:
    name: str
    memory_bytes: int
    memory_bytes_per_s: float
    flops: float  # per second, dense, on 16-bit numbers
    link_bytes_per_s: float  # host to device


# The name, memory in GiB, its speed in TB/s, TFLOP/s and link.
# Makers say "GB" for GiB, except where a figure here has a fraction.
_PARTS = (
    ("t4", 16, 0.32, 65, _PCIE3),
    ("v100", 32, 0.9, 125, _PCIE3),
    ("a10", 24, 0.6, 125, _PCIE4),
    ("a100-40gb", 40, 1.56, 312, _PCIE4),
    ("a100", 80, 2.04, 312, _PCIE4),
    ("a800", 80, 2.04, 312, _PCIE4),
    ("l4", 24, 0.3, 121, _PCIE4),
    ("l20", 48, 0.86, 119.5, _PCIE4),
    ("l40s", 48, 0.86, 362, _PCIE4),
    ("h20", 96, 4.0, 148, _PCIE5),
    ("h100", 80, 3.35, 989, _PCIE5),
    ("h100-pcie", 80, 2.0, 756, _PCIE5),
    ("h100-nvl", 94, 3.9, 835, _PCIE5),
    ("h800", 80, 3.35, 989, _PCIE5),
    ("h200", 140.4, 4.8, 989, _PCIE5),
    ("gh200", 96, 4.0, 989, _NVLINK_C2C),
    ("b200", 179.1, 8.0, 2250, _PCIE5),
    ("rtx-3090", 24, 0.94, 71, _PCIE4),
    ("rtx-4090", 24, 1.01, 165, _PCIE4),
    ("rtx-5090", 32, 1.79, 209.5, _PCIE5),
    ("mi210", 64, 1.6, 181, _PCIE4),
    ("mi250x", 128, 3.2, 383, _PCIE4),
    ("mi300x", 192, 5.3, 1307, _PCIE5),
    ("mi325x", 256, 6.0, 1307, _PCIE5),
    ("mi355x", 288, 8.0, 2500, _PCIE5),
    ("ascend-910", 32, 1.2, 256, _PCIE4),
    ("ascend-910b", 64, 1.6, 313, _PCIE4),
    ("ascend-910b2", 64, 1.6, 376, _PCIE4),
    ("ascend-910b4", 32, 0.8, 280, _PCIE4),
    ("ascend-910c", 128, 3.2, 752, _PCIE5),
)
ACCELERATORS = {
    name: Accelerator(name, int(gib * GIB), tb_per_s * 1e12, tflops * 1e12, link)
    for name, gib, tb_per_s, tflops, link in _PARTS
}

_IMPLIED = re.compile(r"nvidia|geforce|tesla|rtx|amd|instinct|huawei|ascend|sxm\d?|hbm\de?|[^a-z0-9]")


def find_accelerator(name: str) -> Accelerator:
    """Case, punctuation, the maker and a matching memory size do not count: "NVIDIA H100 80GB HBM3" is "h100"."""
    wanted = _bare(name).replace("910b3", "910b")
    for part in ACCELERATORS.values():
        sizes = {round(part.memory_bytes / GIB), -(-part.memory_bytes // GIB)}
        if re.fullmatch(rf"{_bare(part.name)}(({'|'.join(map(str, sizes))})(gi?b?)?)?", wanted):
            return part
    return ACCELERATORS[one_of("accelerator", name, ACCELERATORS)]


def _bare(name: str) -> str:
    return "".join(_IMPLIED.sub("", word) for word in re.split(r"[\s_-]+", name.lower()))
