"""A folder that several hosts mount, over NFS or the like. A rename publishes each block, so no lock is needed."""

import contextlib
import errno
import itertools
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import KIB, MIB
from ucm.storage_backends.remote import ANY_FOLDER, PAGE_NAMES, ROOTS, Limits, Pace, Places, Remote, mounts

_SWEEPS_PER_TTL = 8


class SharedFolder(Remote):
    names_per_lookup = 256
    pace = Pace(128 * KIB, 2 * MIB, 8)

    def __init__(self, url: str, limits: Limits) -> None:
        self._root = Path(unquote(url.removeprefix("file://")))
        if not self._root.is_absolute():
            raise InvalidArgumentError("it must be file:// and an absolute path")
        self._ttl_s = limits.ttl_s
        self._swept_at = 0.0
        self._mount_points = frozenset[Path]()  # all that have held the root, or should
        self.remembers_misses: bool | None = None  # until the first ping

    def ping(self) -> None:
        """Without its mount, the same path leads to this host's own disk."""
        root = Path(os.path.realpath(self._root))
        _open_folder(root if root.exists() else root.parent)  # first, since it may set off an automount
        mounted = mounts.mounts_above(root, mounts.MOUNTED)
        self._mount_points |= {mount.point for mount in mounted + mounts.mounts_above(root, mounts.PLANNED)}
        for point in self._mount_points - {mount.point for mount in mounted} - {Path("/")}:
            raise FileNotFoundError(f"{point} is not mounted")
        self.remembers_misses = bool(mounted) and mounted[-1].remembers_misses

    def contains(self, names: Sequence[str]) -> list[bool]:
        self._forget_misses(names)
        return [(self._root / name).exists() for name in names]

    def read(self, names: Sequence[str], start: int, places: Places) -> list[int | None]:
        self._forget_misses(names)
        return [_read(f"{self._root}/{name}", start, place) for name, place in zip(names, places.views(), strict=True)]

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        self.ping()
        for name, value in zip(names, values, strict=True):
            for parent in reversed(Path(name).parents):  # from the root itself down
                (self._root / parent).mkdir(mode=0o700, exist_ok=True)
            partial = self._root / f"{name}.{secrets.token_hex(8)}"
            try:
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(value)
                partial.rename(self._root / name)
            finally:
                partial.unlink(missing_ok=True)
        if time.time() > self._swept_at + self._ttl_s / _SWEEPS_PER_TTL:
            self._swept_at = time.time()
            threading.Thread(target=self._sweep, name="ucm-sweep", daemon=True).start()

    def delete(self, names: Sequence[str]) -> None:
        self.ping()
        self._forget_misses(names)
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def pages_of_names(self, prefix: str) -> Iterator[list[str]]:
        self.ping()
        prefixes = self._expanded(prefix)
        self._forget_misses([f"{each}*" for each in prefixes])
        names = (str(path.relative_to(self._root)) for each in prefixes for path in self._files(each))
        while page := list(itertools.islice(names, PAGE_NAMES)):
            yield page

    def close(self) -> None:
        """Nothing stays open."""

    def _expanded(self, prefix: str) -> list[str]:
        before, wildcard, after = prefix.partition(ANY_FOLDER)
        if not wildcard:
            return [prefix]
        self._forget_misses([before + wildcard])
        _, folders, _ = next(os.walk(self._root / before, onerror=_raise_unless_gone), ("", [], []))
        return [before + folder + after for folder in folders]

    def _forget_misses(self, names: Sequence[str]) -> None:
        """NFS trusts a miss until it sees that the folder has changed. Opening a folder makes it ask the server."""
        if self.remembers_misses is None:
            self.ping()
        if self.remembers_misses:
            folders = {self._root / parent for name in names for parent in Path(name).parents}
            for folder in sorted({self._root.parent, *folders}):  # each before those inside it
                with contextlib.suppress(FileNotFoundError):
                    _open_folder(folder)

    def _files(self, prefix: str) -> Iterator[Path]:
        for folder, _, names in os.walk(self._root / prefix, onerror=_raise_unless_gone):
            yield from (Path(folder, name) for name in names)

    def _sweep(self) -> None:
        """Deletes old blocks, and what writers that crashed left. Only under UCM's own folders."""
        with contextlib.suppress(OSError):
            for path in itertools.chain(*map(self._files, ROOTS)):
                with contextlib.suppress(OSError):
                    if path.stat().st_mtime < time.time() - self._ttl_s:
                        path.unlink()


def _read(path: str, start: int, place: memoryview) -> int | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.preadv(file.fileno(), [place], start)
    except OSError as error:
        _raise_unless_gone(error)
        return None


def _open_folder(path: Path) -> None:
    os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in (errno.ENOENT, errno.ESTALE):  # NFS says the second of what another host has deleted
        raise error


connect = SharedFolder
