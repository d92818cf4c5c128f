"""Turns blocks of this process's tiers into a remote's values."""

import contextlib

import numpy as np

from ucm.base.arrays import Int64s, Keys, Mask, Rows
from ucm.base.family import Family
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.cells import sealed
from ucm.storage_backends.nvme.format import block_tags, cell_bytes, cell_tags
from ucm.store.books.index import DISK, HOST
from ucm.store.local.tiers import Tiers
from ucm.store.remote.values import HEADER_BYTES, Format, Sealer, header_of
from ucm.transfer.executors.files import FilesExecutor


def pack(tiers: Tiers, files: FilesExecutor, form: Format, family: Family, keys: Keys) -> tuple[Mask, list[memoryview]]:
    """Which blocks are still here, and their values. It holds them only while it copies, and counts as no use."""
    index, host = tiers.index, tiers.memory[HOST]
    with tiers.lock:
        rows = index.find(keys)
        is_here = index.is_in(rows, HOST | DISK) & index.are_of(rows, family)
        in_host = np.flatnonzero(is_here & index.is_in(rows, HOST))
        on_disk = np.flatnonzero(is_here & ~index.is_in(rows, HOST))
        owners = index.owners[rows]
        held = host.hold(family, in_host, rows[in_host])
        index.pin(rows[on_disk])
    try:
        addresses = np.zeros(len(keys), np.int64)
        addresses[in_host] = held.packed().addresses
        if len(on_disk):
            buffer = Mapping(len(on_disk) * family.block_bytes)
            addresses[on_disk] = buffer.address + np.arange(len(on_disk)) * family.block_bytes
            is_here[on_disk] = _read(tiers, files, rows[on_disk], addresses[on_disk])
        return is_here, _values(form, family, keys[is_here], addresses[is_here], owners[is_here].tolist())
    finally:
        with tiers.lock:
            host.release(held)
            tiers.unpin(rows[on_disk])


def _read(tiers: Tiers, files: FilesExecutor, rows: Rows, addresses: Int64s) -> Mask:
    """Which of the blocks came whole."""
    assert tiers.disk is not None
    disk, intact = tiers.disk.tier, np.zeros(len(rows), np.bool_)
    with tiers.lock:
        present = np.flatnonzero(disk.has(rows))
        runs = disk.hold(present, rows[present]) if len(present) else []
    try:
        with contextlib.suppress(OSError):
            if runs:
                files.check(runs, None, addresses)
            for run in runs:
                intact[run.positions] = run.intact
    finally:
        with tiers.lock:
            disk.release(runs)
    return intact


def _values(form: Format, family: Family, keys: Keys, addresses: Int64s, owners: list[int]) -> list[memoryview]:
    """In memory of their own, since a remote that timed out may go on reading it."""
    pages, tags = family.pages_at(addresses), cell_tags(block_tags(keys, 0), np.arange(family.layers))
    values = np.empty((len(keys), form.value_bytes(family)), np.uint8)
    sealer = form.cipher and Sealer(form.cipher, family, range(family.layers))
    plain = np.empty(family.layers * cell_bytes(family) if sealer else 0, np.uint8)
    for at, (name, value) in enumerate(zip(form.names_of(family, keys), values, strict=True)):
        value.data[:HEADER_BYTES] = header_of(owners[at])
        body, block = value[HEADER_BYTES:], slice(at, at + 1)
        sealed(plain if sealer else body, pages.blocks(block), tags.blocks(block), family)
        if sealer:
            sealer.seal(name, plain, body)
    return [value.data for value in values]
