"""A block as a remote holds it. docs/disk-format.md describes the names and the bytes."""

from hashlib import sha256

import numpy as np

from ucm.base.arrays import Keys
from ucm.base.family import Family
from ucm.base.keys import label_bytes
from ucm.storage_backends.nvme.format import cell_bytes

_BATCH_BYTES = 2 << 20


def prefix_of(tenant: str, model: str | None) -> str:
    labels = [tenant] if model is None else [tenant, model]
    return "ucm1/" + "".join(sha256(label_bytes("a name", label)).hexdigest()[:32] + "/" for label in labels)


def names_of(family: Family, keys: Keys) -> list[str]:
    prefix, digits = prefix_of(family.tenant, family.model), np.ascontiguousarray(keys).tobytes().hex()
    return [f"{prefix}{digits[at : at + 2]}/{digits[at : at + 64]}" for at in range(0, len(digits), 64)]


def value_bytes(family: Family) -> int:
    return family.layers * cell_bytes(family)


def batches(family: Family, count: int) -> list[slice]:
    step = max(1, _BATCH_BYTES // value_bytes(family))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
