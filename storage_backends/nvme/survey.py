"""Describes a folder by reading its headers. It takes no lock and writes nothing, so a store may be running."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ucm.base.errors import FolderError
from ucm.storage_backends.nvme import folder
from ucm.storage_backends.nvme.format import Identity
from ucm.storage_backends.nvme.region import regions_in
from ucm.storage_backends.nvme.scan import scan


@dataclass
class Survey:
    format_version: int
    key_ids: list[str]  # none if it is not encrypted
    regions: int = 0
    file_bytes: int = 0
    blocks_by_model: Counter[str] = field(default_factory=Counter)
    bytes_by_model: Counter[str] = field(default_factory=Counter)


def existing_identity(path: Path) -> Identity:
    """For commands that look after a store, and must not create one."""
    if not path.exists():
        raise FolderError(f"there is no store at {path}: the folder does not exist")
    with folder.explained(path):
        identity = folder.identify(path)
    if identity is None:
        raise FolderError(f"there is no store at {path}: the folder holds nothing of UCM's")
    return identity


def region_bytes(path: Path) -> int:
    return sum(region.size_bytes for region in regions_in(path))


def survey(path: Path, on_progress: Callable[[int], None], owner: int | None = None) -> Survey:
    """With an owner, it counts only that one's blocks. Progress comes in bytes of regions."""
    identity = existing_identity(path)
    with folder.explained(path):
        found = Survey(identity.version, folder.key_ids_of(path))
        for region in regions_in(path):
            found.regions += 1
            found.file_bytes += region.size_bytes
            for header, _ in scan(region, identity.store_id, {}):
                is_counted = header.live if owner is None else header.live & (header.owners == np.uint64(owner))
                if blocks := int(is_counted.sum()):
                    family = header.segment.family
                    found.blocks_by_model[family.model] += blocks
                    found.bytes_by_model[family.model] += blocks * family.block_bytes
            on_progress(region.size_bytes)
    return found
