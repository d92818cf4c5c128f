"""A block as a remote holds it. docs/disk-format.md describes the names and the bytes."""

from hashlib import sha256

import numpy as np

from ucm.base.arrays import Keys, leading
from ucm.base.family import Family
from ucm.base.keys import label_bytes
from ucm.storage_backends.nvme.format import cell_bytes
from ucm.storage_backends.remote import ANY_FOLDER, Remote

_BATCH_BYTES = 2 << 20


def prefix_of(tenant: str | None, model: str | None) -> str:
    """None stands for any."""
    folders = [_folder_of(tenant), _folder_of(model)]
    while folders and folders[-1] == ANY_FOLDER:
        folders.pop()
    return "ucm1/" + "".join(f"{folder}/" for folder in folders)


def names_of(family: Family, keys: Keys) -> list[str]:
    prefix, digits = prefix_of(family.tenant, family.model), np.ascontiguousarray(keys).tobytes().hex()
    return [f"{prefix}{digits[at : at + 2]}/{digits[at : at + 64]}" for at in range(0, len(digits), 64)]


def value_bytes(family: Family) -> int:
    return family.layers * cell_bytes(family)


def batches(family: Family, count: int) -> list[slice]:
    step = max(1, _BATCH_BYTES // value_bytes(family))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def stored_in(names: list[str], is_chained: bool, remote: Remote) -> list[bool]:
    """Where each name costs a request, a chain is searched for its end. A hole then shows only in the load."""
    if not is_chained:
        return remote.contains(names)
    known, limit = 0, len(names)  # those before `known` are stored, and the one at `limit` is not
    while known < limit:
        probes = np.unique(np.linspace(known, limit - 1, min(remote.names_per_lookup, limit - known)).astype(int))
        found = leading(np.array(remote.contains([names[at] for at in probes]), np.bool_))
        known, limit = probes[found - 1] + 1 if found else known, probes[found] if found < len(probes) else limit
    return [at < known for at in range(len(names))]


def _folder_of(label: str | None) -> str:
    if label is None:
        return ANY_FOLDER
    return sha256(label_bytes("a name", label)).hexdigest()[:32]
