"""What is mounted where, and what should be."""

import re
from pathlib import Path
from typing import NamedTuple

MOUNTED = Path("/proc/self/mounts")
PLANNED = Path("/etc/fstab")


class Mount(NamedTuple):
    point: Path
    kind: str
    options: list[str]

    @property
    def remembers_misses(self) -> bool:
        """See lookupcache in nfs(5). The kernel prints "positive" as "pos"."""
        asks_again = any(option.startswith(("lookupcache=pos", "lookupcache=none")) for option in self.options)
        return self.kind in ("nfs", "nfs4") and not asks_again


def mounts_above(path: Path, table: Path) -> list[Mount]:
    """Those that hold a resolved path, with the one in effect last."""
    try:
        lines = table.read_text(errors="surrogateescape").splitlines()
    except (FileNotFoundError, PermissionError):
        return []
    mounts, holders = [], {str(folder) for folder in (path, *path.parents)}
    for line in lines:
        fields = line.split()
        if len(fields) < 3 or fields[0].startswith("#"):
            continue
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[1]).rstrip("/") or "/"
        if point in holders:
            mounts.append(Mount(Path(point), fields[2], "".join(fields[3:4]).split(",")))
    return sorted(mounts, key=lambda mount: len(mount.point.parts))
