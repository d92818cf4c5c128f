"""A folder that several hosts mount, over NFS or the like. A rename publishes each block, so no lock is needed."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

_SWEEPS_PER_TTL = 8


class SharedFolder:
    names_per_lookup = 256

    def __init__(self, url: str, timeout_s: float, ttl_s: float) -> None:
        self._root = Path(unquote(url.removeprefix("file://")))
        if not self._root.is_absolute():
            raise ValueError("it must be file:// and an absolute path")
        self._ttl_s = ttl_s
        self._swept_at = 0.0

    def ping(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [(self._root / name).exists() for name in names]

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return [self._read(self._root / name) for name in names]

    def put(self, names: Sequence[str], values: Sequence[memoryview]) -> None:
        self.ping()
        for name, value in zip(names, values, strict=True):
            for parent in reversed(Path(name).parents):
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
            threading.Thread(target=self._sweep, args=[Path(names[0]).parts[0]], name="ucm-sweep", daemon=True).start()

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def clear(self, prefix: str) -> int:
        paths = list(self._files(prefix))
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def close(self) -> None:
        """Nothing stays open."""

    def _read(self, path: Path) -> bytes | None:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None

    def _files(self, prefix: str) -> Iterator[Path]:
        return (Path(folder, name) for folder, _, names in os.walk(self._root / prefix) for name in names)

    def _sweep(self, prefix: str) -> None:
        """Deletes old blocks, and what writers that crashed left. Only under UCM's own prefix."""
        for path in self._files(prefix):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < time.time() - self._ttl_s:
                    path.unlink()


connect = SharedFolder
