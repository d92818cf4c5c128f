"""Checks the tiers' sizes against each other and the machine."""

import logging

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.sizes import format_size
from ucm.storage_backends.memory import available_bytes
from ucm.storage_backends.nvme.drive import MIN_BUDGET_BYTES

_log = logging.getLogger(__name__)


def check_budgets(settings: Settings) -> None:
    if not (settings.gpu_size or settings.host_size or settings.disk_size or settings.remote):
        raise InvalidArgumentError("no tier has a size: set host_size, disk_size with disk_path, or gpu_size")
    if settings.disk_size and not settings.disk_path:
        raise InvalidArgumentError("disk_size is set, but disk_path names no folder")
    check_disk_size(settings)
    if settings.disk_path and not settings.disk_size:
        _log.warning("disk_path is set but disk_size is not, so the disk tier is off")
    name = "staging_size" if needs_staging(settings) else "host_size"
    if name == "staging_size" and not settings.staging_size:
        raise InvalidArgumentError("staging_size cannot be 0 when there is a disk or remote tier and no host tier")
    if (size_bytes := getattr(settings, name)) > (limit_bytes := available_bytes()):
        raise InvalidArgumentError(
            f"{name} is {format_size(size_bytes)}, but only {format_size(limit_bytes)} of memory is available "
            "to this process (free memory, or its cgroup's limit)"
        )


def check_disk_size(settings: Settings) -> None:
    if 0 < settings.disk_size < MIN_BUDGET_BYTES * len(settings.disk_path):
        raise InvalidArgumentError(f"disk_size must be at least {format_size(MIN_BUDGET_BYTES)} for each folder")


def needs_staging(settings: Settings) -> bool:
    return bool(settings.disk_size or settings.remote) and not settings.host_size
