"""Compares the releases of a daemon and its client."""

import re

from ucm.base.version import VERSION

_SILENT_RELEASE = "0.1.0"  # it sends no version


def release_of(sent: str) -> str:
    """Fit for a log or a message, whatever the other side sent."""
    return re.sub(r"[^\w.+-]", "?", sent[:32], flags=re.ASCII) or _SILENT_RELEASE


def is_older(release: str, than: str = VERSION) -> bool:
    return _numbers(release) < _numbers(than)


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]
