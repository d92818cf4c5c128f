"""Checks the tiers' sizes against each other and the machine."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.sizes import MAX_SIZE_BYTES, format_size
from ucm.storage_backends.memory import available_bytes
from ucm.storage_backends.nvme.drive import MIN_BUDGET_BYTES
from ucm.storage_backends.nvme.folder import explained
from ucm.storage_backends.nvme.survey import region_bytes

_log = logging.getLogger(__name__)


class Shortfall(NamedTuple):
    """A file system with less room than its folders' share of disk_size."""

    folders: list[Path]
    reason: str
    may_be_recent: bool  # a store is there, and other files may have grown beside it


def check_budgets(settings: Settings) -> None:
    check_sizes(settings)
    check_memory(settings)
    if settings.disk_path and not settings.disk_size:
        _log.warning("disk_path is set but disk_size is not, so the disk tier is off")
    for shortfall in disk_shortfalls(settings):
        _log.warning("%s; writes will fail once it is full", shortfall.reason)


def check_sizes(settings: Settings) -> None:
    if not (settings.gpu_size or settings.host_size or settings.disk_size or settings.remote):
        raise InvalidArgumentError("no tier has a size: set host_size, disk_size with disk_path, or gpu_size")
    if settings.disk_size and not settings.disk_path:
        raise InvalidArgumentError("disk_size is set, but disk_path names no folder")
    check_disk_size(settings)
    if needs_staging(settings) and not settings.staging_size:
        raise InvalidArgumentError("staging_size cannot be 0 when there is a disk or remote tier and no host tier")


def check_memory(settings: Settings, returning_bytes: int = 0) -> None:
    """`returning_bytes` are about to come free."""
    name = "staging_size" if needs_staging(settings) else "host_size"
    if (size_bytes := getattr(settings, name)) > (limit_bytes := available_bytes() + returning_bytes):
        raise InvalidArgumentError(
            f"{name} is {format_size(size_bytes)}, but only {format_size(limit_bytes)} of memory is available "
            "to this process (free memory, or its cgroup's limit)"
        )


def check_disk_room(settings: Settings) -> None:
    """For a daemon, which will fill its tier. A restart is not refused because other files have taken the room."""
    for shortfall in disk_shortfalls(settings):
        if not shortfall.may_be_recent:
            raise InvalidArgumentError(shortfall.reason)


def disk_shortfalls(settings: Settings) -> Iterator[Shortfall]:
    if settings.disk_size in (0, MAX_SIZE_BYTES):  # the latter stands for no budget
        return
    by_device = defaultdict[int, list[Path]](list)
    for path in settings.disk_path:
        with explained(path):
            by_device[nearest_existing(path).stat().st_dev].append(path)
    for folders in by_device.values():
        with explained(folders[0]):
            usage = shutil.disk_usage(nearest_existing(folders[0]))
            held_bytes = sum(region_bytes(path) for path in folders if path.is_dir())
        wanted_bytes = settings.disk_size * len(folders) // len(settings.disk_path)
        if usage.total and wanted_bytes > usage.free + held_bytes:  # some file systems report no size
            reason = (
                f"disk_size needs {format_size(wanted_bytes)} for {' and '.join(map(str, folders))}, "
                f"but that file system has room for {format_size(usage.free + held_bytes)}"
            )
            yield Shortfall(folders, reason, may_be_recent=held_bytes > 0 and wanted_bytes <= usage.total)


def nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())


def check_disk_size(settings: Settings) -> None:
    if 0 < settings.disk_size < MIN_BUDGET_BYTES * len(settings.disk_path):
        raise InvalidArgumentError(f"disk_size must be at least {format_size(MIN_BUDGET_BYTES)} for each folder")


def needs_staging(settings: Settings) -> bool:
    return bool(settings.disk_size or settings.remote) and not settings.host_size
