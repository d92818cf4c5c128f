"""Finds values in one remote: those of a prompt, and those of an owner."""

import numpy as np

from ucm.base.arrays import Keys, Mask, leading
from ucm.base.family import Family
from ucm.base.owners import UNKNOWN_OWNER
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.remote import FIRST_ROOT, ROOT, Places, Remote
from ucm.store.remote.values import HEADER_BYTES, Format, owner_in, prefix_of


def stored_in(formats: list[Format], family: Family, keys: Keys, remote: Remote) -> Mask:
    if not family.is_chained:
        stored = np.zeros(len(keys), np.bool_)
        for each in formats:
            if not stored.all():
                stored[~stored] = remote.contains(each.names_of(family, keys[~stored]))
        return stored
    # A chain may change its format anywhere, so it ends only where no format goes on.
    known, turn, fruitless_turns = 0, 0, 0
    while known < len(keys) and fruitless_turns < len(formats):
        each = formats[turn % len(formats)]
        if turn == 0 or remote.contains(each.names_of(family, keys[known : known + 1]))[0]:
            found = _chain_length(each.names_of(family, keys[known:]), remote)
        else:
            found = 0
        known, turn, fruitless_turns = known + found, turn + 1, 1 if found else fruitless_turns + 1
    return np.arange(len(keys)) < known


def _chain_length(names: list[str], remote: Remote) -> int:
    """Where each name costs a request, this searches for the end. A hole then shows only in the load."""
    known, limit = 0, len(names)  # those before `known` are stored, and the one at `limit` is not
    while known < limit:
        probes = np.unique(np.linspace(known, limit - 1, min(remote.names_per_lookup, limit - known)).astype(int))
        found = leading(np.array(remote.contains([names[at] for at in probes]), np.bool_))
        known, limit = probes[found - 1] + 1 if found else known, probes[found] if found < len(probes) else limit
    return int(known)


def remove_values(tenant: str | None, model: str | None, owner: int | None, remote: Remote) -> int:
    """None stands for any. Values of the first format name no owner, so they always go."""
    try:
        deleted = remote.clear(prefix_of(FIRST_ROOT, tenant, model))
    finally:  # a dead node must not spare the others' values
        prefix = prefix_of(ROOT, tenant, model)
        newer = remote.clear(prefix) if owner is None else _remove_owned(prefix, owner, remote)
    return deleted + newer


def _remove_owned(prefix: str, owner: int, remote: Remote) -> int:
    """Reads each value's own header, since a remote could evict a list of them. One that is unreadable goes too."""
    deleted = 0
    for names in remote.pages_of_names(prefix):
        buffer = Mapping(len(names) * HEADER_BYTES)
        places = Places(buffer, range(0, buffer.size_bytes, HEADER_BYTES), HEADER_BYTES)
        sizes = remote.read(names, 0, places)
        if None in sizes and remote.why_partly_down:
            raise ConnectionError(remote.why_partly_down)
        owners = [owner_in(bytes(header)) for header in places.views()]
        doomed = [at for at, each in enumerate(owners) if each in (owner, UNKNOWN_OWNER)]
        if doomed:
            remote.delete([names[at] for at in doomed])
        deleted += sum(sizes[at] is not None for at in doomed)
    return deleted
