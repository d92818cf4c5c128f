"""A block as a remote holds it. docs/cluster.md describes the names and the bytes."""

import struct
from collections.abc import Iterator
from hashlib import blake2b, sha256
from typing import NamedTuple

import numpy as np

from ucm import _native
from ucm.base.arrays import Bytes, Keys
from ucm.base.cipher import OVERHEAD_BYTES, Cipher
from ucm.base.family import Family
from ucm.base.keys import label_bytes
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.sizes import KIB
from ucm.storage_backends.nvme.format import cell_bytes
from ucm.storage_backends.remote import ANY_FOLDER, FIRST_ROOT, ROOT

HEADER_BYTES = 16

_HEADER = struct.Struct("<4sQ")  # and a CRC
_LEAST_SECTION_BYTES = 32 * KIB
_LONG_SECTION_LAYERS = 8


class Span(NamedTuple):
    """Layers that lie side by side in a value."""

    layers: range
    start: int
    size_bytes: int


class Format:
    """How blocks are named and laid out. Each key has a format of its own, whose names no other has."""

    def __init__(self, root: str, cipher: Cipher | None = None) -> None:
        self.root = root
        self.cipher = cipher
        self._header_bytes = 0 if root == FIRST_ROOT else HEADER_BYTES
        self._naming_key = cipher.derive(b"ucm remote names") if cipher else None

    def names_of(self, family: Family, keys: Keys) -> list[str]:
        prefix, data = prefix_of(self.root, family.tenant, family.model), np.ascontiguousarray(keys).tobytes()
        ends = [data[at : at + 32] for at in range(0, len(data), 32)]
        if self._naming_key:
            ends = [blake2b(end, digest_size=32, key=self._naming_key).digest() for end in ends]
        return [f"{prefix}{digits[:2]}/{digits}" for digits in map(bytes.hex, ends)]

    def value_bytes(self, family: Family) -> int:
        return self._header_bytes + self.span_of(family, range(family.layers)).size_bytes

    def span_of(self, family: Family, layers: range) -> Span:
        """The fewest bytes that give these layers. With a key, those are whole sections."""
        cell = cell_bytes(family)
        if not self.cipher:
            return Span(layers, self._header_bytes + layers.start * cell, len(layers) * cell)
        sections = list(sections_of(family))
        numbers = [at for at, each in enumerate(sections) if each.start < layers.stop and layers.start < each.stop]
        layers = range(sections[numbers[0]].start, sections[numbers[-1]].stop)
        start = self._header_bytes + layers.start * cell + numbers[0] * OVERHEAD_BYTES
        return Span(layers, start, len(layers) * cell + len(numbers) * OVERHEAD_BYTES)


def formats_of(cipher: Cipher | None) -> list[Format]:
    """Those that a host loads, with the one that it writes first. With a key, it trusts nothing plain."""
    if cipher:
        return [Format(ROOT, each) for each in (cipher, *cipher.former)]
    return [Format(ROOT), Format(FIRST_ROOT)]


def prefix_of(root: str, tenant: str | None, model: str | None) -> str:
    """None stands for any."""
    folders = [root, _folder_of(tenant), _folder_of(model)]
    while folders[-1] == ANY_FOLDER:
        folders.pop()
    return "".join(f"{folder}/" for folder in folders)


def header_of(owner: int) -> bytes:
    fields = _HEADER.pack(b"UCMV", owner)
    return fields + _native.crc32c(fields).to_bytes(4, "little")


def owner_in(header: bytes) -> int:
    _, owner = _HEADER.unpack_from(header)
    return int(owner) if header == header_of(owner) else UNKNOWN_OWNER


def sections_of(family: Family) -> Iterator[range]:
    """Where a load may cut a value. Short sections let compute start soon, and long ones cost few requests."""
    start, least_layers = 0, -(-_LEAST_SECTION_BYTES // cell_bytes(family))
    while start < family.layers:
        stop = min(family.layers, start + max(least_layers, min(start, _LONG_SECTION_LAYERS)))
        yield range(start, stop)
        start = stop


class Sealer:
    """Moves one span of blocks between plain cells and the encrypted sections of their values."""

    def __init__(self, cipher: Cipher, family: Family, layers: range) -> None:
        self._cipher = cipher
        self._places: list[tuple[bytes, slice, slice]] = []  # each section's context, plain bytes and sealed bytes
        plain = sealed = slice(0)
        for section in sections_of(family):
            if section.start in layers:
                size_bytes = len(section) * cell_bytes(family)
                plain = slice(plain.stop, plain.stop + size_bytes)
                sealed = slice(sealed.stop, sealed.stop + size_bytes + OVERHEAD_BYTES)
                self._places.append((b"/%d" % section.start, plain, sealed))

    def seal(self, name: str, cells: Bytes, sections: Bytes) -> None:
        for context, plain, sealed in self._places:
            self._cipher.seal_into(cells[plain], name.encode() + context, sections[sealed])

    def open(self, name: str, sections: Bytes, cells: Bytes) -> bool:
        return all(
            self._cipher.open_into(sections[sealed], name.encode() + context, cells[plain])
            for context, plain, sealed in self._places
        )


def batches(count: int, size_bytes: int, batch_bytes: int) -> list[slice]:
    """Of so many blocks, where each takes `size_bytes`."""
    step = max(1, round(batch_bytes / size_bytes))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _folder_of(label: str | None) -> str:
    if label is None:
        return ANY_FOLDER
    return sha256(label_bytes("a name", label)).hexdigest()[:32]
